"""Everything that a step does to an element, written once: decode, unscale and clip, the rule, average, encode."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from steepest import graph, ops
from steepest.engine import fields, storage
from steepest.graph import Column, Kind, Level, Node, Program, TraceError, Value
from steepest.rules import Rule, Slot, checks
from steepest.rules.staged import STAGES_RAN, StagedRule
from steepest.rules.terms import is_zero

PARAM, GRAD = "<param>", "<grad>"  # beside the keys of the state, which no slot can then collide with
STEP, EMA, EMA_STARTED, RESIDUAL = "step", "ema", "ema_started", "param_residual"
CODES, SCALES = "_codes", "_scales"  # the two keys of a slot in 8 bits end so
PREPARED, GIVEN = "prepared:", "given:"  # before the names of what a staged rule's passes write and read
FACTOR = GIVEN + "factor"
ROUNDINGS = ("stochastic", "nearest", "compensated")
UNSTARTED = -0.0
"""The count of state that was made for a step that may be skipped. Only the device learns whether it was, so the
sign tells the next step, also after a resume, to take the slots' first values from the fields as they are then."""


class Signals(NamedTuple):
    """What a step knows of all the gradients together."""

    norm: Value = 0.0  # of the gradients as they lie, before unscaling
    loss_scale: Value = 1.0
    found_inf: Value = 0.0


class Verdict(NamedTuple):
    """What follows from the signals. Each is None where no option asks for it."""

    grad_norm: Value
    factor: Value
    clipped: Value
    skipped: Value


@dataclass(frozen=True)
class Gate:
    """The options that look at all the gradients together."""

    max_grad_norm: Value = None
    skip_nonfinite: bool = False
    loss_scaled: bool = False

    @staticmethod
    def of(max_grad_norm: Value, skip_nonfinite: bool = False, loss_scaled: bool = False) -> "Gate":
        if max_grad_norm is None or is_zero(max_grad_norm):
            return Gate(None, bool(skip_nonfinite), loss_scaled)
        if not isinstance(max_grad_norm, torch.Tensor):
            checks.require(
                lambda norm: norm is not True and norm > 0, "0 or more, or None", max_grad_norm=max_grad_norm
            )
        return Gate(max_grad_norm, bool(skip_nonfinite), loss_scaled)

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.loss_scaled

    def verdict(self, signals: Signals) -> Verdict:
        norm: Value = None
        factor = clipped = skipped = None
        if self.loss_scaled:
            factor, skipped = 1 / signals.loss_scale, signals.found_inf != 0
        if self.needs_norm:
            norm = signals.norm if factor is None else signals.norm * factor
        if self.skip_nonfinite:
            nonfinite = ~(norm < math.inf)
            skipped = nonfinite if skipped is None else skipped | nonfinite
        if self.max_grad_norm is not None:
            clip = ops.minimum(self.max_grad_norm / (norm + 1e-6), 1)
            factor = clip if factor is None else clip * factor
            clipped = clip < 1 if skipped is None else (clip < 1) & ~skipped
        return Verdict(norm, factor, clipped, skipped)


@dataclass(frozen=True)
class SlotForm:
    """What a kernel depends on, of a `Slot`."""

    name: str
    scalar: bool
    holds: str
    narrowest: torch.dtype


class Site(NamedTuple):
    """What the pipeline knows of one parameter's tensors, beside their values."""

    dtypes: Mapping[str, torch.dtype]
    place: Value
    index: Value


