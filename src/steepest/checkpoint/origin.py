"""Which format and algorithm a saved group is of."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from steepest.rules import Rule
from steepest.settings.options import Group

VERSION = 2
FORMAT, ALGORITHM = "steepest_format", "steepest_algorithm"
INSIDE = ", saved inside ema_weights()"
"""Follows the algorithm's name, where even a loader that drops the training weights finds it."""


def stamp(rule: type[Rule]) -> Group:
    return {FORMAT: VERSION, ALGORITHM: rule.__name__}


def checked(group: Mapping[str, Any], rule: type[Rule]) -> Mapping[str, Any]:
    """The group's settings as `rule` means them. Raises if it is of a newer format or of another algorithm."""
    if group.get(FORMAT, VERSION) > VERSION:
        raise ValueError(f"the checkpoint has format {group[FORMAT]}, newer than {VERSION}: upgrade steepest")
    name = rule.__name__
    settings = group if ALGORITHM in group else rule._from_torch(group)
    origins = [group[ALGORITHM].removesuffix(INSIDE)] if ALGORITHM in group else _torch_classes(group)
    if settings is None or name not in origins:
        others = " or ".join(origin for origin in origins if origin != name)
        others = others or f"one with the settings {sorted(_torch_keys(group))}"
        raise ValueError(f"the checkpoint is of another algorithm: {others}, not {name}")
    return settings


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
