"""The IR of the kernels over a table's looked-up rows. A chunk is a fixed number of lookups."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from steepest.backends import table
from steepest.backends.llvm import arithmetic, axes, body, emit, job, norm
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I64, PTR, Type, Val, constant
from steepest.backends.llvm.job import JobField, Record
from steepest.backends.llvm.pieces import PIECE, run_body, stream_at
from steepest.backends.llvm.target import Target
from steepest.backends.sparse_rows import TABLE
from steepest.trace.graph import BLOCK, Buffer, Level
from steepest.trace.passes import Pass, reader

_AHEAD = 6  # lookups. The processor cannot guess which row comes next
_PREFETCHED = 128  # elements of a row at most, after which it can


class SparseField(enum.IntEnum):
    """What follows a job's own words: those of the lookups, and how many a chunk has."""

    KEYS = len(JobField)
    ORDER = enum.auto()
    VALUES = enum.auto()
    COUNT = enum.auto()
    WIDTH = enum.auto()
    IN_CHUNK = enum.auto()


def step(pass_: Pass, target: Target) -> str:
    """`prologue` also stores the scalars, since there may be no chunk."""
    module, streams = job.module_for(target), pass_.streams
    with (
        module.function("prologue", PTR, I64, I64) as f,
        job.each_record(f, pass_) as record,
        f.when(record.has_gradient()),
    ):
        emit.prologue(record, sampled=TABLE)
        with f.when(emit.is_taken(record)):
            emit.store_scalars(record)
    body.define(module, pass_, target, streams, cached=streams)
    with module.function("chunks", PTR, I64, I64) as f, emit.flushing_subnormals(f, target):
        record = Record(f, pass_, constant(I64, 0))
        tables = {buffer: record.address(buffer) for buffer in streams if buffer != pass_.buffers[0]}
        walk = _Walk(record, pass_.buffers[TABLE].dtype)
        with (
            f.when(emit.is_taken(record)),
            f.loop(f.args[1], f.args[2]) as chunk,
            walk.each_piece(chunk, list(tables.items())) as (first, count),
        ):
            pointers = {each: stream_at(f, each, tables[each], first) for each in tables}
            pointers = {each: pointers.get(each, walk.sums) for each in streams}
            run_body(record, body.unit(pass_, target), first, count, pointers, [])
    return str(module)


def squares(dtype: torch.dtype, target: Target) -> str:
    """As `norm.kernels`, of the summed gradient."""
    module = job.module_for(target)
    with module.function("chunks", PTR, I64, I64) as f:
        walk = _Walk(Record(f, reader(dtype), constant(I64, 0)), dtype)
        with f.loop(f.args[1], f.args[2]) as chunk:
            totals = {lanes: f.variable(constant(Type("double", lanes), 0)) for lanes in (axes.LANES, 1)}

            def add(index: Val, lanes: int) -> None:
                value = f.load(Type(walk.floats, lanes), walk.sums, index)
                norm.add_square(f, totals[lanes], arithmetic.resize(f, value, "double"))

            with walk.each_piece(chunk, []) as (_, count):
                axes.each_vector(f, constant(I64, 0), count, add)
            total = arithmetic.of_lanes(f, "sum", f.load(Type("double", axes.LANES), totals[axes.LANES]))
            f.store(f.binary("fadd", total, f.load(F64, totals[1])), job.field(f, PTR, JobField.PARTIALS), chunk)
    norm.add_root(module)
    return str(module)


