"""Follows the values in an optimizer's groups from step to step, and hands the changes to its plan."""

import contextlib
import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, compress, count, product
from operator import is_not, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from steepest.compiler.clipping import Clipping
from steepest.compiler.tracing import Settings
from steepest.rules import Rule, Slot, Wrapper, checks, fields, wrapped
from steepest.runtime.plan import Plan
from steepest.settings import options, parsing
from steepest.settings.algorithm import Algorithm
from steepest.settings.groups import check_ema_decay, check_groups, clipping_of, pipeline_of
from steepest.settings.options import Group
from steepest.trace.graph import Value

_PAIR = fields.split((0.0, 0.0), [])
_LIMITS = ("max_grad_norm", "skip_above")


class MissingSetting(KeyError):
    """A group lacks a key, because it was assigned and not added. Nothing has been stepped."""


class _Span(NamedTuple):
    """Where a setting's numbers lie among those of its group, and how they are nested."""

    start: int
    kernel_key: Hashable


class _Known:
    """One group's settings, and what its rule reads of them outside the kernel."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._rule = settings, settings.pipeline.rule
        self.checked_rate = -1.0  # learning rates up to this need no check, for which a small step has no time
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
        """By the name of each setting that is an input of the kernel, and decides no shape. Equal rules share it."""
        return _spans(self.settings.kernel_key, frozenset(dict(self._shape_fields)))

    @functools.cached_property
    def read_by_slots(self) -> set[str]:
        return self._reads(lambda rule: rule.slots())

    @functools.cached_property
    def slots(self) -> Mapping[str, Slot]:
        return self._rule.slots()

    @functools.cached_property
    def rate_at(self) -> int | None:
        """Where the learning rate is among the numbers, if only the kernel reads it."""
        span = self.spans.get("lr")
        is_plain = span and not isinstance(span.kernel_key, tuple) and "lr" not in self.read_by_slots
        return span.start if span and is_plain else None

    def checked_rule(self) -> Rule:
        """Raises unless its numbers are in range."""
        numbers, rule_key = self.settings.hyperparameters, fields.keys_of_fields(self.settings.kernel_key)[0]
        if "ema_decay" in self.spans and not hasattr(self._rule, "ema_decay"):
            check_ema_decay(numbers[self.spans["ema_decay"].start])
        return type(self._rule)(**fields.of(fields.join(rule_key, iter(numbers).__next__)))


class GroupReader:
    """A new number is written into the plan's table. Anything else rebuilds its group's settings.

    Either is checked as the constructor would check it.
    """

    def __init__(self, algorithm: Algorithm, plan: Plan) -> None:
        self.algorithm, self._plan = algorithm, plan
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
        outdated, has_new_limits = set(), False
        unchecked: dict[int, bool] = {}  # by group, whether slots() reads a new number
        for position in changed:
            group, field = self._places[position]
            known, value = self._known[group], values[position]
            if (span := known.spans.get(field)) and (found := _numbers_in(value, span.kernel_key)):
                known.settings.set_hyperparameters(span.start, found)
                if field == "lr" and type(value) is float and 0 <= value <= known.checked_rate:
                    continue
                if type(value) in (tuple, list) and tuple(value) == old[position]:
                    continue
                has_new_limits |= field in _LIMITS
                unchecked[group] = unchecked.get(group) or field in known.read_by_slots
            elif _as_of_now(value) == old[position]:
                continue  # an equal copy, as a load makes
            elif field in options.OF_ALL_GROUPS or field == "wrappers":
                return False
            else:
                outdated.add(group)
        if has_new_limits and not self._follow_limits(groups):
            return False
        if unchecked:
            outdated |= self._check_numbers({group: unchecked[group] for group in unchecked.keys() - outdated})
        for group in outdated:
            self._check([groups[group]])
            self._known[group] = self._build(groups[group], self._known[group].settings.clipping)
        if outdated or has_new_limits:
            self._configure()
        else:
            self._plan.renew_hyperparameters()
        return True

    def _follow_limits(self, groups: Sequence[Group]) -> bool:
        """Whether they are still on."""
        clipping = clipping_of(self.algorithm.rule, groups, self._loss_scaled)
        for known in self._known:
            known.settings.clipping = clipping
        return fields.split(clipping, []) == fields.split(self._plan.clipping, [])

    def _check_numbers(self, unchecked: Mapping[int, bool]) -> set[int]:
        """Returns the groups whose slots have changed. Of those that differ only in rate, the highest is checked."""
        alike, outdated = defaultdict(list), set()
        for group, is_read in unchecked.items():
            known = self._known[group]
            numbers, rate = known.settings.hyperparameters.copy(), -1.0
            if (at := known.rate_at) is not None and 0 <= (rate := _readable(numbers[at])) < math.inf:
                numbers[at] = 0.0
            alike[(is_read, id(known.spans), *numbers)].append((rate, group))
        for members in alike.values():
            highest, checked = max(members)
            rule, is_read, same = self._known[checked].checked_rule(), unchecked[checked], None
            slots = rule.slots() if is_read else {}
            for _, group in members:
                known = self._known[group]
                known.checked_rate = highest
                if is_read and (known.slots is same or _are_same_slots(known.slots, slots)):
                    same, known.slots = known.slots, slots  # which the others then have too
                elif is_read:
                    outdated.add(group)
        return outdated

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
        self.algorithm.settle(group, {}, is_edited=True)
        keys = [*fields.names(self.algorithm.of(group)), "differentiable", *options.DEFAULTS, *options.OPTIONAL]
        for key in [key for key in keys if key not in group and key not in self._optional]:
            raise MissingSetting(key)
        return [key for key in dict.fromkeys(keys) if key in group]

    def _check(self, groups: Sequence[Group], loss_scaled: bool = False) -> Clipping:
        for group in groups:
            group.update(parsing.texts_in(group, self.algorithm.of(group), {}))
        return check_groups(self.algorithm, groups, loss_scaled)

    def _configure(self) -> None:
        self._plan.configure([known.settings for known in self._known], [known.kernel_key for known in self._known])

    def _build(self, group: Group, clipping: Clipping) -> _Known:
        return _Known(Settings(pipeline_of(self.algorithm, group, clipping)))


def _numbers_in(value: Any, kernel_key: Any) -> Sequence[Value] | None:
    """None if it has another kernel key. Floats, and pairs of them, are what schedulers write on every step."""
    if type(value) is float:
        return None if type(kernel_key) is tuple else (value,)
    if kernel_key == _PAIR and type(value) in (tuple, list) and [*map(type, value)] == [float, float]:
        return value  # type: ignore[no-any-return]
    found: list[Value] = []
    return found if fields.split(value, found) == kernel_key else None


def _readable(number: Value) -> float:
    """0 for one that cannot be checked."""
    if type(number) is float:
        return number
    return 0.0 if isinstance(number, torch.Tensor) and checks.unreadable(number) else float(number)


def _are_same_slots(a: Mapping[str, Slot], b: Mapping[str, Slot]) -> bool:
    return [*a] == [*b] and all(map(_is_same_slot, a.values(), b.values()))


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
def _spans(pipeline_key: Any, excluded: frozenset[str]) -> dict[str, _Span]:
    """A rule's field goes before an option of its name."""
    own = _spans_in(pipeline_key, 0)
    limits = _spans_in(own["clipping"].kernel_key, own["clipping"].start)
    spans = {"ema_decay": own["ema_decay"]} | limits | _spans_in(own["rule"].kernel_key, own["rule"].start)
    spans = {name: span for name, span in spans.items() if not fields.has_records(span.kernel_key)}
    return {name: x for name, x in spans.items() if name not in excluded and fields.count_numbers(x.kernel_key)}


def _spans_in(record_key: Any, start: int) -> dict[str, _Span]:
    keys = fields.keys_of_fields(record_key)
    starts = accumulate(map(fields.count_numbers, keys), initial=start)
    return dict(zip(fields.names(record_key.cls), map(_Span, starts, keys), strict=True))


def _as_of_now(value: object) -> object:
    """For a mutable value, another object. It equals a later one only if nothing can have changed, as a tensor may."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_of_now, value))
    return object() if _is_mutable(value) else value


def _is_mutable(value: object) -> bool:
    if type(value) is tuple:
        return {*map(type, value)} != {float} and any(map(_is_mutable, value))
    return not (value is None or isinstance(value, float | int | str | torch.dtype | np.generic))
