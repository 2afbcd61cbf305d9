"""The IR that leads between a chunk's elements and the values of their rows, their columns or the whole tensor.

The vector loop knows nothing of shapes. It runs on a piece of a chunk at a time, and sees the values of rows and of
columns, and their sums, through a `View`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from steepest.backends import table
from steepest.backends.llvm import arithmetic, job
from steepest.backends.llvm.arithmetic import STORAGE, combine
from steepest.backends.llvm.ir import F64, I64, PTR, Function, Type, Val, constant
from steepest.backends.llvm.job import Chunk, Record
from steepest.trace.graph import Buffer, Level
from steepest.trace.passes import IDENTITY, Reduction

LANES = 16
_RING = 32  # places, so that a sum in memory does not wait for the vector just before
CARRY_UNIT = 16
"""A chunk's sums take a multiple of so many float64, so that no two threads write to one cache line."""


class _Axis(NamedTuple):
    """As `table.Axis`."""

    length: Val
    stride: Val
    values: Val

    @staticmethod
    def of(record: Record, level: Level) -> "_Axis":
        if level is Level.TENSOR:
            return _Axis(record.field(table.SIZE), constant(I64, 1), constant(I64, 1))
        return _Axis(*map(record.field, table.fields_of(record.pass_).axes[level]))

    def width(self, f: Function) -> Val:
        """Of its whole lines."""
        return f.select(f.binary("icmp eq", self.stride, 1), self.length, self.stride)


class _Line(NamedTuple):
    """Neighbouring elements that have one reduced value, if the stride is 1, or else neighbouring ones."""

    offset: Val  # in the piece
    length: Val
    outer: Val
    inner: Val


def each_vector(f: Function, start: Val, stop: Val, work: Callable[[Val, int], None]) -> None:
    """Call `work(index, lanes)` for whole vectors, and then for single values."""
    middle = f.binary("add", start, f.binary("and", f.binary("sub", stop, start), -LANES))
    with f.loop(start, middle, LANES) as index:
        work(index, LANES)
    with f.loop(middle, stop) as index:
        work(index, 1)


@contextmanager
def _each_line(f: Function, first: Val, count: Val, width: Val, height: Val) -> Iterator[_Line]:
    """Loop over `count` elements from `first`, where `height` lines of `width` have one `outer`."""
    line, zero = f.binary("udiv", first, width), constant(I64, 0)
    offset, inner = f.variable(zero), f.variable(f.binary("urem", first, width))
    outer, position = f.variable(f.binary("udiv", line, height)), f.variable(f.binary("urem", line, height))
    with f.repeat() as proceed:
        here = f.load(I64, offset)
        proceed(f.binary("icmp slt", here, count))
        length = f.minimum(f.binary("sub", count, here), f.binary("sub", width, f.load(I64, inner)))
        yield _Line(here, length, f.load(I64, outer), f.load(I64, inner))
        following = f.binary("add", f.load(I64, position), 1)
        wraps = f.binary("icmp eq", following, height)
        f.store(f.binary("add", here, length), offset)
        f.store(zero, inner)
        f.store(f.select(wraps, zero, following), position)
        f.store(f.binary("add", f.load(I64, outer), f.cast("zext", wraps, "i64")), outer)


@contextmanager
def _each_line_of_one(f: Function, axis: _Axis, first: Val, count: Val) -> Iterator[_Line]:
    """If each line of the axis has one value."""
    with (
        f.when(f.binary("icmp eq", axis.stride, 1)),
        _each_line(f, first, count, axis.length, constant(I64, 1)) as line,
    ):
        yield line


@contextmanager
def _each_line_of_many(f: Function, axis: _Axis, first: Val, count: Val) -> Iterator[_Line]:
    """If each element of a line has a value of its own."""
    has_lines = f.binary("and", f.binary("icmp ne", axis.stride, 1), f.binary("icmp sgt", count, 0))
    with f.when(has_lines), _each_line(f, first, count, axis.stride, axis.length) as line:
        yield line