class _Walk:
    """Emits the loop over the pieces of a table that have a gradient. Each piece's is in `sums` on the stack."""

    def __init__(self, record: Record, dtype: torch.dtype) -> None:
        self.f, self.dtype, self.size = record.f, dtype, record.field(table.SIZE)
        f, self.granule = record.f, BLOCK if record.pass_.has_blocks else 1
        self.keys, self.order, self.values = (job.field(f, PTR, each) for each in [*SparseField][:3])
        self.count, self.width = job.field(f, I64, SparseField.COUNT), job.field(f, I64, SparseField.WIDTH)
        self.floats = "double" if self.dtype == torch.float64 else "float"
        self.sums = f.local(Type(self.floats, PIECE))

    @contextmanager
    def each_piece(self, chunk: Val, tables: Sequence[tuple[Buffer, Val]]) -> Iterator[tuple[Val, Val]]:
        """Its first element and its length. A lookup takes what the one before it has not reached into."""
        f, zero, length = self.f, constant(I64, 0), job.field(self.f, I64, SparseField.IN_CHUNK)
        first = f.binary("mul", chunk, length)
        with f.loop(first, f.minimum(f.binary("add", first, length), self.count)) as lookup:
            self._prefetch(f.minimum(f.binary("add", lookup, _AHEAD), f.binary("sub", self.count, 1)), tables)
            reached = self._reach(f.maximum(f.binary("sub", lookup, 1), zero))
            reached = f.select(f.binary("icmp sgt", lookup, 0), reached, zero)
            start, stop = f.maximum(f.binary("and", self._start(lookup), -self.granule), reached), self._reach(lookup)
            with f.loop(start, stop, PIECE) as piece:
                count = f.minimum(f.binary("sub", stop, piece), constant(I64, PIECE))
                self._add_up(lookup, piece, count)
                yield piece, count

    def _start(self, lookup: Val) -> Val:
        return self.f.binary("mul", self.f.load(I64, self.keys, lookup), self.width)

    def _reach(self, lookup: Val) -> Val:
        """The end of its row, or of the row's last block."""
        f, end = self.f, self.f.binary("add", self._start(lookup), self.width)
        return f.minimum(f.binary("and", f.binary("add", end, self.granule - 1), -self.granule), self.size)

    def _values(self, lookup: Val) -> Val:
        f = self.f
        return f.at(self.values, STORAGE[self.dtype], f.binary("mul", f.load(I64, self.order, lookup), self.width))

    def _prefetch(self, lookup: Val, tables: Sequence[tuple[Buffer, Val]]) -> None:
        f, start = self.f, self._start(lookup)
        rows = [(each.dtype, stream_at(f, each, at, start)) for each, at in tables if each.level is Level.ELEMENT]
        for dtype, pointer in (self.dtype, self._values(lookup)), *rows:
            length = f.binary("mul", f.minimum(self.width, constant(I64, _PREFETCHED)), dtype.itemsize)
            with f.loop(0, length, body.CACHE_LINE) as line:
                body.prefetch_line(f, f.at(pointer, "i8", line))
            body.prefetch_line(f, f.at(pointer, "i8", f.binary("sub", length, 1)))

    def _add_up(self, first: Val, piece: Val, count: Val) -> None:
        """The lookups from `first` on, as far as they reach into the piece."""
        f, zero, end = self.f, constant(I64, 0), self.f.binary("add", piece, count)
        axes.each_vector(
            f, zero, count, lambda i, lanes: f.store(constant(Type(self.floats, lanes), -0.0), self.sums, i)
        )
        following = f.variable(first)
        with f.repeat() as proceed:
            lookup = f.load(I64, following)
            proceed(f.binary("icmp slt", lookup, self.count))
            start = self._start(lookup)
            proceed(f.binary("icmp slt", start, end))
            values = f.at(self._values(lookup), STORAGE[self.dtype], f.binary("sub", piece, start))

            def add(index: Val, lanes: int) -> None:
                floats = Type(self.floats, lanes)
                value = arithmetic.load(f, self.dtype, values, index, floats)
                total = f.binary("fadd", f.load(floats, self.sums, index), value)
                f.store(f.binary("fadd", total, 0.0), self.sums, index)  # which turns -0.0 into 0.0

            offset = f.binary("sub", start, piece)
            axes.each_vector(f, f.maximum(offset, zero), f.minimum(f.binary("add", offset, self.width), count), add)
            f.store(f.binary("add", lookup, 1), following)
