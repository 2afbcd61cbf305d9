"""Everything that a step does to an element, written once: decode, unscale and clip, the rule, average, encode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from steepest import graph, ops
from steepest.engine import storage
from steepest.engine.clipping import Clipping, GradStats
from steepest.engine.entries import EMA, EMA_STARTED, GRAD, PARAM, RESIDUAL, STEP, Form, SlotSpec, Table
from steepest.graph import Kind, Level, Node, TraceError, Value
from steepest.rules import Rule, Slot
from steepest.rules.staged import STAGES_RAN, StagedRule

PREPARED, GIVEN = "prepared:", "given:"  # before the names of what a staged rule's passes write and read
FACTOR = GIVEN + "factor"
ROUNDINGS = ("stochastic", "nearest", "compensated")


class TensorInfo(NamedTuple):
    """What the pipeline knows of one parameter's tensors, beside their values."""

    dtypes: Mapping[str, torch.dtype]
    seed: Value  # of the rounding noise
    index: Value  # of each element


@dataclass(frozen=True)
class Pipeline:
    """The step of one group. Its fields may be concrete or traced."""

    rule: Rule
    table: Table
    clipping: Clipping
    ema_decay: Value
    state_dtype: torch.dtype | None
    rounding: str
    differentiable: bool  # then 16-bit values are rounded to nearest, which lets a gradient through
    first_values: tuple[tuple[str, Value], ...]  # of the slots that declare a number to start from

    @staticmethod
    def of(
        rule: Rule,
        clipping: Clipping,
        ema_decay: Value = None,
        state_dtype: torch.dtype | None = None,
        rounding: str = "stochastic",
        differentiable: bool = False,
        skippable: bool = False,
    ) -> "Pipeline":
        """`skippable`: whether the state may come from a step that was skipped."""
        declared = rule.slots().items()
        slots = tuple([SlotSpec(name, slot.scalar, slot.holds, slot._narrowest) for name, slot in declared])
        table = Table.of(slots, rule._SHAPED if isinstance(rule, StagedRule) else (), ema_decay is not None)
        first_values = tuple([(name, slot.init) for name, slot in declared if skippable and _declares_number(slot)])
        return Pipeline(rule, table, clipping, ema_decay, state_dtype, rounding, bool(differentiable), first_values)

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Of the shaped entries that a parameter of `shape` has."""
        return self.rule._shapes(tuple(shape)) if self.table.shaped and isinstance(self.rule, StagedRule) else {}

    def level(self, key: str) -> Level:
        """Of an entry, or of anything else that a pass reads or writes."""
        entry = self.table.entries.get(key)
        return entry.level if entry else Level.TENSOR if key == FACTOR else Level.ELEMENT

    def __call__(self, old: Mapping[str, Value], stats: GradStats, info: TensorInfo) -> tuple[dict[str, Value], Value]:
        """The new parameter and state, and the condition under which to keep the old ones."""
        decision = self.clipping.decide(stats)
        forms = {slot: self.table.found(slot, old) for slot in self.table.slots}
        param, step = old[PARAM], old[STEP] + 1
        if RESIDUAL in old:
            param = storage.join_weight(param, old[RESIDUAL], info.dtypes[PARAM])
        grad = self._gradient(old[GRAD], decision.factor, forms, arithmetic_dtype(info.dtypes[PARAM]))
        state = {slot.name: _decoded(form, old) for slot, form in forms.items()}
        for name, value in self.first_values:
            state[name] = ops.where(1 / old[STEP] < 0, value, state[name])  # only for the count UNSTARTED
        if isinstance(self.rule, StagedRule):
            if PREPARED + self.rule._PREPARES[0] in old:
                prepared = self.rule._prepare(param, grad, state, step)
                unchanged = {STEP: old[STEP]}  # a back end expects every program to store a count
                return {PREPARED + name: value for name, value in prepared.items()} | unchanged, decision.skipped
            given = {key[len(GIVEN) :]: old[key] for key in old if key.startswith(GIVEN)}
            state = {**state, **given, STAGES_RAN: True}
        new_param, slots = self._checked(self.rule.update(param, grad, state, step))
        noise = storage.Noise(info.seed, step, info.index, old[GRAD])
        stored = self._encoded(new_param, slots, forms, old, info, noise)
        return {STEP: step, **self._averaged(param, new_param, old), **stored}, decision.skipped

    def _gradient(self, grad: Value, factor: Value, forms: Mapping[SlotSpec, Form], dtype: torch.dtype) -> Value:
        if factor is not None:  # in two parts where it would be subnormal in float32
            shift = ops.where(factor < 2.0**-100, 2.0**-64, 1.0)
            grad = grad * shift * (factor / shift)
        # An infinite second moment would also be the scale of its whole block of codes.
        coded_squares = any(slot.holds == "squared" and form[0].codec is not None for slot, form in forms.items())
        return _capped(grad, dtype) if coded_squares or self.rule._needs_finite_squares() else grad

    def _averaged(self, before: Value, after: Value, old: Mapping[str, Value]) -> dict[str, Value]:
        if self.ema_decay is None:
            return {}
        # Until a step moves the weights, the average is whatever they are. torch.distributed.checkpoint takes a step
        # at rate 0 to make the state, and only then loads the weights.
        started = old[EMA_STARTED] > 0
        return {
            EMA: ops.lerp(ops.where(started, old[EMA], before), after, 1 - self.ema_decay),
            EMA_STARTED: ops.where(started | self.rule._moves_weights(), 1, 0),
        }

    def _encoded(
        self,
        param: Value,
        slots: Mapping[str, Value],
        forms: Mapping[SlotSpec, Form],
        old: Mapping[str, Value],
        info: TensorInfo,
        noise: storage.Noise,
    ) -> dict[str, Value]:
        def rounded(key: str, value: Value) -> Value:
            if info.dtypes[key].itemsize > 2 or self.differentiable or self.level(key) is Level.TENSOR:
                return value
            return storage.round_stochastically(_for_each(value, old[PARAM]), info.dtypes[key], noise)

        new = {}
        for slot, form in forms.items():
            if (codec := form[0].codec) is None:
                new[slot.name] = rounded(slot.name, slots[slot.name])
            else:
                parts = codec.encode(_for_each(slots[slot.name], old[PARAM]), noise)
                new.update({entry.key: part for entry, part in zip(form, parts, strict=True)})
        if RESIDUAL in old:
            new[PARAM], new[RESIDUAL] = storage.split_weight(_for_each(param, old[PARAM]), info.dtypes[PARAM])
        else:
            new[PARAM] = param if self.rounding == "nearest" else rounded(PARAM, param)
        return new

    def _checked(self, result: object) -> tuple[Value, Mapping[str, Value]]:
        declared = sorted([slot.name for slot in self.table.slots])
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            found = "something else"
        elif sorted(result[1]) != declared:
            found = f"the slots {sorted(result[1])}"
        else:
            return result
        wanted = ", ".join(f"{name!r}: ..." for name in declared)
        raise TraceError(
            f"{type(self.rule).__name__}.update returned {found}. It must give the new parameter and "
            f"every slot that slots() declares: write `return new_param, {{{wanted}}}`"
        )


def arithmetic_dtype(param: torch.dtype) -> torch.dtype:
    return torch.float64 if param in (torch.float64, torch.complex128) else torch.float32


def _declares_number(slot: Slot) -> bool:
    """By identity, because a field that is 0 now may not be 0 at the next step."""
    if isinstance(slot.init, torch.Tensor):
        return slot.init.numel() == 1
    return slot.init is not Slot.init and not callable(slot.init)


def _capped(grad: Value, dtype: torch.dtype) -> Value:
    """`grad`, small enough that 2**31 of its squares have a finite sum. An inf becomes NaN, so it is not hidden."""
    cap = torch.finfo(dtype).max ** 0.375
    below = ops.where(grad > cap, cap, grad)
    return ops.where(below < -cap, -cap, below) + 0 * grad


def _decoded(form: Form, stored: Mapping[str, Value]) -> Value:
    parts, codec = [stored[entry.key] for entry in form], form[0].codec
    return parts[0] if codec is None else codec.decode(*parts)


def _for_each(value: Value, like: Value) -> Value:
    """A rule may give one number for all elements."""
    if isinstance(like, Node):
        return graph.lift(value, Kind.FLOAT)
    return value if isinstance(value, torch.Tensor) and value.shape == like.shape else torch.zeros_like(like) + value
