"""A traced step: its passes, the whole functions between them, and the values that they hand on."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from steepest.tensors import pytrees
from steepest.trace.graph import AXES, Buffer, Level, Node, ordered
from steepest.trace.passes import Pass, Stage
from steepest.trace.whole import Whole


def is_skipped_alone(skip: Node) -> bool:
    """Whether that condition may hold for one parameter and not for the others."""
    return any(node.op == "norm" for node in ordered([skip]))


class Result(NamedTuple):
    """One of the tensors that a whole function returns.

    In an opaque buffer it stays whole: as it is for another such function, or ready to be copied into `slot`.
    In any other it is this rank's part, laid out like the parameter.
    """

    position: int
    buffer: Buffer
    slot: str | None

    @property
    def is_for_a_call(self) -> bool:
        return self.buffer.level is Level.OPAQUE and self.slot is None


class WholeCall(NamedTuple):
    """A whole function. It runs after the passes of its stage."""

    stage: Stage
    whole: Whole
    arguments: Any  # its nodes are buffers to load, or are among the next
    on_host: Sequence[Node]  # the formulas of the arguments that depend on the hyperparameters and the shape alone
    outline: str  # of what it must return
    results: Sequence[Result]

    @property
    def loaded(self) -> list[Buffer]:
        """The buffers that its arguments are read from."""
        nodes = ordered([leaf for leaf in pytrees.leaves(self.arguments) if isinstance(leaf, Node)])
        return [node.detail for node in nodes if node.op == "load"]


class Sum(NamedTuple):
    """The result of a reduction, which is only this rank's share until it has been all-reduced."""

    buffer: Buffer
    kind: str
    stage: Stage
    operand: Level
    total: int | None  # which `ops.total` it goes into. None: it is the parameter's own


@dataclass(frozen=True, eq=False)
class Program:
    """Only its last part, a pass over the elements, writes the weights and the state, unless it `writes_early`."""

    buffers: tuple[Buffer, ...]  # the gradient, the parameter and its state
    parts: tuple[Pass | WholeCall, ...]
    dtype: torch.dtype
    sums: tuple[Sum, ...] = ()
    kept: tuple[Buffer, ...] = ()  # values of rows and columns that one pass leaves for another
    passed: tuple[Buffer, ...] = ()  # what passes leave for whole functions
    shared_stores: Mapping[str, Node] = field(default_factory=dict)
    asks_for_shape: bool = False  # whether the rule did, so that another shape may have another program
    writes_early: bool = False
    variants: dict[Hashable, "Program"] = field(default_factory=dict, init=False)  # that the kernels run in its place

    @functools.cached_property
    def passes(self) -> list[Pass]:
        return [part for part in self.parts if isinstance(part, Pass)]

    @functools.cached_property
    def calls(self) -> list[WholeCall]:
        return [part for part in self.parts if isinstance(part, WholeCall)]

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return len(self.parts) == 1 and not self.passes[0].needs_shape and not self.is_coupled

    @functools.cached_property
    def has_positions(self) -> bool:
        """Whether it must know where each element lies in the whole parameter."""
        return any(each.has_positions or each.places for each in self.passes)

    @functools.cached_property
    def used(self) -> set[str]:
        """The names of the buffers of which it reads or writes more than one number."""
        return {buffer.name for each in self.passes for buffer in (*each.streams, *each.copies)}

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether each row could be stepped by itself."""
        levels = {buffer.level for buffer in (*self.buffers, *self.kept)} - {Level.TENSOR}
        levels |= {each.buffer.level for each in self.sums}
        sizes = {axes for each in self.passes for axes in each.sizes}
        is_alone = not (self.calls or self.is_coupled or self.has_positions)
        return is_alone and levels <= {Level.ELEMENT, Level.ROW} and sizes <= {AXES[-1]}

    @functools.cached_property
    def totals(self) -> tuple[Stage, ...]:
        """After which stage each is added up. In a launcher's shared numbers they follow the gradient's statistics."""
        return tuple([each.stage.before_total() for each in self.sums if each.total is not None])

    @functools.cached_property
    def is_coupled(self) -> bool:
        """Whether one parameter's step depends on the others'."""
        return bool(self.totals or self.shared_stores)

    @functools.cached_property
    def call_hyperparameters(self) -> list[int]:
        """The hyperparameters that its whole functions are given, by their indices."""
        return [node.detail for call in self.calls for node in call.on_host if node.op == "hyperparameter"]

    @functools.cached_property
    def is_matrixwise(self) -> bool:
        """Whether its whole functions need no more than whole matrices, however the leading dimensions are cut."""
        results = [result for call in self.calls for result in call.results]
        has_all = any(result.slot or result.buffer.level is Level.TENSOR for result in results)
        has_all |= any(buffer.level is Level.OPAQUE for buffer in self.buffers)
        return all(call.whole.matrixwise for call in self.calls) and not has_all

    @functools.cached_property
    def is_batchable(self) -> bool:
        """Whether its whole functions, if it has any, can take several parameters at once."""
        results = [result.buffer for call in self.calls for result in call.results]
        has_own = any(buffer.level is Level.OPAQUE for buffer in (*self.buffers, *results))
        has_own |= any(buffer.level is Level.TENSOR for buffer in self.passed)  # such as their counts
        return all(call.whole.batched for call in self.calls) and not has_own

    def must_wait(self, is_sharded: bool) -> bool:
        """Whether a parameter's passes must wait for other parameters, other ranks or a whole function."""
        return bool(self.calls or self.is_coupled or (is_sharded and not self.is_elementwise))

    @functools.cached_property
    def shared_formula(self) -> list[Node]:
        return ordered(self.shared_stores.values())
