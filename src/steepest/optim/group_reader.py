"""Follows the values in an optimizer's groups from step to step, and hands the changes to its plan."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count, product
from operator import is_not, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from steepest.compiler import fields
from steepest.compiler.clipping import Clipping
from steepest.compiler.tracing import Settings
from steepest.rules import Rule
from steepest.runtime.plan import Plan
from steepest.settings import options, parsing
from steepest.settings.groups import check_groups, checked_rule, pipeline_of
from steepest.settings.options import Group
from steepest.trace.graph import Value

_MUTABLE = object()  # remembered in place of a value that can change in place, so that it always counts as new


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
        self.checked_rate = 0.0  # learning rates up to this need no check, for which a small step has no time
        self._shape_fields: tuple[tuple[str, Any], ...] = ()
        if any(slot.when or slot.shape for slot in self._rule.slots().values() if settings.table.by_shape):
            reads = self._reads(_ask_for_shapes)
            self._shape_fields = tuple((name, fields.plain(getattr(self._rule, name))) for name in sorted(reads))
        self.kernel_key = settings.kernel_key, self._shape_fields  # all that a record of the plan depends on

    def _reads(self, ask: Callable[[Rule], object]) -> set[str]:
        rule, reads = fields.recording(type(self._rule), fields.of(self._rule))
        ask(rule)
        return reads

    @functools.cached_property
    def spans(self) -> dict[str, _Span]:
        """By the name of each field that is an input of the kernel, and decides no shape."""
        return _spans(fields.keys_of_fields(self.settings.kernel_key)[0], frozenset(dict(self._shape_fields)))

    @functools.cached_property
    def read_by_slots(self) -> set[str]:
        return self._reads(lambda rule: rule.slots())

    def has_slots_of(self, rule: Rule) -> bool:
        """By identity, since a slot may hold a function or a tensor."""
        old, new = self._rule.slots(), rule.slots()
        return [*old] == [*new] and not any(map(is_not, old.values(), new.values()))


class GroupReader:
    """A new number is written into the plan's table. Anything else rebuilds its group's settings.

    Either is checked as the constructor would check it.
    """

    def __init__(self, rule: type[Rule], plan: Plan) -> None:
        self._rule, self._plan = rule, plan
        self._optional = (*fields.optional(rule), *options.OPTIONAL)
        required = [name for name in fields.names(rule) if name not in self._optional]
        self._keys = (*required, "differentiable", *options.DEFAULTS)
        self._optional_values: Sequence[object] = []
        self._values_of = itemgetter(*self._keys)
        self._values: list[object] | None = None
        self._loss_scaled = False
        self._known: list[_Known] = []

    def read(self, groups: Sequence[Group], loss_scaled: bool) -> None:
        try:
            values: list[Any] = []
            for group in groups:
                values += self._values_of(group)
        except KeyError as error:
            raise MissingSetting(*error.args) from None
        old = self._values
        now = []
        for index, group in enumerate(groups):
            if not group.keys().isdisjoint(self._optional):
                now += [(index, key, _as_of_now(group[key])) for key in self._optional if key in group]
        if now != self._optional_values:
            old, self._optional_values = None, now
        if old is None or len(values) != len(old) or loss_scaled != self._loss_scaled:
            changed: Sequence[int] = range(len(values))
            self._rebuild_all(groups, loss_scaled)
        elif not any(map(is_not, values, old)):
            return
        else:
            self._follow(changed := [*compress(count(), map(is_not, values, old))], values, old, groups)
        for position in changed:
            if type(values[position]) is not float and _is_mutable(values[position]):
                values[position] = _MUTABLE
        self._values, self._loss_scaled = values, loss_scaled

    def _follow(self, changed: Sequence[int], values: list[Any], old: list[Any], groups: Sequence[Group]) -> None:
        outdated = set()
        unchecked: dict[int, bool] = {}  # by group, whether slots() reads a new number
        for position in changed:
            group, field = position // len(self._keys), self._keys[position % len(self._keys)]
            known = self._known[group]
            found: list[Value] = []
            if (span := known.spans.get(field)) and fields.split(values[position], found) == span.kernel_key:
                is_read = field in known.read_by_slots
                if is_read or not (field == "lr" and type(lr := found[0]) is float and 0 <= lr <= known.checked_rate):
                    unchecked[group] = is_read or unchecked.get(group, False)
                known.settings.set_hyperparameters(span.start, found)
            elif not _is_mutable(values[position]) and values[position] == old[position]:
                continue  # an equal copy, as a load makes
            elif field in options.OF_ALL_GROUPS:
                self._rebuild_all(groups, self._loss_scaled)
                return
            else:
                outdated.add(group)
        for group in unchecked.keys() - outdated if unchecked else ():
            rule = checked_rule(self._rule, groups[group] | parsing.texts_in(groups[group], self._rule, {}))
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

    def _rebuild_all(self, groups: Sequence[Group], loss_scaled: bool) -> None:
        clipping = self._check(groups, loss_scaled)
        self._known = [self._build(group, clipping) for group in groups]
        self._configure()

    def _check(self, groups: Sequence[Group], loss_scaled: bool = False) -> Clipping:
        for group in groups:
            group.update(parsing.texts_in(group, self._rule, {}))
        return check_groups(self._rule, groups, loss_scaled)

    def _configure(self) -> None:
        self._plan.configure([known.settings for known in self._known], [known.kernel_key for known in self._known])

    def _build(self, group: Group, clipping: Clipping) -> _Known:
        return _Known(Settings(pipeline_of(self._rule, group, clipping)))


def _ask_for_shapes(rule: Rule) -> None:
    """So that it reads the fields on which its slots' shapes depend."""
    for slot, shape in product(rule.slots().values(), [(), (2,), (2, 2), (2, 2, 2, 2)]):
        with contextlib.suppress(LookupError, ValueError):  # it need not take every shape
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
    """Equal to its earlier self only if the value is the same. A tensor may have changed in place."""
    return object() if isinstance(value, torch.Tensor) else fields.plain(value)


def _is_mutable(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return not (value is None or isinstance(value, float | int | str | torch.dtype | np.generic))
