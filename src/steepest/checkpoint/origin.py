"""Which format and algorithm a saved group is of."""

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from steepest import rules
from steepest.checkpoint.libraries import Library
from steepest.rules import SGD, AdamW, Muon, NorMuon, Rule
from steepest.settings.algorithm import Algorithm
from steepest.settings.options import Group

VERSION = 2
FORMAT, ALGORITHM = "steepest_format", "steepest_algorithm"
INSIDE = ", saved inside ema_weights()"
"""Follows the algorithm's name, where even a loader that drops the training weights finds it."""
WITH = "; with "
"""Comes last, before a list of what such a loader must not drop. `manifest` writes and reads that."""
_WRAPPED = " within "


def stamp(algorithm: Algorithm, group: Group) -> Group:
    """It has the wrappers too, since `torch.distributed.checkpoint` drops their key if the loader lacks it."""
    names = algorithm.names(group)
    return {FORMAT: VERSION, ALGORITHM: algorithm.rule.__name__ + _WRAPPED * bool(names) + ", ".join(names)}


def _rule_and_wrappers(group: Mapping[str, Any]) -> tuple[str, str]:
    rule, _, wrappers = group.get(ALGORITHM, "").partition(WITH)[0].removesuffix(INSIDE).partition(_WRAPPED)
    return rule, wrappers


def check_wrappers(saved: Group, own: Group, algorithm: Algorithm) -> None:
    (_, found), (_, wanted) = (_rule_and_wrappers(each) for each in (saved, stamp(algorithm, own)))
    if found != wanted:
        raise ValueError(
            f"the checkpoint has the wrappers [{found}], and this optimizer [{wanted}]. Build it with the "
            "checkpoint's; to go on with others, set group['wrappers'] after loading"
        )


def needs_count(rule: Rule) -> bool:
    """Whether a checkpoint without a count of steps is incomplete. torch's SGD and Muon save none."""
    is_muon = isinstance(rule, Muon) and rule.use_muon and not isinstance(rule, NorMuon)
    return not (is_muon or isinstance(rule, SGD))


def checked(group: Group, rule: type[Rule], library: Library | None, states: Iterable[Any]) -> Mapping[str, Any]:
    """The group's settings as `rule` means them. Raises if it is of a newer format or of another algorithm."""
    if group.get(FORMAT, VERSION) > VERSION:
        raise ValueError(f"the checkpoint has format {group[FORMAT]}, newer than {VERSION}: upgrade steepest")
    name, saved = rule.__name__, _rule_and_wrappers(group)[0]
    if library and name in library.rules:
        return library.group(group)
    settings = group if saved else _from_torch(group, rule)
    origins = [library.title] if library else [saved] if saved else _torch_classes(group)
    if settings is None or name not in origins:
        keys = sorted({str(key) for state in states if isinstance(state, Mapping) for key in state})
        others = " or ".join(x for x in origins if x != name and (library or saved or _could_have(x, keys)))
        others = others or f"one with the settings {sorted(_torch_keys(group))} and the state {keys}"
        raise ValueError(f"the checkpoint is of another algorithm: {others}, not {name}")
    return settings


def _could_have(name: str, keys: Collection[str]) -> bool:
    """Whether torch's class of that name keeps such state. Other libraries' groups may look like its."""
    rule = getattr(rules, name, None)
    return not (keys and rule) or name == "Adafactor" or rule().slots().keys() <= set(keys)


def _from_torch(group: Mapping[str, Any], rule: type[Rule]) -> Mapping[str, Any] | None:
    """None if it is not `rule`'s. torch's Adam saves AdamW's keys, and without decay it is the same algorithm."""
    if not issubclass(rule, AdamW):
        return group
    is_adam = group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
    return None if is_adam else {**group, "decoupled_weight_decay": True}


@functools.cache
def _torch_arguments() -> dict[str, set[str]]:
    """The keys of each class's groups. A subclass has those of its base class too."""
    base = torch.optim.Optimizer
    classes = {name: cls for name, cls in vars(torch.optim).items() if isinstance(cls, type) and cls is not base}
    own = {cls: set(inspect.signature(cls).parameters) - {"params"} for cls in classes.values()}
    return {name: set().union(*(own.get(each, ()) for each in cls.__mro__)) for name, cls in classes.items()}


def _torch_keys(group: Mapping[str, Any]) -> set[str]:
    return group.keys() & set().union(*_torch_arguments().values())


def _torch_classes(group: Mapping[str, Any]) -> list[str]:
    """torch does not record the class, but a group's keys tell. An old checkpoint lacks the newer ones."""
    arguments, keys = _torch_arguments(), _torch_keys(group)
    candidates = [name for name in arguments if keys == arguments[name]]
    candidates = candidates or [name for name in arguments if keys <= arguments[name]]
    if not candidates:  # the user's own keys may be another class's arguments
        most = max((len(known) for known in arguments.values() if known < keys), default=0)
        candidates = [name for name, known in arguments.items() if known < keys and len(known) == most]
    return candidates
