"""A parameter's shape and layout, as the passes of a procedure with reductions see them."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from steepest.backends import table
from steepest.binding.operands import Operands
from steepest.compiler.program import OldPass, Program
from steepest.tensors import layout
from steepest.trace import graph
from steepest.trace.graph import Buffer, Level


def strided(param: torch.Tensor, buffers: tuple[Buffer, ...]) -> tuple[tuple[int, int], ...]:
    """Its `layout.runs`, if it lies in another order than its state. Else nothing."""
    is_apart = not param.is_contiguous() and any(buffer.level is Level.BLOCK for buffer in buffers)
    return layout.runs(param) if is_apart else ()


@functools.cache
def with_strides(program: Program, dims: int) -> Program:
    """For such a parameter, with that many runs."""
    actions = [
        one._replace(pass_=dataclasses.replace(one.pass_, dims=dims))
        if isinstance(one, OldPass) and one.domain is Level.ELEMENT
        else one
        for one in program.actions
    ]
    return dataclasses.replace(program, actions=tuple(actions))


class Geometry(NamedTuple):
    """The values of every level lie densely, in the order of the parameter's dimensions; beside codes, row-major."""

    shape: tuple[int, ...]  # of this rank's part
    order: tuple[int, ...]
    whole: tuple[int, ...]
    is_sharded: bool
    opaque: tuple[tuple[str, int], ...]  # the sizes of those slots
    dims: tuple[tuple[int, int], ...]  # as from `strided`

    @staticmethod
    def of(operands: Operands, buffers: tuple[Buffer, ...]) -> "Geometry":
        param, state = operands.param, operands.state
        opaque = tuple([(name, state[name].numel()) for name, _, level in buffers if level is Level.OPAQUE])
        dims = strided(param, buffers)
        order = tuple(range(param.ndim)) if dims else layout.memory_order(param)
        return Geometry(tuple(param.shape), order, operands.whole_shape(), operands.shard is not None, opaque, dims)

    def size(self, level: Level) -> int:
        return math.prod(level.shape(self.shape))

    def strides(self, level: Level) -> tuple[int, ...]:
        return layout.dense_strides(level.shape(self.shape), self.order)

    def words(self, one: OldPass) -> list[int]:
        """A row for that pass, with the words that follow from the shape."""
        words, shape = table.fields_of(one.pass_), one.domain.shape(self.shape)
        row = [0] * words.count
        row[table.SIZE] = math.prod(shape)
        for (length, stride), found_dim in zip(words.dims, self.dims, strict=False):
            row[length], row[stride] = found_dim
        for level, axis in words.axes.items():
            if len(shape) >= -(dim := table.REDUCED_DIMS[level]):
                found = shape[dim], self.strides(one.domain)[dim], self.size(one.domain.without(dim))
                row[axis.length], row[axis.stride], row[axis.values] = found
        for axes, word in words.sizes.items():
            row[word] = graph.size_along(axes, self.whole)
        for (name, _, level), word in words.copied.items():
            row[word] = dict(self.opaque)[name] if level is Level.OPAQUE else self.size(level)
        return row
