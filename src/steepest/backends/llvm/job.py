"""What every kernel is given, and the IR that reads it.

A kernel is a function of a job, which is an array of 64-bit words, and of a range of that job's records or chunks.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from steepest.backends import table
from steepest.backends.llvm.ir import I32, I64, PTR, Function, Module, Type, Val, constant
from steepest.backends.llvm.target import Target
from steepest.backends.quantized_grads import SCALES
from steepest.trace.graph import BLOCK, Buffer
from steepest.trace.passes import Pass

CHUNK = 1 << 16
CHUNK_LENGTH, CARRY = -2, -1
"""The last fields of a record whose pass reduces: its own length of a chunk, and the address of its chunks' sums."""


class JobField(enum.IntEnum):
    RECORD_LENGTH = 0
    RECORDS = enum.auto()
    CHUNK_RECORDS = enum.auto()  # each chunk's record
    GRADS = enum.auto()  # each record's gradient, or null to leave the record out
    HYPERPARAMETERS = enum.auto()
    SHARED = enum.auto()
    NORMS = enum.auto()
    COEFFICIENTS = enum.auto()
    PARTIALS = enum.auto()  # each chunk's sum of squares, for the norm
    GAUGES = enum.auto()  # each chunk's share of each


def field(f: Function, type_: Type, which: int) -> Val:
    return f.load(type_, f.args[0], which)


def module_for(target: Target) -> Module:
    bits = 8 * target.vector_bytes
    return Module(f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')


class Record(NamedTuple):
    """Emits reads of one record of the table."""

    f: Function
    pass_: Pass
    number: Val

    def field(self, index: int, type_: Type = I64) -> Val:
        """A negative one counts from the record's end."""
        length = field(self.f, I64, JobField.RECORD_LENGTH)
        start = self.f.binary("mul", self.f.binary("add", self.number, index < 0), length)
        return self.f.load(type_, self.f.at(field(self.f, PTR, JobField.RECORDS), "i64", start), index)

    def address(self, buffer: Buffer) -> Val:
        if buffer == self.pass_.buffers[0]:
            return self.f.load(PTR, field(self.f, PTR, JobField.GRADS), self.number)
        if buffer == SCALES:
            padded = self.f.binary("and", self.f.binary("add", self.field(table.SIZE), BLOCK - 1), -BLOCK)
            return self.f.at(self.address(self.pass_.buffers[0]), "i8", padded)
        return self.field(table.fields_of(self.pass_).addresses[buffer], PTR)

    def has_gradient(self) -> Val:
        return self.f.binary("icmp ne", self.address(self.pass_.buffers[0]), Val(PTR, "null"))

    def coefficients(self) -> Val:
        start = self.f.binary("mul", self.number, len(self.pass_.coefficients))
        return self.f.at(field(self.f, PTR, JobField.COEFFICIENTS), "double", start)

    def chunk_length(self) -> Val:
        return self.field(CHUNK_LENGTH) if self.pass_.reductions else constant(I64, CHUNK)


class Chunk(NamedTuple):
    record: Record
    number: Val  # among all
    position: Val  # in its record
    start: Val  # its first element
    length: Val  # 0 for a record without a gradient


@contextmanager
def each_record(f: Function, pass_: Pass) -> Iterator[Record]:
    with f.loop(f.args[1], f.args[2]) as number:
        yield Record(f, pass_, number)


@contextmanager
def each_chunk(f: Function, pass_: Pass) -> Iterator[Chunk]:
    with f.loop(f.args[1], f.args[2]) as number:
        record = Record(f, pass_, f.cast("sext", f.load(I32, field(f, PTR, JobField.CHUNK_RECORDS), number), "i64"))
        index, full = f.binary("sub", number, record.field(table.FIRST_CHUNK)), record.chunk_length()
        start = f.binary("mul", index, full)
        length = f.minimum(f.binary("sub", record.field(table.SIZE), start), full)
        yield Chunk(record, number, index, start, f.select(record.has_gradient(), length, constant(I64, 0)))
