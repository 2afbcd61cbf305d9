"""What a back end is given to run: one pass over a tensor."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from steepest.trace.graph import Buffer, Level, Node, ordered

T = TypeVar("T")
IDENTITY = {"sum": 0.0, "squares": 0.0, "max": float("-inf")}
"""The kinds of reduction, each with its result for no elements."""


class Reduction(NamedTuple):
    result: Buffer  # of float64: one number, or one for each row or column
    kind: str
    operand: Node


class Stage(NamedTuple):
    """When something is computed. Parameters and ranks can exchange sums between the stages that they share."""

    totals: int  # how many global sums, for `ops.total`, lie before it
    depth: int  # how many reductions or whole functions lie before it since the last of those

    def next(self) -> "Stage":
        return Stage(self.totals, self.depth + 1)

    def before_total(self) -> "Stage":
        """The last before the next total is known."""
        return Stage(self.totals, 1 << 30)


LAST = Stage(1 << 30, 0)


@dataclass(frozen=True, eq=False)
class Pass:
    """A prologue that runs once a tensor, and a body that runs on each value of its `domain`.

    To a pass over rows, say, the rows are the elements, and each matrix is a column of them. The body sees a buffer
    of the level ROW or COLUMN as if each value stood at every element of its row or column.

    The prologue writes only coefficients. Its scalar results are stored with the tensor's first chunk,
    so a step that is interrupted between the two has changed nothing.
    A parameter that has no gradient is left out, and the results of its reductions are `IDENTITY`.
    """

    buffers: tuple[Buffer, ...]  # the first is the gradient
    stores: Mapping[Buffer, Node]  # a float is rounded to nearest; of an integer, the low bits are stored as they are
    skip: Node | None  # when true, nothing is stored
    dtype: torch.dtype  # of the body's arithmetic
    reductions: tuple[Reduction, ...] = ()
    copies: Mapping[Buffer, Buffer] = field(default_factory=dict)  # to each from which, together with the stores
    unless: Mapping[Buffer, Node] = field(default_factory=dict)  # coefficients that, when true, leave one store out
    stage: Stage = LAST
    domain: Level = Level.ELEMENT
    dims: int = 0  # how many lengths and strides lead to the elements of the `strided` buffers
    gauges: tuple[Reduction, ...] = ()  # sums of squares for the caller alone. Of a skipped tensor they mean nothing
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)  # for `kept_with_pass`

    @functools.cached_property
    def body(self) -> list[Node]:
        """The nodes of the vector loop, and the constants and coefficients that it reads."""
        roots = [node for buffer, node in self.stores.items() if buffer.level > Level.TENSOR]
        operands = [each.operand for each in (*self.reductions, *self.gauges)]
        return up_to_coefficients([*roots, *operands, *self.unless.values()])

    @functools.cached_property
    def streams(self) -> list[Buffer]:
        """The buffers that the body reads or writes."""
        used = {node.detail for node in self.body if node.op == "load"} | self.stores.keys()
        return [buffer for buffer in self.buffers if buffer in used and buffer.level > Level.TENSOR]

    @functools.cached_property
    def has_blocks(self) -> bool:
        return any(buffer.level is Level.BLOCK for buffer in self.streams)

    @functools.cached_property
    def spread(self) -> list[Buffer]:
        """The streams that have a value for each row or column."""
        return [buffer for buffer in self.streams if buffer.level in (Level.ROW, Level.COLUMN)]

    @functools.cached_property
    def sampled(self) -> list[Buffer]:
        """The streams that have a value only for some elements. What is loaded at the others means nothing."""
        return [buffer for buffer in self.streams if buffer.every > 1]

    @functools.cached_property
    def strided(self) -> list[Buffer]:
        """The streams that lie in another order than the one in which it takes the elements."""
        return list(filter(self.is_strided, self.streams))

    def is_strided(self, buffer: Buffer) -> bool:
        """The gradient and the parameter may be. Codes are always row-major."""
        return bool(self.dims) and buffer in self.buffers[:2] and buffer.dtype.is_floating_point

    @functools.cached_property
    def is_compact(self) -> bool:
        """Whether it rounds some elements to 16 bits or fewer."""
        return any(buffer.level is Level.ELEMENT and buffer.dtype.itemsize <= 2 for buffer in self.stores)

    @functools.cached_property
    def rough(self) -> set[Node]:
        """Of a compact one, the nodes whose last places cannot matter.

        They go only into what is so rounded, and its scales; or all their operands come from such state.
        """
        narrow = {x for x in self.stores if x.level is Level.ELEMENT and x.dtype.itemsize <= 2}
        narrow -= {x for x in narrow if x.dtype == torch.int16}  # which holds the last places of something wider
        exact = ordered([node for x, node in self.stores.items() if x.level is Level.ELEMENT and x not in narrow])
        noisy: set[Node] = set()
        for node in self.body:
            if (node.op == "load" and node.detail in narrow - {self.buffers[1]}) or not noisy.isdisjoint(node.args):
                noisy.add(node)
        from_state = {node for node in noisy if noisy.issuperset(x for x in node.args if x.level > Level.TENSOR)}
        return set(self.body) - set(exact) | from_state if self.is_compact else set()

    def with_nodes(self, by: Mapping[Node, Node]) -> "Pass":
        """With other nodes in place of some of the elements'."""
        sums = [*self.reductions, *self.gauges]
        new = iter(substituted(dict(enumerate([*self.stores.values(), *(x.operand for x in sums)])), by).values())
        stores = {buffer: next(new) for buffer in self.stores}
        sums = [each._replace(operand=next(new)) for each in sums]
        count = len(self.reductions)
        return replace(self, stores=stores, reductions=tuple(sums[:count]), gauges=tuple(sums[count:]))

    def reductions_to(self, *levels: Level) -> list[Reduction]:
        return [reduction for reduction in self.reductions if reduction.result.level in levels]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The sets of axes along which it reads the whole parameter's size."""
        return [node.detail for node in self.prologue if node.op == "size"]

    @functools.cached_property
    def has_positions(self) -> bool:
        return any(node.op == "position" for node in self.body)

    @functools.cached_property
    def places(self) -> list[int]:
        """Which it reads of the numbers that lead from an element's offset to its position."""
        return sorted({*(node.detail for node in self.prologue if node.op == "place"), *[0] * len(self.sampled)})

    @functools.cached_property
    def needs_shape(self) -> bool:
        """Whether it must know more of a tensor than how many elements it has."""
        return bool(self.spread or self.reductions or self.copies or self.sizes or self.places or self.has_positions)

    @functools.cached_property
    def scalar_stores(self) -> dict[Buffer, Node]:
        return {buffer: node for buffer, node in self.stores.items() if buffer.level is Level.TENSOR}

    @functools.cached_property
    def coefficients(self) -> dict[Node, int]:
        """What the prologue hands on, each with its index among a tensor's coefficients."""
        nodes = [node for node in self.body if node.level is Level.TENSOR and node.op != "constant"]
        nodes += self.scalar_stores.values()
        if self.skip is not None:
            nodes.append(self.skip)
        return {node: index for index, node in enumerate(dict.fromkeys(nodes))}

    @functools.cached_property
    def prologue(self) -> list[Node]:
        return ordered(self.coefficients)


