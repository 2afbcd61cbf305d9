"""From a group's pipeline to the procedures that the back ends run."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from steepest import graph, whole
from steepest.engine import fields
from steepest.engine.clipping import GradStats
from steepest.engine.cutting import Cutter
from steepest.engine.entries import EMA, EMA_SHARE, EMA_STEPS, GRAD, PARAM, STEP, Table
from steepest.engine.operands import Operands
from steepest.engine.pipeline import Pipeline, TensorInfo, arithmetic_dtype
from steepest.engine.procedure import Procedure
from steepest.graph import Column, Kind, Level, Node, TraceError, Value

_Dtypes = tuple[tuple[str, torch.dtype], ...]
_LEVELS = {
    Level.TENSOR: "one value",
    Level.MATRIX: "a value for each matrix",
    Level.ROW: "a value for each row",
    Level.COLUMN: "a value for each column",
    Level.ELEMENT: "a value for each element",
    Level.OPAQUE: "a tensor of another shape",
}


class _Traces:
    """The procedures of one structure, table and set of dtypes. Shapes that the rule does not tell apart share one."""

    def __init__(self) -> None:
        self.by_shape: dict[tuple[int, ...], tuple[Procedure, list[Value]]] = {}  # with `Settings._given_to_calls`
        self.by_answers: dict[tuple[Hashable, ...], Procedure] = {}


@functools.cache
def _traces(structure: Hashable, table: Table, dtypes: _Dtypes) -> _Traces:
    return _Traces()


class Settings:
    """A group's pipeline in two parts: the structure, which selects a procedure, and the numbers that it reads."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.numbers: list[Value] = []
        self.structure = fields.split(pipeline, self.numbers)
        self.clipping, self.differentiable = pipeline.clipping, pipeline.differentiable
        self.table = pipeline.table
        self._pipeline: Pipeline | None = pipeline
        self._zeros: list[bool] | None = None
        self._traces: dict[Hashable, _Traces] = {}
        self._by_rows: dict[torch.Size, bool] = {}

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = fields.join(self.structure, iter(self.numbers).__next__)
        return self._pipeline

    def set_numbers(self, start: int, numbers: list[Value]) -> None:
        self.numbers[start : start + len(numbers)] = numbers
        self._pipeline = self._zeros = None

    def zeros(self) -> list[bool]:
        """Whether each number is 0, which may turn a term off."""
        if self._zeros is None:
            self._zeros = [not isinstance(number, torch.Tensor) and not number for number in self.numbers]
        return self._zeros

    def table_at(self, shape: Sequence[int]) -> Table:
        return self.pipeline.at(shape).table if self.table.by_shape else self.table

    def procedure(self, operands: Operands) -> Procedure:
        """Raises if the rule is faulty, or cannot take this parameter."""
        param, shape = operands.param, operands.whole_shape()
        dtypes = tuple([pair for pair in operands.dtypes().items() if pair[0] not in self.table.shared])
        procedure = self._procedure(self.table_at(shape), dtypes, shape, param.device)
        if param.is_complex() and (procedure.asks_for_shape or not procedure.is_elementwise):
            name = type(self.pipeline.rule).__name__
            raise TypeError(f"{name} does not support complex parameters, and {operands.name} is {param.dtype}")
        return procedure

    def for_lookups(self, operands: Operands) -> Procedure:
        """The same, for a step of some of its rows. Their sums have at least 32 bits."""
        if operands.dtypes()[GRAD].itemsize < 4:
            operands = operands._replace(grad=torch.empty(0, dtype=torch.float32, device="cpu"))
        is_coded = self.table.has_codes(operands.state)
        procedure = (self._for_blocks if is_coded else self._for_rows).procedure(operands)
        if self.can_step_rows(operands.param) and (procedure.is_elementwise or not (is_coded or operands.shard)):
            return procedure
        raise RuntimeError(
            f"{type(self.pipeline.rule).__name__} does not support the sparse gradient of {operands.name}, even with "
            "lazy=True: with these settings its step needs more than the rows that were looked up. Use a dense one"
        )

    def can_step_rows(self, param: torch.Tensor) -> bool:
        """Whether the rule's step of a row needs nothing of the others, or of the whole."""
        if (shape := param.shape) not in self._by_rows:
            procedure = self.outline(shape, param.device)
            is_rowwise = procedure.is_elementwise or (len(shape) > 1 and procedure.is_rowwise)
            self._by_rows[shape] = is_rowwise and self.pipeline.rule._can_be_lazy()
        return self._by_rows[shape]

    @functools.cached_property
    def _for_rows(self) -> "Settings":
        return Settings(dataclasses.replace(self.pipeline, by_rows=True))

    @functools.cached_property
    def _for_blocks(self) -> "Settings":
        return Settings(dataclasses.replace(self.pipeline, by_rows=True, by_blocks=True))

    def outline(self, shape: Sequence[int], device: torch.device) -> Procedure:
        """That of any parameter of `shape`, but for how its tensors are stored."""
        table = self.table_at(shape)
        keys = [GRAD, PARAM, STEP, *(slot.name for slot in table.slots if not slot.shared)]
        keys += [EMA, EMA_STEPS, EMA_SHARE] if table.averaged else []
        return self._procedure(table, tuple([(key, torch.float32) for key in keys]), tuple(shape), device)

    def traced_rule(self, shape: tuple[int, ...]) -> tuple[Node, dict[str, Node], dict[str, Node]]:
        """The rule alone: the new parameter, the slots, and their new values."""
        table, index = self.table_at(shape), itertools.count()

        def update() -> tuple[Node, dict[str, Node], dict[str, Node]]:
            pipeline: Pipeline = fields.join(self.structure, lambda: graph.number(next(index))).with_table(table)
            keys = PARAM, GRAD, STEP, *(slot.name for slot in table.slots)
            old = {key: graph.load(Column(key, torch.float32, pipeline.level(key))) for key in keys}
            param, grad, step = map(old.pop, keys[:3])
            param, slots = pipeline.rule.update(param, grad, dict(old), step)
            return param, old, {name: value for name, value in slots.items() if isinstance(value, Node)}

        trial = functools.partial(self._trial, shape, torch.float32, torch.device("cpu"))
        return graph.within(graph.Trace(shape, torch.float32, trial), update)

    def _procedure(self, table: Table, dtypes: _Dtypes, shape: tuple[int, ...], device: torch.device) -> Procedure:
        if (table, dtypes) not in self._traces:  # the structure is slow to hash
            self._traces[table, dtypes] = _traces(self.structure, table, dtypes)
        known = self._traces[table, dtypes]
        if procedure := known.by_answers.get(()):
            return procedure
        procedure, numbers = known.by_shape.get(shape, (None, None))
        if procedure is None or numbers != self._given_to_calls(procedure):
            dtype = arithmetic_dtype(dict(dtypes)[PARAM])
            trace = graph.Trace(shape, dtype, lambda: self._trial(shape, dtype, device))
            procedure = graph.within(trace, lambda: _traced(self.structure, table, dtypes, known))
            known.by_shape[shape] = procedure, self._given_to_calls(procedure)
        return procedure

    def _given_to_calls(self, procedure: Procedure) -> list[Value]:
        """The numbers that may decide what a whole function returns."""
        return [self.numbers[i] for i in procedure.call_numbers if not isinstance(self.numbers[i], torch.Tensor)]

    def _trial(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Any]:
        """What the rule's whole functions return at a first step. Tensors without memory do for most functions."""
        one = functools.partial(torch.ones, (), dtype=torch.float64, device="cpu")
        generator = torch.Generator().manual_seed(0)

        def first(pipeline: Pipeline, key: str, init: Value, device: torch.device) -> torch.Tensor:
            if pipeline.level(key) is Level.TENSOR:
                return one()
            own = pipeline.shape(key, shape, shape)
            if device.type == "meta" or not callable(init):
                return torch.zeros(own, dtype=dtype, device=device) + (init if isinstance(init, float | int) else 0)
            return torch.randn(own, dtype=dtype, device="cpu", generator=generator).to(device)

        def update(device: torch.device) -> None:
            numbers = iter([one() if isinstance(number, torch.Tensor) else number for number in self.numbers])
            pipeline: Pipeline = fields.join(self.structure, numbers.__next__).at(shape)
            slots = pipeline.rule.slots()
            state = {
                slot.name: first(pipeline, slot.name, slots[slot.name].init, device) for slot in pipeline.table.slots
            }
            param, grad, step = (first(pipeline, key, torch.randn, device) for key in (PARAM, GRAD, STEP))
            pipeline.rule.update(param, grad, state, step)

        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            try:
                return whole.results_of(lambda: update(torch.device("meta")))
            except Exception:  # it reads a value, or uses a tensor of its own
                return whole.results_of(lambda: update(device))


