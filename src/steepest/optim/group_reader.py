"""Follows the values in an optimizer's groups from step to step, and hands the changes to its plan."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count, product
from operator import is_not, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from steepest.compiler.clipping import Clipping
from steepest.compiler.tracing import Settings
from steepest.rules import Rule, Slot, Wrapper, fields, wrapped
from steepest.runtime.plan import Plan
from steepest.settings import options, parsing
from steepest.settings.algorithm import Algorithm
from steepest.settings.groups import check_groups, checked_rule, pipeline_of
from steepest.settings.options import Group
from steepest.trace.graph import Value


class MissingSetting(KeyError):
    """A group lacks a key, because it was assigned and not added. Nothing has been stepped."""


class _Span(NamedTuple):
    """Where a field's numbers lie among those of its group, and how they are nested."""

    start: int
    kernel_key: Hashable


class _Known:
    """One group's settings, and what its rule reads of them outside the kernel."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._rule = settings, settings.pipeline.rule
        self.rule_class = type(self._rule)
        self.checked_rate = 0.0  # learning rates up to this need no check, for which a small step has no time
        self._shape_fields: tuple[tuple[str, Any], ...] = ()
        functions = _shape_functions(self._rule) if settings.table.by_shape else ()
        if functions and functions != _shape_functions(copy.copy(self._rule)):  # then they may hold fields
            reads, functions = self._reads(_ask_for_shapes), ()
            self._shape_fields = tuple((name, fields.plain(getattr(self._rule, name))) for name in sorted(reads))
        self.kernel_key = settings.kernel_key, functions, self._shape_fields  # all that a plan's record depends on

    def _reads(self, ask: Callable[[Rule | Wrapper], object]) -> set[str]:
        (rule, wrappers), found = wrapped.parts_of(self._rule), set[str]()
        parts: list[Any] = [rule, *wrappers]
        for part in parts:
            recording, reads = fields.recording(type(part), fields.of(part))
            ask(recording)
            found |= {f"{wrapped.name_of(type(part))}_{name}" for name in reads} if isinstance(part, Wrapper) else reads
        return found

    @functools.cached_property
    def spans(self) -> dict[str, _Span]:
        """By the name of each field that is an input of the kernel, and decides no shape."""
        return _spans(fields.keys_of_fields(self.settings.kernel_key)[0], frozenset(dict(self._shape_fields)))

    @functools.cached_property
    def read_by_slots(self) -> set[str]:
        return self._reads(lambda rule: rule.slots())

    def has_slots_of(self, rule: Rule) -> bool:
        old, new = self._rule.slots(), rule.slots()
        return [*old] == [*new] and all(map(_is_same_slot, old.values(), new.values()))


class GroupReader:
    """A new number is written into the plan's table. Anything else rebuilds its group's settings.

    Either is checked as the constructor would check it.
    """

    def __init__(self, algorithm: Algorithm, plan: Plan) -> None:
        self._algorithm, self._plan = algorithm, plan
        self._optional = frozenset((*fields.optional(algorithm.rule), *options.OPTIONAL))
        self._getters: list[tuple[Callable[[Group], Any], tuple[str, ...]]] = []  # and the optional keys that it lacks
        self._places: list[tuple[int, str]] = []  # the group and key of each value
        self._values: list[object] | None = None
        self._loss_scaled = False
        self._known: list[_Known] = []

    def read(self, groups: Sequence[Group], loss_scaled: bool) -> None:
        old, is_alike = self._values, len(groups) == len(self._getters) and loss_scaled == self._loss_scaled
        values = self._values_of(groups) if is_alike else None
        if old is not None and values is not None and not any(map(is_not, values, old)):
            return
        changed: Sequence[int] = [*compress(count(), map(is_not, values or (), old or ()))]
        if old is None or values is None or not self._follow(changed, values, old, groups):
            values = self._rebuild_all(groups, loss_scaled)
            changed = range(len(values))
        for position in changed:
            if type(values[position]) is not float and _is_mutable(values[position]):
                values[position] = _as_of_now(values[position])
        self._values, self._loss_scaled = values, loss_scaled

    def _follow(self, changed: Sequence[int], values: list[Any], old: list[Any], groups: Sequence[Group]) -> bool:
        """Whether it could, without rebuilding all."""
        outdated = set()
        unchecked: dict[int, bool] = {}  # by group, whether slots() reads a new number
        for position in changed:
            group, field = self._places[position]
            known = self._known[group]
            found: list[Value] = []
            if (span := known.spans.get(field)) and fields.split(values[position], found) == span.kernel_key:
                is_read = field in known.read_by_slots
                if is_read or not (field == "lr" and type(lr := found[0]) is float and 0 <= lr <= known.checked_rate):
                    unchecked[group] = is_read or unchecked.get(group, False)
                known.settings.set_hyperparameters(span.start, found)
            elif _as_of_now(values[position]) == old[position]:
                continue  # an equal copy, as a load makes
            elif field in options.OF_ALL_GROUPS or field == "wrappers":
                return False
            else:
                outdated.add(group)
        for group in unchecked.keys() - outdated if unchecked else ():
            cls = self._known[group].rule_class
            rule = checked_rule(cls, groups[group] | parsing.texts_in(groups[group], cls, {}))
            if unchecked[group] and not self._known[group].has_slots_of(rule):
                outdated.add(group)
            elif type(lr := groups[group].get("lr")) is float:
                self._known[group].checked_rate = max(lr, self._known[group].checked_rate)
        for group in outdated:
            self._check([groups[group]])
            self._known[group] = self._build(groups[group], self._plan.clipping)
        if outdated:
            self._configure()
        else:
            self._plan.renew_hyperparameters()
        return True

    def _values_of(self, groups: Sequence[Group]) -> list[Any] | None:
        values: list[Any] = []
        try:
            for (getter, absent), group in zip(self._getters, groups):  # noqa: B905  # a keyword is slow here
                if not group.keys().isdisjoint(absent):
                    return None
                values += getter(group)
        except KeyError:
            return None
        return values

    def _rebuild_all(self, groups: Sequence[Group], loss_scaled: bool) -> list[Any]:
        """Returns the values that it has read."""
        keys = [self._keys(group) for group in groups]
        clipping = self._check(groups, loss_scaled)
        self._known = [self._build(group, clipping) for group in groups]
        self._configure()
        self._getters = [(itemgetter(*own), tuple(self._optional.difference(own))) for own in keys]
        self._places = [(group, key) for group, own in enumerate(keys) for key in own]
        return [groups[group][key] for group, key in self._places]

    def _keys(self, group: Group) -> list[str]:
        self._algorithm.settle(group, {}, is_edited=True)
        keys = [*fields.names(self._algorithm.of(group)), "differentiable", *options.DEFAULTS, *options.OPTIONAL]
        for key in [key for key in keys if key not in group and key not in self._optional]:
            raise MissingSetting(key)
        return [key for key in dict.fromkeys(keys) if key in group]

    def _check(self, groups: Sequence[Group], loss_scaled: bool = False) -> Clipping:
        for group in groups:
            group.update(parsing.texts_in(group, self._algorithm.of(group), {}))
        return check_groups(self._algorithm, groups, loss_scaled)

    def _configure(self) -> None:
        self._plan.configure([known.settings for known in self._known], [known.kernel_key for known in self._known])

    def _build(self, group: Group, clipping: Clipping) -> _Known:
        return _Known(Settings(pipeline_of(self._algorithm, group, clipping)))


def _is_same_slot(a: Slot, b: Slot) -> bool:
    """A tensor may have changed in place."""
    return a is b or (not any(isinstance(x, torch.Tensor) for x in (a.init, a.evaluated_at)) and a == b)


def _shape_functions(rule: Rule) -> tuple[object, ...]:
    return tuple([function for slot in rule.slots().values() for function in (slot.when, slot.shape)])


def _ask_for_shapes(rule: Rule | Wrapper) -> None:
    """So that it reads the fields on which its slots' shapes depend."""
    for slot, shape in product(rule.slots().values(), [(), (2,), (2, 2), (2, 2, 2, 2)]):
        with contextlib.suppress(Exception):  # it need not take every shape, and fails again with its parameter
            if (slot.when is None or slot.when(shape)) and slot.shape:
                slot.shape(shape)


@functools.lru_cache(fields.KEPT)
def _spans(rule_key: Any, excluded: frozenset[str]) -> dict[str, _Span]:
    """The rule comes first in a pipeline, so its numbers come first too."""
    spans, start = {}, 0
    named = zip(fields.names(rule_key.cls), fields.keys_of_fields(rule_key), strict=True)
    for name, kernel_key in named:
        if (length := fields.count_numbers(kernel_key)) and name not in excluded and not fields.has_records(kernel_key):
            spans[name] = _Span(start, kernel_key)
        start += length
    return spans


def _as_of_now(value: object) -> object:
    """For a mutable value, another object. It equals a later one only if nothing can have changed, as a tensor may."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_of_now, value))
    return object() if _is_mutable(value) else value


def _is_mutable(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return not (value is None or isinstance(value, float | int | str | torch.dtype | np.generic))