def shortest_line(record: Record, buffers: Iterable[Buffer]) -> Val:
    """Of those buffers' axes. The lines of the others are multiples of it."""
    return functools.reduce(record.f.minimum, [_Axis.of(record, x.level).width(record.f) for x in buffers])


class View(NamedTuple):
    """Where the vector loop finds a value for each element of a piece: at the element's offset under `mask`.

    A piece of several lines has a place for each element in staging memory. Within one line it needs less: either
    the values lie as the elements do, and are used where they are, or all have one value, which takes a short ring.
    """

    pointer: Val
    mask: Val
    staged: Val  # for how many elements, from the first, `pointer` is to staging memory


def _view(f: Function, axis: _Axis, staging: Val, first: Val, count: Val, place: Callable[[_Line], Val]) -> View:
    """`place` gives the address of a line's first value."""
    width, everything = axis.width(f), constant(I64, -1)
    pointer, mask, staged = f.variable(staging), f.variable(everything), f.variable(count)
    inner = f.binary("urem", first, width)
    with f.when(f.binary("icmp sle", f.binary("add", inner, count), width)):
        with f.when(f.binary("icmp eq", axis.stride, 1)):
            f.store(constant(I64, _RING - 1), mask)
            f.store(f.minimum(count, constant(I64, _RING)), staged)
        with f.when(f.binary("icmp ne", axis.stride, 1)):
            outer = f.binary("udiv", first, f.binary("mul", axis.length, axis.stride))
            f.store(place(_Line(constant(I64, 0), count, outer, inner)), pointer)
            f.store(constant(I64, 0), staged)
    return View(f.load(PTR, pointer), f.load(I64, mask), f.load(I64, staged))


def spread(record: Record, buffer: Buffer, staging: Val, first: Val, count: Val) -> View:
    """Of the values in `buffer`, for `count` elements from `first`."""
    f, axis, scalar, source = record.f, _Axis.of(record, buffer.level), STORAGE[buffer.dtype], record.address(buffer)

    def place(line: _Line) -> Val:
        return f.at(source, scalar, f.binary("add", f.binary("mul", line.outer, axis.stride), line.inner))

    view, zero = _view(f, axis, staging, first, count, place), constant(I64, 0)
    with _each_line_of_one(f, axis, first, view.staged) as line:
        value, target = f.load(Type(scalar), source, line.outer), f.at(staging, scalar, line.offset)
        each_vector(f, zero, line.length, lambda index, lanes: f.store(f.splat(value, lanes), target, index))
    with _each_line_of_many(f, axis, first, view.staged) as line:
        values, target = place(line), f.at(staging, scalar, line.offset)
        each_vector(f, zero, line.length, lambda i, lanes: f.store(f.load(Type(scalar, lanes), values, i), target, i))
    return view


