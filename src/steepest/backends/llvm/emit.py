"""The IR of the two kernels: a program's step, and the sum of squares.

Both take a job: an array of 64-bit words, laid out as `Job` says. Each thread of a team runs `worker`,
which takes chunks until none is left. Chunks do not depend on the number of threads, so neither do results.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from steepest.backends import table
from steepest.backends.llvm import arithmetic, body
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I32, I64, PTR, VOID, Function, Module, Type, Val, constant
from steepest.backends.llvm.target import Target
from steepest.graph import BLOCK, Column, Level, Node, Program

CHUNK = 1 << 16
_NORM_STREAMS = 4  # one stream of reads cannot keep the memory busy
_FLUSH_SUBNORMALS = 0x8040  # MXCSR's FTZ and DAZ bits


class Job(enum.IntEnum):
    NEXT_CHUNK = 0
    CLAIM = enum.auto()  # how many chunks a thread takes at a time
    CHUNK_COUNT = enum.auto()
    ROW_COUNT = enum.auto()
    ROW_WORDS = enum.auto()
    ROWS = enum.auto()
    CHUNK_ROWS = enum.auto()  # each chunk's row
    GRADS = enum.auto()  # each row's gradient, or null to leave the row out
    NUMBERS = enum.auto()
    SHARED = enum.auto()
    COEFFICIENTS = enum.auto()
    PARTIALS = enum.auto()  # each chunk's sum of squares
    EARLIER_PARTIALS = enum.auto()  # how many more, of other jobs, lie before them


class _Row(NamedTuple):
    """Emits reads of one row of the table."""

    f: Function
    number: Val

    def word(self, type_: Type, word: int) -> Val:
        start = self.f.binary("mul", self.number, _field(self.f, I64, Job.ROW_WORDS))
        return self.f.load(type_, self.f.at(_field(self.f, PTR, Job.ROWS), "i64", start), word)

    def address(self, column: int) -> Val:
        if column == 0:
            return self.f.load(PTR, _field(self.f, PTR, Job.GRADS), self.number)
        return self.word(PTR, table.ADDRESSES + column - 1)

    def has_gradient(self) -> Val:
        return self.f.binary("icmp ne", self.address(0), Val(PTR, "null"))

    def coefficients(self, program: Program) -> Val:
        start = self.f.binary("mul", self.number, len(program.coefficients))
        return self.f.at(_field(self.f, PTR, Job.COEFFICIENTS), "double", start)


def _field(f: Function, type_: Type, field: Job) -> Val:
    return f.load(type_, f.args[0], field)


def _module(target: Target) -> Module:
    bits = 8 * target.vector_bytes
    return Module(f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')


@contextmanager
def _each_chunk(f: Function, backwards: bool = False) -> Iterator[tuple[Val, _Row, Val, Val]]:
    """Loop over the chunks that this thread gets: each one's index, row, first element and length.

    The length is 0 for a row without a gradient.
    """
    with f.repeat() as proceed:
        claim, chunks = _field(f, I64, Job.CLAIM), _field(f, I64, Job.CHUNK_COUNT)
        first = f.emit(I64, f"atomicrmw add {f.at(f.args[0], 'i64', Job.NEXT_CHUNK)}, {claim} monotonic")
        proceed(f.binary("icmp slt", first, chunks))
        with f.loop(first, f.minimum(f.binary("add", first, claim), chunks)) as turn:
            chunk = f.binary("sub", f.binary("sub", chunks, 1), turn) if backwards else turn
            row = _Row(f, f.cast("sext", f.load(I32, _field(f, PTR, Job.CHUNK_ROWS), chunk), "i64"))
            start = f.binary("mul", f.binary("sub", chunk, row.word(I64, table.FIRST_CHUNK)), CHUNK)
            count = f.minimum(f.binary("sub", row.word(I64, table.SIZE), start), constant(I64, CHUNK))
            yield chunk, row, start, f.select(row.has_gradient(), count, constant(I64, 0))


@contextmanager
def _flushing_subnormals(f: Function, target: Target) -> Iterator[None]:
    """On x86 a subnormal operand can cost a hundred cycles, and moments that get no gradient decay into them."""
    if not target.is_x86:
        yield
        return
    saved, flushing = f.local(I32), f.local(I32)
    f.external(VOID, "llvm.x86.sse.stmxcsr", saved)
    f.store(f.binary("or", f.load(I32, saved), _FLUSH_SUBNORMALS), flushing)
    f.external(VOID, "llvm.x86.sse.ldmxcsr", flushing)
    yield
    f.external(VOID, "llvm.x86.sse.ldmxcsr", saved)


def norm(dtype: torch.dtype, target: Target) -> str:
    """`worker` sums each chunk's squares. `serial` then writes the root of all sums so far to `shared[0]`."""
    module = _module(target)
    vector = Type("double", 8)

    def add_square(f: Function, total: Val, value: Val) -> None:
        f.store(f.binary("fadd contract", f.load(value.type, total), f.binary("fmul contract", value, value)), total)

    # Backwards: the last gradients to be read are still in the cache when the step starts with them.
    with module.function("worker", PTR) as f, _each_chunk(f, backwards=True) as (chunk, row, start, count):
        source = f.at(row.address(0), STORAGE[dtype], start)
        totals, rest = [f.local(vector) for _ in range(_NORM_STREAMS)], f.local(F64)
        for total in totals:
            f.store(constant(vector, 0), total)
        f.store(constant(F64, 0), rest)
        length = f.binary("and", f.binary("udiv", count, _NORM_STREAMS), -vector.lanes)
        streams = [f.at(source, STORAGE[dtype], f.binary("mul", length, part)) for part in range(_NORM_STREAMS)]
        with f.loop(0, length, vector.lanes) as index:
            for total, stream in zip(totals, streams, strict=True):
                body.prefetch(f, stream, index, dtype, vector.lanes)
                add_square(f, total, arithmetic.load(f, dtype, stream, index, vector))
        with f.loop(f.binary("mul", length, _NORM_STREAMS), count) as index:
            add_square(f, rest, arithmetic.load(f, dtype, source, index, F64))
        total = f.load(F64, rest)
        for sums in totals:
            total = f.external(F64, f"llvm.vector.reduce.fadd.{vector.suffix}", total, f.load(vector, sums))
        f.store(total, _field(f, PTR, Job.PARTIALS), chunk)

    with module.function("serial", PTR) as f:
        total = f.local(F64)
        f.store(constant(F64, 0), total)
        first = f.binary("mul", _field(f, I64, Job.EARLIER_PARTIALS), -1)
        with f.loop(first, _field(f, I64, Job.CHUNK_COUNT)) as chunk:
            f.store(f.binary("fadd", f.load(F64, total), f.load(F64, _field(f, PTR, Job.PARTIALS), chunk)), total)
        f.store(f.external(F64, "llvm.sqrt.f64", f.load(F64, total)), _field(f, PTR, Job.SHARED))
    return str(module)


