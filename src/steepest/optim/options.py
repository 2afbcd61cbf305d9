"""The keywords that every optimizer takes, and how a parameter group becomes a pipeline."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from steepest.engine import fields
from steepest.engine.pipeline import Gate, Pipeline, Settings
from steepest.rules import Rule, _checks
from steepest.rules._terms import is_zero

Group = dict[str, Any]


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes beside torch's."""

    max_grad_norm: float | None
    """Clip by one L2 norm over all groups, inside the step. `p.grad` is not rewritten. `None` or 0: off."""
    skip_nonfinite: bool
    """A step with an inf or NaN in any gradient changes nothing."""
    ema_decay: float | None
    """Keep a moving average of the weights, for `ema_weights()`."""
    backend: Literal["auto", "llvm", "triton", "torch"]
    """What runs the step. Asking for one that cannot run here is an error."""


DEFAULTS: Group = {"max_grad_norm": None, "skip_nonfinite": False, "ema_decay": None}
"""The options that are keys of every group. `backend` belongs to the machine, and is not saved."""


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown `name`."""
    by_case = {entry.lower(): entry for entry in known}
    matches = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f"did you mean {by_case[matches[0]]!r}?" if matches else f"there are: {', '.join(by_case.values())}"


def check_groups(rule: type[Rule], groups: Sequence[Mapping[str, Any]]) -> None:
    """Raise unless the groups' hyperparameters and options are in range, and fit together."""
    for group in groups:
        rule(**{name: fields.plain(group[name]) for name in fields.names(rule)})
        for name in (*fields.flags(rule), "skip_nonfinite"):
            if isinstance(group[name], str):
                raise ValueError(f"{name} must be True or False, got {group[name]!r}")
        if group["max_grad_norm"] is not None:
            _checks.require(lambda norm: norm >= 0, "0 or more, or None", max_grad_norm=group["max_grad_norm"])
        if group["ema_decay"] is not None:
            _checks.require(lambda decay: 0 <= decay < 1, "at least 0 and below 1", ema_decay=group["ema_decay"])
    gate_of(groups)


def gate_of(groups: Sequence[Mapping[str, Any]], loss_scaled: bool = False) -> Gate:
    found = [(_or_none(group["max_grad_norm"]), bool(group["skip_nonfinite"])) for group in groups]
    for other in found:
        if other != found[0]:
            raise ValueError(
                "max_grad_norm and skip_nonfinite act on all gradients together, "
                f"so every group must have the same; got {found[0]} and {other}"
            )
    return Gate(*found[0], loss_scaled)


def _or_none(limit: Any) -> Any:
    return None if limit is None or is_zero(limit) else limit


def pipeline_of(rule: type[Rule], group: Mapping[str, Any], gate: Gate) -> Pipeline:
    return Pipeline.of(fields.unchecked(rule, group), gate, group["ema_decay"])


def settings_of(rule: type[Rule], groups: Sequence[Mapping[str, Any]], loss_scaled: bool) -> list[Settings]:
    gate = gate_of(groups, loss_scaled)
    return [Settings.of(pipeline_of(rule, group, gate)) for group in groups]
