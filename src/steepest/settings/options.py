"""The one table of the keywords that every optimizer takes."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import torch

from steepest.rules import Rule, Wrapper

Group = dict[str, Any]
Wrappers = Sequence[Wrapper | str] | str


class Option(NamedTuple):
    default: Any
    scope: Literal["rule", "group", "all groups", "machine"]  # the last is no key of a group, and in no checkpoint
    is_optional: bool = False  # then it is a key only where it was given, and a rule's field of its name goes first


class OtherOptions(TypedDict, total=False):
    """The `Options` of a class whose signature has the two cautious ones."""

    max_grad_norm: Annotated[float | None, Option(None, "all groups")]
    skip_nonfinite: Annotated[bool, Option(False, "all groups")]
    skip_above: Annotated[float | None, Option(None, "all groups", is_optional=True)]
    clip_by: Annotated[Literal["model", "tensor"], Option("model", "all groups", is_optional=True)]
    ema_decay: Annotated[float | None, Option(None, "group")]
    ema_warmup: Annotated[bool, Option(True, "group", is_optional=True)]
    state_dtype: Annotated[torch.dtype | str | None, Option(None, "group")]
    grad_dtype: Annotated[torch.dtype | str | None, Option(None, "group", is_optional=True)]
    rounding: Annotated[Literal["stochastic", "nearest", "compensated"], Option("stochastic", "group")]
    track_norms: Annotated[bool, Option(False, "group", is_optional=True)]
    lazy: Annotated[bool, Option(False, "group", is_optional=True)]
    wrappers: Annotated[Wrappers, Option((), "rule", is_optional=True)]
    backend: Annotated[Literal["auto", "llvm", "triton", "torch"], Option("auto", "machine")]
    norm_group: Annotated[Any, Option(None, "machine")]
    replica_group: Annotated[Any, Option(None, "machine")]


class Options(OtherOptions, total=False):
    """The keywords that every optimizer takes beside torch's. `Optimizer` describes them."""

    caution: Annotated[bool, Option(False, "rule", is_optional=True)]
    cautious_weight_decay: Annotated[bool, Option(False, "rule", is_optional=True)]


TABLE: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()}
TABLE["maximize"] = Option(False, "group", is_optional=True)  # which torch's signatures have in places of their own
TORCH_FLAGS = ("foreach", "capturable", "differentiable", "fused")
OF_A_GROUP = [name for name, option in TABLE.items() if option.scope == "group"]
OF_ALL_GROUPS = [name for name, option in TABLE.items() if option.scope == "all groups"]
OF_THE_MACHINE = {name: option.default for name, option in TABLE.items() if option.scope == "machine"}
OPTIONAL = {name: option.default for name, option in TABLE.items() if option.is_optional}
DEFAULTS = {name: x.default for name, x in TABLE.items() if name not in OPTIONAL and name not in OF_THE_MACHINE}
SWITCHES = frozenset({"fused", "differentiable", *(name for name, x in TABLE.items() if type(x.default) is bool)})
OF_THE_LOADER = frozenset({"grad_dtype", "track_norms"})  # nothing stored depends on them, so no checkpoint sets them
_OFF = DEFAULTS | OPTIONAL | dict.fromkeys(SWITCHES, False)


def values_of(rule: type[Rule], group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    own = rule.__dataclass_fields__
    return {name: group[name] if name in group and name not in own else TABLE[name].default for name in names}


def switched_on(rule: type[Rule], settings: Mapping[str, Any]) -> set[str]:
    """The options that `settings` has, with a value other than the one that turns them off."""
    on = [
        name
        for name in settings
        if name in _OFF and name not in rule.__dataclass_fields__ and settings[name] is not None
    ]
    # An ema_decay of 0 is still an average.
    return {name for name in on if name == "ema_decay" or not _is_off(settings[name], _OFF[name])}


def _is_off(value: Any, default: Any) -> bool:
    return not isinstance(value, torch.Tensor) and value in (0, default)


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown `name`."""
    by_case = {entry.lower(): entry for entry in known}
    matches = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f"did you mean {by_case[matches[0]]!r}?" if matches else f"there are: {', '.join(by_case.values())}"


def refuse_unknown(
    title: str, given: Iterable[str], known: Collection[str], error: type[Exception] = TypeError
) -> None:
    for name in given:
        if name not in known:
            raise error(f"{title} takes no option {name!r}; {nearest(name, known)}")