def step(program: Program, target: Target) -> str:
    """`serial` is the prologue of every row. `worker` then runs the body."""
    module = _module(target)
    # Two vectors at a time hide the arithmetic's latency. But where memory is the limit, more than one cache line
    # of each tensor at a time is a tenth slower.
    width = 2 * target.vector_bytes if program.has_blocks else min(2 * target.vector_bytes, body.CACHE_LINE)
    floats = Type(STORAGE[program.dtype], width // program.dtype.itemsize)
    columns = [column for column in program.columns if column.level > Level.TENSOR]
    with module.function("serial", PTR) as f, f.loop(0, _field(f, I64, Job.ROW_COUNT)) as index:
        row = _Row(f, index)
        with f.when(row.has_gradient()):
            _prologue(row, program)
    with module.function("body", PTR, I64, I64, *[PTR] * len(columns)) as f:
        body.Body(f, program, floats, columns).emit()
    with module.function("worker", PTR) as f, _flushing_subnormals(f, target), _each_chunk(f) as (_, row, start, count):
        skip = constant(F64, 0)
        if program.skip is not None:
            skip = f.load(F64, row.coefficients(program), program.coefficients[program.skip])
        with f.when(f.binary("and", row.has_gradient(), f.binary("fcmp oeq", skip, 0))):
            with f.when(f.binary("icmp eq", start, 0)):
                _store_scalars(row, program)
            addresses = {column: row.address(program.columns.index(column)) for column in columns}
            _chunk(row, program, BLOCK if program.has_blocks else floats.lanes, start, count, addresses)
    return str(module)


def _prologue(row: _Row, program: Program) -> None:
    f = row.f
    numbers = f.at(_field(f, PTR, Job.NUMBERS), "double", row.word(I64, table.NUMBERS))
    values: dict[Node, Val] = {}
    for node in program.prologue:
        if node.op == "number":
            values[node] = f.load(F64, numbers, node.detail)
        elif node.op == "shared":
            values[node] = f.load(F64, _field(f, PTR, Job.SHARED), node.detail)
        elif node.op == "seed":
            values[node] = f.cast("trunc", row.word(I64, table.SEED), "i32")
        elif node.op == "load":
            values[node] = arithmetic.load_scalar(f, node.detail.dtype, row.address(program.columns.index(node.detail)))
        elif node.op == "sample":
            values[node] = _sample(row, program, *node.detail)
        else:
            values[node] = arithmetic.operate(f, node, [values[arg] for arg in node.args], F64)
    coefficients = row.coefficients(program)
    for node, index in program.coefficients.items():
        f.store(arithmetic.to_coefficient(f, values[node]), coefficients, index)


def _sample(row: _Row, program: Program, numerator: int, denominator: int) -> Val:
    f, size = row.f, row.word(I64, table.SIZE)
    value = f.local(F64)
    f.store(constant(F64, 0), value)
    with f.when(f.binary("icmp sgt", size, 0)):
        index = f.binary("udiv", f.binary("mul", size, numerator), denominator)
        f.store(arithmetic.load(f, program.columns[0].dtype, row.address(0), index, F64), value)
    return f.load(F64, value)


def _store_scalars(row: _Row, program: Program) -> None:
    for column, node in program.scalar_stores.items():
        value = row.f.load(F64, row.coefficients(program), program.coefficients[node])
        arithmetic.store_scalar(row.f, column.dtype, row.address(program.columns.index(column)), value)


def _chunk(row: _Row, program: Program, unit: int, start: Val, count: Val, addresses: dict[Column, Val]) -> None:
    """Whole units in place. The rest goes through the same code, in copies padded with their last element."""
    f, coefficients = row.f, row.coefficients(program)

    def pointers(first: Val) -> dict[Column, Val]:
        offsets = {Level.ELEMENT: first, Level.BLOCK: f.binary("udiv", first, BLOCK)}
        return {column: f.at(base, STORAGE[column.dtype], offsets[column.level]) for column, base in addresses.items()}

    full = f.binary("and", count, -unit)
    f.call(VOID, "body", coefficients, start, full, *pointers(start).values())
    first, rest = f.binary("add", start, full), f.binary("sub", count, full)
    with f.when(f.binary("icmp sgt", rest, 0)):
        tail = pointers(first)
        raw = {column: Type(f"i{8 * column.dtype.itemsize}") for column in tail if column.level is Level.ELEMENT}
        copies = {column: f.local(Type(type_.scalar, unit)) for column, type_ in raw.items()}
        with f.loop(0, unit) as lane:
            index = f.minimum(lane, f.binary("sub", rest, 1))
            for column, copy in copies.items():
                f.store(f.load(raw[column], tail[column], index), copy, lane)
        f.call(VOID, "body", coefficients, first, constant(I64, unit), *(tail | copies).values())
        with f.loop(0, rest) as lane:
            for column, copy in copies.items():
                if column in program.stores:
                    f.store(f.load(raw[column], copy, lane), tail[column], lane)