def kept_with_pass(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function of a pass, and of further arguments, for just as long as the pass lives."""

    @functools.wraps(function)
    def cached(pass_: Pass, *args: Hashable) -> T:
        if (key := (function, *args)) not in pass_.derived:
            pass_.derived[key] = function(pass_, *args)
        found: T = pass_.derived[key]
        return found

    return cached


def substituted(roots: Mapping[T, Node], by: Mapping[Node, Node]) -> dict[T, Node]:
    """`roots`, with other nodes in place of some of the elements'."""
    new = dict(by)
    for node in ordered(roots.values(), enter=lambda node: node not in by):
        if node not in new:
            is_same = node.level is Level.TENSOR or not node.args
            args = () if is_same else tuple([new[arg] for arg in node.args])
            new[node] = node if is_same else Node(node.op, args, node.kind, node.level)
    return {key: new[node] for key, node in roots.items()}


def up_to_coefficients(roots: list[Node]) -> list[Node]:
    """What `roots` depend on, without what the prologue computes on the way."""
    return ordered(roots, enter=lambda node: node.level > Level.TENSOR)


@functools.cache
def reader(dtype: torch.dtype) -> Pass:
    """A pass that only names a gradient, for its norm."""
    return Pass((Buffer("", dtype, Level.ELEMENT),), {}, None, torch.float32)