def _traced(structure: Hashable, table: Table, dtypes: _Dtypes, known: _Traces) -> Procedure:
    trace, index = graph.active(), itertools.count()
    pipeline: Pipeline = fields.join(structure, lambda: graph.number(next(index))).with_table(table)
    own = [Column(name, dtype, pipeline.level(name)) for name, dtype in dtypes]
    columns = {column.name: column for column in own}
    columns |= {name: Column(name, torch.float64, Level.TENSOR) for name in table.shared}
    stats = GradStats(*map(graph.shared, range(len(GradStats._fields))))
    stats = stats._replace(norm=graph.own_norm()) if pipeline.clipping.by_tensor else stats
    old = {name: graph.load(column) for name, column in columns.items()}
    info = TensorInfo({name: column.dtype for name, column in columns.items()}, graph.seed(), graph.index())
    new, skip = pipeline(old, stats, info)
    if (answers := tuple(trace.answers)) not in known.by_answers:
        stores = {columns[name]: _checked(pipeline, columns[name], value) for name, value in new.items()}
        shared_stores = {name: stores.pop(columns[name]) for name in table.shared}
        _check_shared(pipeline, shared_stores)
        known.by_answers[answers] = Cutter(trace, own, table.shared, skip).cut(stores, shared_stores)
    return known.by_answers[answers]


def _checked(pipeline: Pipeline, column: Column, value: Value) -> Node:
    """`value` as a node that `column` can hold."""
    rule = type(pipeline.rule).__name__
    if column.level is Level.OPAQUE:
        if not (isinstance(value, Node) and (value.op == "result" or value.detail == column)):
            raise TraceError(
                f"the slot {column.name!r} of {rule} has a shape of its own, so its new value must be what an "
                "@ops.whole function returns, or the old one"
            )
        return value
    node = value if isinstance(value, Node) and value.kind is Kind.BITS else graph.lift(value, Kind.FLOAT)
    if node.level & ~column.level:
        declared = "shared" if column.name in pipeline.table.shared else "reduced" if column.level else "scalar"
        raise TraceError(
            f"the {declared} slot {column.name!r} of {rule} holds {_LEVELS[column.level]}, and is given "
            f"{_LEVELS[node.level]}. Reduce that first, as with ops.mean, or drop {declared}"
            + ("" if column.level else "=True")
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
