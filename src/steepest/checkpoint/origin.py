"""Which format and algorithm a saved group is of."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from steepest.rules import SGD, AdamW, Muon, NorMuon, Rule
from steepest.settings.algorithm import Algorithm
from steepest.settings.options import Group

VERSION = 2
FORMAT, ALGORITHM = "steepest_format", "steepest_algorithm"
INSIDE = ", saved inside ema_weights()"
"""Follows the algorithm's name, where even a loader that drops the training weights finds it."""
_WRAPPED = " within "


def stamp(algorithm: Algorithm, group: Group) -> Group:
    """It has the wrappers too, since `torch.distributed.checkpoint` drops their key if the loader lacks it."""
    names = algorithm.names(group)
    return {FORMAT: VERSION, ALGORITHM: algorithm.rule.__name__ + _WRAPPED * bool(names) + ", ".join(names)}


def check_wrappers(saved: Group, own: Group, algorithm: Algorithm) -> None:
    theirs, ours = (each.get(ALGORITHM, "").removesuffix(INSIDE) for each in (saved, stamp(algorithm, own)))
    if (found := theirs.partition(_WRAPPED)[2]) != (wanted := ours.partition(_WRAPPED)[2]):
        raise ValueError(
            f"the checkpoint has the wrappers [{found}], and this optimizer [{wanted}]. Build it with the "
            "checkpoint's; to go on with others, set group['wrappers'] after loading"
        )


def needs_count(rule: Rule) -> bool:
    """Whether a checkpoint without a count of steps is incomplete. torch's SGD and Muon save none."""
    is_muon = isinstance(rule, Muon) and rule.use_muon and not isinstance(rule, NorMuon)
    return not (is_muon or isinstance(rule, SGD))


def checked(group: Mapping[str, Any], rule: type[Rule]) -> Mapping[str, Any]:
    """The group's settings as `rule` means them. Raises if it is of a newer format or of another algorithm."""
    if group.get(FORMAT, VERSION) > VERSION:
        raise ValueError(f"the checkpoint has format {group[FORMAT]}, newer than {VERSION}: upgrade steepest")
    name = rule.__name__
    settings = group if ALGORITHM in group else _from_torch(group, rule)
    saved = group.get(ALGORITHM, "").removesuffix(INSIDE).partition(_WRAPPED)[0]
    origins = [saved] if saved else _torch_classes(group)
    if settings is None or name not in origins:
        others = " or ".join(origin for origin in origins if origin != name)
        others = others or f"one with the settings {sorted(_torch_keys(group))}"
        raise ValueError(f"the checkpoint is of another algorithm: {others}, not {name}")
    return settings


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
