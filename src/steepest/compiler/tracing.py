"""From a group's pipeline to the programs that the back ends run."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from steepest.compiler import purity, zero_gradient
from steepest.compiler.clipping import GradSummary
from steepest.compiler.cutting import Cutter
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline, arithmetic_dtype
from steepest.compiler.program import Program
from steepest.compiler.trial import Trial
from steepest.formats.entries import EMA, EMA_SHARE, EMA_STEPS, GAUGES, GRAD, PARAM, STEP, Table
from steepest.rules import fields
from steepest.trace import graph
from steepest.trace.graph import Buffer, Kind, Level, Node, Value
from steepest.trace.refusals import TraceError

_Dtypes = tuple[tuple[str, torch.dtype], ...]
_Traced = tuple[Node, dict[str, Node], dict[str, Node]]
_LEVELS = {
    Level.TENSOR: "one value",
    Level.MATRIX: "a value for each matrix",
    Level.ROW: "a value for each row",
    Level.COLUMN: "a value for each column",
    Level.ELEMENT: "a value for each element",
    Level.OPAQUE: "a tensor of another shape",
}


class _Traces:
    """The programs of one kernel key, table and set of dtypes. Shapes that the rule does not tell apart share one."""

    def __init__(self) -> None:
        self.by_shape: dict[tuple[int, ...], tuple[Program, list[float]]] = {}  # with `Settings._given_to_calls`
        self.by_answers: dict[tuple[Hashable, ...], Program] = {}


@functools.lru_cache(fields.KEPT)
def _traces(kernel_key: Hashable, table: Table, dtypes: _Dtypes) -> _Traces:
    return _Traces()


class Settings:
    """A group's pipeline in two parts: the kernel key, which selects a program, and the hyperparameters."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.hyperparameters: list[Value] = []
        self.kernel_key = fields.split(pipeline, self.hyperparameters)
        self.clipping, self.differentiable = pipeline.clipping, pipeline.differentiable
        self.table, self.grad_dtype, self.track_norms = pipeline.table, pipeline.grad_dtype, pipeline.track_norms
        self._pipeline: Pipeline | None = pipeline
        self._zeros: list[bool] | None = None
        self._traces: dict[Hashable, _Traces] = {}
        self._for_rows: dict[bool, Settings] = {}
        self._by_rows: dict[torch.Size, bool] = {}

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = fields.join(self.kernel_key, iter(self.hyperparameters).__next__)
        return self._pipeline

    def set_hyperparameters(self, start: int, hyperparameters: Sequence[Value]) -> None:
        self.hyperparameters[start : start + len(hyperparameters)] = hyperparameters
        self._pipeline = self._zeros = None

    def zeros(self) -> list[bool]:
        """Whether each hyperparameter is 0, which may turn a term off."""
        if self._zeros is None:
            self._zeros = [not isinstance(number, torch.Tensor) and not number for number in self.hyperparameters]
        return self._zeros

    def table_at(self, shape: Sequence[int]) -> Table:
        return self.pipeline.at(shape).table if self.table.by_shape else self.table

    def program(self, operands: Operands) -> Program:
        """Raises if the rule is faulty, or cannot take this parameter."""
        param, shape = operands.param, operands.whole_shape()
        dtypes = tuple([pair for pair in operands.dtypes().items() if pair[0] not in self.table.shared])
        program = self._program(self.table_at(shape), dtypes, shape, param.device)
        if param.is_complex() and (program.asks_for_shape or not program.is_elementwise):
            name = type(self.pipeline.rule).__name__
            raise TypeError(f"{name} does not support complex parameters, and {operands.name} is {param.dtype}")
        if program.has_positions and math.prod(shape) > 2**32:
            raise ValueError(f"{operands.name} has over 2**32 elements, which its step cannot tell apart")
        return program

    def for_sparse_rows(self, operands: Operands) -> Program:
        """The same, for a step of some of its rows. Their sums have at least 32 bits."""
        if operands.dtypes()[GRAD].itemsize < 4:
            operands = operands._replace(grad=torch.empty(0, dtype=torch.float32, device="cpu"))
        is_quantized = self.table.has_codes(operands.state)
        if is_quantized not in self._for_rows:
            self._for_rows[is_quantized] = Settings(replace(self.pipeline, by_rows=True, by_blocks=is_quantized))
        program = self._for_rows[is_quantized].program(operands)
        if self.can_step_rows(operands.param) and (program.is_elementwise or not (is_quantized or operands.shard)):
            return program
        raise RuntimeError(
            f"{type(self.pipeline.rule).__name__} does not support the sparse gradient of {operands.name}, even with "
            "lazy=True: with these settings its step needs more than the rows that were looked up. Use a dense one"
        )

    def can_step_rows(self, param: torch.Tensor) -> bool:
        """Whether the rule's step of a row needs nothing of the others, and it does its job with some left out."""
        if (shape := param.shape) not in self._by_rows:
            program = self.outline(shape, param.device)
            is_rowwise = program.is_elementwise or (len(shape) > 1 and program.is_rowwise)
            self._by_rows[shape] = is_rowwise and not self._returns_to_a_copy(tuple(shape))
        return self._by_rows[shape]

    def _returns_to_a_copy(self, shape: tuple[int, ...]) -> bool:
        """Whether a copy of the weights goes into the new ones. Then an unused row would have to move too."""
        if not (copies := dict(self.pipeline.copies)):
            return False
        nodes = graph.ordered([graph.lift(self.traced_rule(shape)[0], Kind.FLOAT)])
        return any(node.op == "load" and node.detail.name in copies for node in nodes)

    def rests_without_gradient(self, param: torch.Tensor) -> bool:
        """Whether a row with a zero gradient stays as it is, so that a step may leave it out."""
        if self.table.averaged or not self.can_step_rows(param):
            return False
        return zero_gradient.changes_nothing(*self.traced_rule(tuple(param.shape)), self.zeros())

    def outline(self, shape: Sequence[int], device: torch.device) -> Program:
        """That of any parameter of `shape`, but for how its tensors are stored."""
        table = self.table_at(shape)
        keys = [GRAD, PARAM, STEP, *(slot.name for slot in table.slots if not slot.shared)]
        keys += [EMA, EMA_STEPS, EMA_SHARE] if table.averaged else []
        return self._program(table, tuple([(key, torch.float32) for key in keys]), tuple(shape), device)

    def traced_rule(self, shape: tuple[int, ...], trace: graph.Trace | None = None) -> _Traced:
        """The rule alone: the new parameter, the slots, and their new values."""
        cpu = torch.device("cpu")
        trace = trace or graph.Trace(shape, torch.float32, self._trial(shape, torch.float32, cpu))

        def update() -> _Traced:
            pipeline = _with_nodes(self.kernel_key, self.table_at(shape))
            keys = PARAM, GRAD, STEP, *(slot.name for slot in pipeline.table.slots)
            old = {key: graph.load(pipeline.buffer(key, trace.dtype)) for key in keys}
            param, grad, count = map(old.pop, keys[:3])
            param, slots = pipeline.stepped(param, grad, old, count)
            return param, old, {name: value for name, value in slots.items() if isinstance(value, Node)}

        return graph.within(trace, update)

    def _trial(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Trial:
        return Trial(self.pipeline.slots, self.hyperparameters, shape, dtype, device)

    def _program(self, table: Table, dtypes: _Dtypes, shape: tuple[int, ...], device: torch.device) -> Program:
        if (table, dtypes) not in self._traces:  # the kernel key is slow to hash
            self._traces[table, dtypes] = _traces(self.kernel_key, table, dtypes)
        known = self._traces[table, dtypes]
        if program := known.by_answers.get(()):
            return program
        is_fixed = {*map(type, shape)} <= {int}  # under torch.compile, a length may be a symbol
        program, given = known.by_shape.get(shape, (None, None)) if is_fixed else (None, None)
        if program is None or given != self._given_to_calls(program):
            program = self._trace(table, dtypes, shape, device, known)
            known.by_shape |= {shape: (program, self._given_to_calls(program))} if is_fixed else {}
        return program

    def _trace(
        self, table: Table, dtypes: _Dtypes, shape: tuple[int, ...], device: torch.device, known: _Traces
    ) -> Program:
        dtype = arithmetic_dtype(dict(dtypes)[PARAM])
        trial = self._trial(shape, dtype, device)

        def result(_: Node) -> object:
            if not trial.results:
                self.traced_rule(shape, graph.Trace(shape, dtype, trial))
            return trial.results[len(graph.active().calls)]

        trace = graph.Trace(shape, dtype, result)
        new, skip, buffers = graph.within(trace, lambda: _traced(self.kernel_key, table, dtypes))
        if (answers := tuple(trace.answers)) not in known.by_answers:
            again = graph.Trace(shape, dtype, result)
            purity.check(type(self.pipeline.rule).__name__, trace, again, lambda: self.traced_rule(shape, again))
            known.by_answers[answers] = graph.within(trace, lambda: _cut(self.pipeline, table, new, skip, buffers))
        return known.by_answers[answers]

    def _given_to_calls(self, program: Program) -> list[float]:
        """The hyperparameters that may decide what a whole function returns."""
        given = [self.hyperparameters[index] for index in program.call_hyperparameters]
        return [float(value) for value in given if not isinstance(value, torch.Tensor)]


def _with_nodes(kernel_key: Hashable, table: Table) -> Pipeline:
    pipeline: Pipeline = fields.join(kernel_key, map(graph.hyperparameter, itertools.count()).__next__)
    return pipeline.with_table(table)


def _traced(kernel_key: Hashable, table: Table, dtypes: _Dtypes) -> tuple[dict[str, Value], Value, list[Buffer]]:
    """The new values, the condition for a skip, and the parameter's tensors."""
    pipeline = _with_nodes(kernel_key, table)
    own = [pipeline.buffer(name, dtype) for name, dtype in dtypes]
    stats = GradSummary(*map(graph.shared, range(len(GradSummary._fields))))
    stats = stats._replace(norm=graph.own_norm()) if pipeline.clipping.by_tensor else stats
    return *pipeline({name: graph.load(buffer) for name, buffer in _with_shared(own, table).items()}, stats), own


def _with_shared(own: list[Buffer], table: Table) -> dict[str, Buffer]:
    return {x.name: x for x in (*own, *(Buffer(name, torch.float64, Level.TENSOR) for name in table.shared))}


def _cut(pipeline: Pipeline, table: Table, new: Mapping[str, Value], skip: Value, own: list[Buffer]) -> Program:
    buffers = _with_shared(own, table)
    stores = {
        buffers[name]: _checked(pipeline, buffers[name], value) for name, value in new.items() if name not in GAUGES
    }
    shared_stores = {name: stores.pop(buffers[name]) for name in table.shared}
    _check_shared(pipeline, shared_stores)
    gauges = {name: new[name] for name in GAUGES if name in new}
    return Cutter(graph.active(), own, table.shared, skip).cut(stores, shared_stores, gauges)


def _checked(pipeline: Pipeline, buffer: Buffer, value: Value) -> Node:
    """`value` as a node that `buffer` can hold."""
    rule = type(pipeline.rule).__name__
    if buffer.level is Level.OPAQUE:
        if not (isinstance(value, Node) and (value.op == "result" or value.detail == buffer)):
            raise TraceError(
                f"the slot {buffer.name!r} of {rule} has a shape of its own, so its new value must be what an "
                "@ops.whole function returns, or the old one"
            )
        return value
    node = value if isinstance(value, Node) and value.kind is Kind.BITS else graph.lift(value, Kind.FLOAT)
    if node.level & ~buffer.level:
        declared = "shared" if buffer.name in pipeline.table.shared else "reduced" if buffer.level else "scalar"
        raise TraceError(
            f"the {declared} slot {buffer.name!r} of {rule} holds {_LEVELS[buffer.level]}, and is given "
            f"{_LEVELS[node.level]}. Reduce that first, as with ops.mean, or drop {declared}"
            + ("" if buffer.level else "=True")
        )
    return node


def _check_shared(pipeline: Pipeline, stores: Mapping[str, Node]) -> None:
    for name, value in stores.items():
        for node in graph.ordered([value], enter=lambda node: node.op != "total"):
            if node.op in ("reduce", "result", "size") or (node.op == "load" and node.detail.name not in stores):
                raise TraceError(
                    f"the shared slot {name!r} of {type(pipeline.rule).__name__} is given a value that differs from "
                    "parameter to parameter, as even step does. Compute it from ops.total, the fields and shared slots"
                )
