"""Everything that a step does to an element, written once: unscale and clip, the rule, the moving average."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from steepest import graph, ops
from steepest.engine import fields
from steepest.graph import Column, Kind, Level, Program, TraceError, Value
from steepest.rules import Rule

PARAM, GRAD = "<param>", "<grad>"  # beside the keys of the state, which no slot can then collide with
STEP, EMA = "step", "ema"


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

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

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
class Pipeline:
    """The step of one group. Its fields may be concrete or traced."""

    rule: Rule
    slots: tuple[tuple[str, bool], ...]  # each slot's name, and whether it is a scalar
    gate: Gate
    ema_decay: Value = None

    @staticmethod
    def of(rule: Rule, gate: Gate, ema_decay: Value = None) -> "Pipeline":
        return Pipeline(rule, tuple([(name, slot.scalar) for name, slot in rule.slots().items()]), gate, ema_decay)

    def entries(self) -> dict[str, Level]:
        """The keys of a parameter's state."""
        slots = {name: Level.TENSOR if scalar else Level.ELEMENT for name, scalar in self.slots}
        if reserved := slots.keys() & {STEP, EMA}:
            raise TraceError(f"{type(self.rule).__name__} names a slot {reserved.pop()!r}, which is taken: rename it")
        return {STEP: Level.TENSOR} | slots | ({} if self.ema_decay is None else {EMA: Level.ELEMENT})

    def __call__(self, old: Mapping[str, Value], signals: Signals) -> tuple[dict[str, Value], Value]:
        """The new parameter and state, and the condition under which to keep the old ones."""
        verdict = self.gate.verdict(signals)
        grad = old[GRAD]
        if verdict.factor is not None:  # in two parts where it would be subnormal in float32
            shift = ops.where(verdict.factor < 2.0**-100, 2.0**-64, 1.0)
            grad = grad * shift * (verdict.factor / shift)
        step = old[STEP] + 1
        param, slots = self._checked(
            self.rule.update(old[PARAM], grad, {name: old[name] for name, _ in self.slots}, step)
        )
        new = {PARAM: param, STEP: step, **slots}
        if self.ema_decay is not None:
            new[EMA] = ops.lerp(old[EMA], param, 1 - self.ema_decay)
        return new, verdict.skipped

    def _checked(self, result: object) -> tuple[Value, Mapping[str, Value]]:
        declared = sorted([name for name, _ in self.slots])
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
    return torch.float64 if param.to_real() == torch.float64 else torch.float32


@functools.cache
def trace(structure: Hashable, dtypes: tuple[torch.dtype, ...]) -> Program:
    """The program of a pipeline's `structure`, for a gradient, a parameter and its state of `dtypes`."""
    index = itertools.count()
    pipeline: Pipeline = fields.join(structure, lambda: graph.number(next(index)))
    levels = {GRAD: Level.ELEMENT, PARAM: Level.ELEMENT} | pipeline.entries()
    columns = {name: Column(name, dtype.to_real(), levels[name]) for name, dtype in zip(levels, dtypes, strict=True)}
    signals = Signals(*map(graph.shared, range(len(Signals._fields))))
    new, skip = pipeline({name: graph.load(column) for name, column in columns.items()}, signals)
    stores = {columns[name]: graph.lift(value, Kind.FLOAT) for name, value in new.items()}
    for column, node in stores.items():
        if node.level > column.level:
            raise TraceError(
                f"the scalar slot {column.name!r} of {type(pipeline.rule).__name__} is given a value for each element. "
                "Compute it from the step, the fields and other scalar slots only, or drop scalar=True"
            )
    return Program(tuple(columns.values()), stores, skip, arithmetic_dtype(columns[PARAM].dtype))
