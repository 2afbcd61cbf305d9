"""Hands the plan of an optimizer that is gone to the next one.

Searches and federated rounds build thousands of optimizers for one model. A plan follows any change of settings and
tensors by itself, so to it a new optimizer is an old one whose state has been cleared.
"""

import weakref
from collections.abc import Hashable

from steepest.optim.group_reader import GroupReader
from steepest.runtime.plan import Plan

_watched: list["weakref.ref[object]"] = []  # the owner of the last offer
_spare: dict[Hashable, tuple[Plan, GroupReader]] = {}


def offer(kind: Hashable, owner: object, plan: Plan, reader: GroupReader) -> None:
    """For when `owner` is gone. It takes the place of the last offer."""

    def keep_if_light(_: object) -> None:
        if plan.is_light():
            _spare[kind] = plan, reader

    _watched[:] = [weakref.ref(owner, keep_if_light)]
    _spare.clear()


def take(kind: Hashable) -> tuple[Plan, GroupReader] | None:
    return _spare.pop(kind, None)
