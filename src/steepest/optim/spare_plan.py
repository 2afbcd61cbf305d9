"""Hands the plan of an optimizer that is gone to the next one.

Searches and federated rounds build thousands of optimizers for one model. A plan follows any change of settings and
tensors by itself, so to it a new optimizer is an old one whose state has been cleared.
"""

import weakref
from collections.abc import Hashable

from steepest.optim.group_reader import GroupReader
from steepest.runtime.plan import Plan

_latest: dict[Hashable, tuple["weakref.ref[object]", Plan, GroupReader]] = {}


def offer(kind: Hashable, owner: object, plan: Plan, reader: GroupReader) -> None:
    """For when `owner` is gone. It takes the place of the last offer."""
    _latest.clear()
    _latest[kind] = weakref.ref(owner, _drop_unless_light), plan, reader


def take(kind: Hashable) -> tuple[Plan, GroupReader] | None:
    found = _latest.pop(kind, None)
    return found[1:] if found and found[0]() is None and found[1].is_light() else None


def _drop_unless_light(_: object) -> None:
    if not all(plan.is_light() for _, plan, _ in [*_latest.values()]):
        _latest.clear()
