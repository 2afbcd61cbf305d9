"""A traced step: its passes, the whole functions between them, and the values that they hand on."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from steepest.trace.graph import AXES, Buffer, Level, Node, ordered
from steepest.trace.passes import Pass
from steepest.trace.whole import Whole


class Stage(NamedTuple):
    """When something is computed. Ranks and parameters that go through the same turns can meet between them."""

    totals: int  # how many times all parameters have had to meet, for an `ops.total`
    depth: int  # how many reductions or whole functions lie before it since then

    def next(self) -> "Stage":
        return Stage(self.totals, self.depth + 1)

    def all_reduce(self) -> "Stage":
        """The last before the next total is known."""
        return Stage(self.totals, 1 << 30)


BEFORE_LAST, LAST = Stage(1 << 30, 0), Stage(1 << 30, 1)


def is_skipped_alone(skip: Node) -> bool:
    """Whether that condition may hold for one parameter and not for the others."""
    return any(node.op == "norm" for node in ordered([skip]))


class OldPass(NamedTuple):
    """A program that runs over the values of one level. Its columns' levels are those that it sees.

    To a pass over rows, say, the rows are the elements, and each matrix is a column of them.
    """

    stage: Stage
    domain: Level
    pass_: Pass


class Result(NamedTuple):
    """One of the tensors that a whole function returns.

    In an opaque column it stays whole: as it is for another such function, or ready to be copied into `slot`.
    In any other it is this rank's part, laid out like the parameter.
    """

    position: int
    buffer: Buffer
    slot: str | None

    @property
    def is_for_a_call(self) -> bool:
        return self.buffer.level is Level.OPAQUE and self.slot is None


class WholeCall(NamedTuple):
    """A whole function. It runs after the passes of its turn."""

    stage: Stage
    whole: Whole
    arguments: Any  # its nodes are columns to load, or are among the next
    on_host: Sequence[Node]  # the arguments that depend on the rule's fields and the shape alone
    outline: str  # of what it must return
    results: Sequence[Result]


class Sum(NamedTuple):
    """The result of a reduction, which is only this rank's share until the ranks have met."""

    buffer: Buffer
    kind: str
    stage: Stage
    operand: Level
    total: int | None  # which `ops.total` it goes into. None: it is the parameter's own


@dataclass(frozen=True, eq=False)
class Program:
    """Only its last action, a pass over the elements, writes the weights and the state, unless it `writes_early`."""

    buffers: tuple[Buffer, ...]  # the gradient, the parameter and its state
    actions: tuple[OldPass | WholeCall, ...]
    dtype: torch.dtype
    sums: tuple[Sum, ...] = ()
    kept: tuple[Buffer, ...] = ()  # values of rows and columns that one pass leaves for another
    passed: tuple[Buffer, ...] = ()  # what passes leave for whole functions
    shared_stores: Mapping[str, Node] = field(default_factory=dict)
    asks_for_shape: bool = False  # whether the rule did, so that another shape may have another procedure
    writes_early: bool = False

    @functools.cached_property
    def passes(self) -> list[OldPass]:
        return [action for action in self.actions if isinstance(action, OldPass)]

    @functools.cached_property
    def calls(self) -> list[WholeCall]:
        return [action for action in self.actions if isinstance(action, WholeCall)]

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return len(self.actions) == 1 and not self.passes[0].pass_.needs_shape and not self.is_coupled

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether each row could be stepped by itself."""
        levels = {buffer.level for buffer in (*self.buffers, *self.kept)} - {Level.TENSOR}
        levels |= {each.buffer.level for each in self.sums}
        sizes = {axes for each in self.passes for axes in each.pass_.sizes}
        is_alone = not (self.calls or self.is_coupled)
        return is_alone and levels <= {Level.ELEMENT, Level.ROW} and sizes <= {AXES[-1]}

    @functools.cached_property
    def totals(self) -> tuple[Stage, ...]:
        """After which turn each is added up. In a launcher's shared numbers they follow the gradient's statistics."""
        return tuple([each.stage.all_reduce() for each in self.sums if each.total is not None])

    @functools.cached_property
    def is_coupled(self) -> bool:
        """Whether one parameter's step depends on the others'."""
        return bool(self.totals or self.shared_stores)

    @functools.cached_property
    def call_hyperparameters(self) -> list[int]:
        """The numbers that its whole functions are given, by their indices."""
        return [node.detail for call in self.calls for node in ordered(call.on_host) if node.op == "hyperparameter"]

    @functools.cached_property
    def is_matrixwise(self) -> bool:
        """Whether its whole functions need no more than whole matrices, however the leading dimensions are cut."""
        results = [result for call in self.calls for result in call.results]
        has_all = any(result.slot or result.buffer.level is Level.TENSOR for result in results)
        has_all |= any(buffer.level is Level.OPAQUE for buffer in self.buffers)
        return all(call.whole.matrixwise for call in self.calls) and not has_all

    def must_stop(self, is_sharded: bool) -> bool:
        """Whether a parameter's passes must wait for other parameters, other ranks or a whole function."""
        return bool(self.calls or self.is_coupled or (is_sharded and not self.is_elementwise))

    @functools.cached_property
    def shared_formula(self) -> list[Node]:
        return ordered(self.shared_stores.values())
