"""A parameter's shape and layout, as the passes of a program with reductions see them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from steepest.backends import table
from steepest.compiler.operands import Operands
from steepest.compiler.program import Program
from steepest.tensors import layout
from steepest.trace import graph
from steepest.trace.graph import Level
from steepest.trace.passes import Pass


class Geometry(NamedTuple):
    """The values of every level lie densely, in the order of the parameter's dimensions; beside codes, row-major."""

    shape: tuple[int, ...]  # of this rank's part
    order: tuple[int, ...]
    whole: tuple[int, ...]
    is_sharded: bool
    opaque: tuple[tuple[str, int], ...]  # the sizes of those slots
    dims: tuple[tuple[int, int], ...]  # the parameter's `layout.runs`, if it lies in another order than its state
    positions: tuple[Sequence[int], ...] | None = None  # as a `Shard` gives them, if the program has any

    @staticmethod
    def of(operands: Operands, program: Program) -> "Geometry | None":
        """None for an elementwise program over tensors that lie alike."""
        param, state, buffers = operands.param, operands.state, program.buffers
        is_apart = not param.is_contiguous() and any(x.level is Level.BLOCK or x.every > 1 for x in buffers)
        if program.is_elementwise and not is_apart:
            return None
        opaque = tuple([(x.name, state[x.name].numel()) for x in buffers if x.level is Level.OPAQUE])
        order, dims = (tuple(range(param.ndim)), layout.runs(param)) if is_apart else (layout.memory_order(param), ())
        shape, shard, positions = tuple(param.shape), operands.shard, None
        if program.has_positions:
            positions = shard.positions() if shard else tuple(map(range, shape))
        return Geometry(shape, order, operands.whole_shape(), shard is not None, opaque, dims, positions)

    @property
    def has_gaps(self) -> bool:
        """Whether some of its `positions` do not follow each other, so that no kernel can find them."""
        return not all(isinstance(each, range) for each in self.positions or ())

    def places(self) -> list[int]:
        """The values of the `"place"` nodes: a position, and then pairs of a length and a stride."""
        if self.positions is None:
            return []
        strides, runs = layout.dense_strides(self.whole, range(len(self.whole))), list[list[int]]()
        for dim in [dim for dim in reversed(self.order) if self.shape[dim] > 1]:
            if runs and math.prod(runs[-1]) == strides[dim]:
                runs[-1][0] *= self.shape[dim]
            else:
                runs.append([self.shape[dim], strides[dim]])
        first = layout.first_position(self.positions, self.whole)
        return [first, *(number for run in runs or [[1, 1]] for number in run)]

    def size(self, level: Level) -> int:
        return math.prod(level.shape(self.shape))

    def strides(self, level: Level) -> tuple[int, ...]:
        return layout.dense_strides(level.shape(self.shape), self.order)

    def record(self, pass_: Pass) -> list[int]:
        """A record for that pass, with the fields that follow from the shape."""
        fields, shape = table.fields_of(pass_), pass_.domain.shape(self.shape)
        record = [0] * fields.count
        record[table.SIZE] = math.prod(shape)
        for (length, stride), found_dim in zip(fields.dims, self.dims, strict=False):
            record[length], record[stride] = found_dim
        for level, axis in fields.axes.items():
            if len(shape) >= -(dim := table.REDUCED_DIMS[level]):
                found = shape[dim], self.strides(pass_.domain)[dim], self.size(pass_.domain.without(dim))
                record[axis.length], record[axis.stride], record[axis.values] = found
        for axes, field in fields.sizes.items():
            record[field] = graph.size_along(axes, self.whole)
        for index, field in fields.places.items():
            record[field] = self.places()[index]
        for (name, _, level, _), field in fields.copied.items():
            record[field] = dict(self.opaque)[name] if level is Level.OPAQUE else self.size(level)
        return record
