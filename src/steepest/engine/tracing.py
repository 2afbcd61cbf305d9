"""From a group's pipeline to the programs that the kernel back ends compile."""

import functools
import itertools
from collections.abc import Hashable

import torch

from steepest import graph
from steepest.engine import fields
from steepest.engine.clipping import GradStats
from steepest.engine.entries import PARAM
from steepest.engine.operands import Operands
from steepest.engine.pipeline import Pipeline, TensorInfo, arithmetic_dtype
from steepest.graph import Column, Kind, Node, Program, TraceError, Value


class Settings:
    """A group's pipeline in two parts: the structure, which selects a program, and the numbers that it reads."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.numbers: list[Value] = []
        self.structure = fields.split(pipeline, self.numbers)
        self.clipping, self.differentiable = pipeline.clipping, pipeline.differentiable
        self._pipeline: Pipeline | None = pipeline
        self._programs: dict[Hashable, Program] = {}

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = fields.join(self.structure, iter(self.numbers).__next__)
        return self._pipeline

    def set_numbers(self, start: int, numbers: list[Value]) -> None:
        self.numbers[start : start + len(numbers)] = numbers
        self._pipeline = None

    def program(self, operands: Operands) -> Program:
        dtypes = tuple(operands.dtypes().items())
        if dtypes not in self._programs:  # the structure is slow to hash
            self._programs[dtypes] = trace(self.structure, dtypes)
        return self._programs[dtypes]


@functools.cache
def trace(structure: Hashable, dtypes: tuple[tuple[str, torch.dtype], ...]) -> Program:
    """The program of a pipeline's `structure`, for tensors of these names and dtypes."""
    index = itertools.count()
    pipeline: Pipeline = fields.join(structure, lambda: graph.number(next(index)))
    columns = {name: Column(name, dtype, pipeline.level(name)) for name, dtype in dtypes}
    stats = GradStats(*map(graph.shared, range(len(GradStats._fields))))
    old = {name: graph.load(column) for name, column in columns.items()}
    new, skip = pipeline(old, stats, TensorInfo(dict(dtypes), graph.seed(), graph.index()))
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