class Sums:
    """One reduction of one parameter, in float64.

    A result is begun by the chunk that has its first element. Each later chunk sums its share in a carry of its own,
    and `fold` adds those in order. So nothing depends on which thread took which chunk.
    """

    def __init__(self, record: Record, reduction: Reduction) -> None:
        f, reductions = record.f, record.pass_.reductions
        self._f, self._record, self._kind = f, record, reduction.kind
        self._axis, self._results = _Axis.of(record, reduction.result.level), record.address(reduction.result)
        self._span = f.binary("mul", self._axis.length, self._axis.stride)  # the elements that have one `outer`
        width = constant(I64, 0)
        for each in reductions:
            if each is reduction:
                self._first_carry = f.at(record.field(job.CARRY, PTR), "double", width)
            width = f.binary("add", width, _Axis.of(record, each.result.level).stride)
        self._carry_width = f.binary("mul", f.divided_up(width, CARRY_UNIT), CARRY_UNIT)

    def _carry(self, chunk_index: Val) -> Val:
        f = self._f
        return f.at(self._first_carry, "double", f.binary("mul", f.binary("sub", chunk_index, 1), self._carry_width))

    def _clear(self, totals: Val, start: Val, stop: Val) -> None:
        f, identity = self._f, IDENTITY[self._kind]
        each_vector(f, start, stop, lambda i, lanes: f.store(constant(Type("double", lanes), identity), totals, i))

    def begin(self, chunk: Chunk) -> None:
        """For a chunk that has elements."""
        f, ends = self._f, (chunk.start, self._f.binary("add", chunk.start, chunk.length))
        self._clear(self._results, *(f.binary("mul", f.divided_up(end, self._span), self._axis.stride) for end in ends))
        with f.when(f.binary("icmp sgt", chunk.position, 0)):
            self._clear(self._carry(chunk.position), constant(I64, 0), self._axis.stride)

    def only(self, chunk: Chunk) -> Val:
        """Where the chunk's share of a reduction to one number goes."""
        return self._f.select(self._f.binary("icmp eq", chunk.position, 0), self._results, self._carry(chunk.position))

    def _totals(self, chunk: Chunk, line: _Line) -> Val:
        """Where the sums of a line of many begin, or where the sum of a line of one is."""
        f, stride = self._f, self._axis.stride
        is_begun = f.binary("icmp slt", f.binary("mul", line.outer, self._span), chunk.start)
        own = f.at(self._results, "double", f.binary("mul", line.outer, stride))
        totals = f.select(is_begun, self._carry(chunk.position), own)
        return f.select(f.binary("icmp eq", stride, 1), totals, f.at(totals, "double", line.inner))

    @contextmanager
    def adding(self, chunk: Chunk, staging: Val, first: Val, count: Val) -> Iterator[View]:
        """For a reduction along an axis: where `count` elements from `first` add their terms."""
        f, axis, kind, zero = self._f, self._axis, self._kind, constant(I64, 0)
        view = _view(f, axis, staging, first, count, functools.partial(self._totals, chunk))
        self._clear(staging, zero, view.staged)
        yield view

        def term(line: _Line, index: Val, lanes: int) -> Val:
            return f.load(Type("double", lanes), staging, f.binary("add", line.offset, index))

        with _each_line_of_one(f, axis, first, view.staged) as line:
            sums = {lanes: f.variable(constant(Type("double", lanes), IDENTITY[kind])) for lanes in (LANES, 1)}
            each_vector(f, zero, line.length, lambda i, n: combine(f, kind, sums[n], 0, term(line, i, n)))
            with f.when(f.binary("icmp sge", line.length, LANES)):
                combine(f, kind, sums[1], 0, arithmetic.of_lanes(f, kind, f.load(Type("double", LANES), sums[LANES])))
            combine(f, kind, self._totals(chunk, line), 0, f.load(F64, sums[1]))
        with _each_line_of_many(f, axis, first, view.staged) as line:
            own = self._totals(chunk, line)
            each_vector(f, zero, line.length, lambda i, n: combine(f, kind, own, i, term(line, i, n)))

    def fold(self) -> None:
        f, record, zero = self._f, self._record, constant(I64, 0)
        size = f.select(record.has_gradient(), record.field(table.SIZE), zero)
        with f.when(f.binary("icmp eq", size, 0)):
            self._clear(self._results, zero, self._axis.values)
        with f.loop(1, f.divided_up(size, record.chunk_length())) as index:
            outer = f.binary("udiv", f.binary("mul", index, record.chunk_length()), self._span)
            results = f.at(self._results, "double", f.binary("mul", outer, self._axis.stride))
            carry = self._carry(index)

            def add_carry(i: Val, lanes: int) -> None:
                combine(f, self._kind, results, i, f.load(Type("double", lanes), carry, i))

            each_vector(f, zero, self._axis.stride, add_carry)