@dataclass(frozen=True)
class Pipeline:
    """The step of one group. Its fields may be concrete or traced."""

    rule: Rule
    slots: tuple[SlotForm, ...]
    gate: Gate
    ema_decay: Value
    state_dtype: torch.dtype | None
    rounding: str
    differentiable: bool  # then 16-bit values are rounded to nearest, which lets a gradient through
    first_values: tuple[tuple[str, Value], ...] = ()  # the slots that declare a number to start from

    @staticmethod
    def of(
        rule: Rule,
        gate: Gate,
        ema_decay: Value = None,
        state_dtype: torch.dtype | None = None,
        rounding: str = "stochastic",
        differentiable: bool = False,
        skippable: bool = False,
    ) -> "Pipeline":
        declared = rule.slots().items()
        slots = tuple([SlotForm(name, slot.scalar, slot.holds, slot._narrowest) for name, slot in declared])
        for slot in slots:
            if slot.name in (STEP, EMA, EMA_STARTED, RESIDUAL) or slot.name.endswith((CODES, SCALES)):
                raise TraceError(f"{type(rule).__name__} names a slot {slot.name!r}, which is reserved: rename it")
        first_values = [(name, slot.init) for name, slot in declared if skippable and _declares_number(slot)]
        return Pipeline(rule, slots, gate, ema_decay, state_dtype, rounding, bool(differentiable), tuple(first_values))

    @property
    def shaped(self) -> tuple[str, ...]:
        """The slots that only tensor operations touch. Like scalars, they are whole on every rank."""
        return self.rule._SHAPED if isinstance(self.rule, StagedRule) else ()

    def shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        return self.rule._shapes(tuple(shape)) if isinstance(self.rule, StagedRule) else {}

    def level(self, key: str) -> Level:
        if key in (STEP, EMA_STARTED, FACTOR, *self.shaped) or any(
            slot.scalar and slot.name == key for slot in self.slots
        ):
            return Level.TENSOR
        return Level.BLOCK if key.endswith(SCALES) else Level.ELEMENT

    def __call__(self, old: Mapping[str, Value], signals: Signals, site: Site) -> tuple[dict[str, Value], Value]:
        """The new parameter and state, and the condition under which to keep the old ones."""
        verdict = self.gate.verdict(signals)
        param, grad, step = old[PARAM], old[GRAD], old[STEP] + 1
        if RESIDUAL in old:
            param = storage.join_weight(param, old[RESIDUAL], site.dtypes[PARAM])
        if verdict.factor is not None:  # in two parts where it would be subnormal in float32
            shift = ops.where(verdict.factor < 2.0**-100, 2.0**-64, 1.0)
            grad = grad * shift * (verdict.factor / shift)
        # An infinite second moment would also be the scale of its whole 8-bit block.
        coded_squares = any(slot.holds == "squared" and slot.name not in old for slot in self.slots)
        if coded_squares or self.rule._needs_finite_squares():
            grad = _capped(grad, arithmetic_dtype(site.dtypes[PARAM]))
        state: dict[str, Value] = {slot.name: decoded(slot, old) for slot in self.slots}
        for name, value in self.first_values:
            state[name] = ops.where(1 / old[STEP] < 0, value, state[name])  # only for the count UNSTARTED
        if isinstance(self.rule, StagedRule):
            if PREPARED + self.rule._PREPARES[0] in old:
                prepared = self.rule._prepare(param, grad, state, step)
                unchanged = {STEP: old[STEP]}  # a back end expects every program to store a count
                return {PREPARED + name: value for name, value in prepared.items()} | unchanged, verdict.skipped
            given = {key[len(GIVEN) :]: old[key] for key in old if key.startswith(GIVEN)}
            state = {**state, **given, STAGES_RAN: True}
        before = param
        param, slots = self._checked(self.rule.update(param, grad, state, step))

        new = {STEP: step}
        if self.ema_decay is not None:
            # Until a step has a rate above 0, the average is whatever the weights are. torch.distributed.checkpoint
            # takes such a step to make the state, and only then loads the weights.
            started = old[EMA_STARTED] > 0
            new[EMA] = ops.lerp(ops.where(started, old[EMA], before), param, 1 - self.ema_decay)
            new[EMA_STARTED] = ops.where(started | (getattr(self.rule, "lr", 1) != 0), 1, 0)
        noise = storage.Noise(site.place, step, site.index, old[GRAD])

        def rounded(key: str, value: Value) -> Value:
            if site.dtypes[key].itemsize > 2 or self.differentiable:
                return value
            return storage.round_stochastically(_for_each(value, old[PARAM]), site.dtypes[key], noise)

        for slot in self.slots:
            if slot.name in old:
                new[slot.name] = rounded(slot.name, slots[slot.name])
            else:
                encoded = storage.CODES[slot.holds].encode(_for_each(slots[slot.name], old[PARAM]), noise)
                new[slot.name + CODES], new[slot.name + SCALES] = encoded
        if RESIDUAL in old:
            new[PARAM], new[RESIDUAL] = storage.split_weight(_for_each(param, old[PARAM]), site.dtypes[PARAM])
        else:
            new[PARAM] = param if self.rounding == "nearest" else rounded(PARAM, param)
        return new, verdict.skipped

    def _checked(self, result: object) -> tuple[Value, Mapping[str, Value]]:
        declared = sorted([slot.name for slot in self.slots])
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


def decoded(slot: SlotForm, stored: Mapping[str, Value]) -> Value:
    if slot.name in stored:
        return stored[slot.name]
    return storage.CODES[slot.holds].decode(stored[slot.name + CODES], stored[slot.name + SCALES])


def _for_each(value: Value, like: Value) -> Value:
    """A rule may give one number for all elements."""
    if isinstance(like, Node):
        return graph.lift(value, Kind.FLOAT)
    return value if isinstance(value, torch.Tensor) and value.shape == like.shape else torch.zeros_like(like) + value


class Settings(NamedTuple):
    """A group's pipeline, with its structure and numbers."""

    pipeline: Pipeline
    structure: Hashable
    numbers: list[Value]

    @staticmethod
    def of(pipeline: Pipeline) -> "Settings":
        numbers: list[Value] = []
        return Settings(pipeline, fields.split(pipeline, numbers), numbers)


def arithmetic_dtype(param: torch.dtype) -> torch.dtype:
    return torch.float64 if param in (torch.float64, torch.complex128) else torch.float32


def dtypes_of(param: torch.Tensor, grad: torch.Tensor, state: Mapping[str, torch.Tensor]) -> dict[str, torch.dtype]:
    """Of the real numbers in each tensor, in the order of a program's columns."""
    tensors = {GRAD: grad, PARAM: param, **state}
    return {key: tensor.real.dtype if tensor.is_complex() else tensor.dtype for key, tensor in tensors.items()}


def program_for(
    structure: Hashable, param: torch.Tensor, grad: torch.Tensor, state: Mapping[str, torch.Tensor]
) -> Program:
    return trace(structure, tuple(dtypes_of(param, grad, state).items()))


@functools.cache
def trace(structure: Hashable, dtypes: tuple[tuple[str, torch.dtype], ...]) -> Program:
    """The program of a pipeline's `structure`, for tensors of these names and dtypes."""
    index = itertools.count()
    pipeline: Pipeline = fields.join(structure, lambda: graph.number(next(index)))
    columns = {name: Column(name, dtype, pipeline.level(name)) for name, dtype in dtypes}
    signals = Signals(*map(graph.shared, range(len(Signals._fields))))
    old = {name: graph.load(column) for name, column in columns.items()}
    new, skip = pipeline(old, signals, Site(dict(dtypes), graph.place(), graph.index()))
    stores = {
        columns[name]: value if isinstance(value, Node) and value.kind is Kind.BITS else graph.lift(value, Kind.FLOAT)
        for name, value in new.items()
    }
    for column, node in stores.items():
        if node.level > column.level:
            raise TraceError(
                f"the scalar slot {column.name!r} of {type(pipeline.rule).__name__} is given a value for each element. "
                "Compute it from the step, the fields and other scalar slots only, or drop scalar=True"
            )
    return Program(tuple(columns.values()), stores, skip, arithmetic_dtype(columns[PARAM].dtype))
