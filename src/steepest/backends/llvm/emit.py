"""The IR of a pass's kernels. Chunks do not depend on the number of threads, so neither do results."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from steepest.backends import table
from steepest.backends.llvm import arithmetic, axes, body, job, strides
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I32, I64, PTR, VOID, Function, Type, Val, constant
from steepest.backends.llvm.job import Chunk, JobField, Record
from steepest.backends.llvm.target import Target
from steepest.trace.graph import BLOCK, Buffer, Level, Node
from steepest.trace.passes import Pass

PIECE = 2 * BLOCK  # elements whose buffers stay in the first cache
_STRIDED_BYTES = 1 << 18  # of all buffers, so that a piece of a transposed matrix has much of each line that it reads
_FLUSH_SUBNORMALS = 0x8040  # MXCSR's FTZ and DAZ bits


def step(pass_: Pass, target: Target) -> str:
    """`prologue` is for records, `chunks` runs the body, and `fold`, for records again, completes the reductions."""
    module, floats = job.module_for(target), vectors(pass_, target)
    along_axes = pass_.reductions_to(Level.ROW, Level.COLUMN)
    operands = {Buffer(each.result.name, pass_.dtype, Level.ELEMENT): each.operand for each in along_axes}
    if operands:  # to the vector loop, the operand of a reduction along an axis is one more thing to store
        pass_ = dataclasses.replace(pass_, stores={**pass_.stores, **operands})
    streams, staged = [*pass_.streams, *operands], [*pass_.spread, *pass_.strided, *pass_.sampled, *operands]

    with (
        module.function("prologue", PTR, I64, I64) as f,
        job.each_record(f, pass_) as record,
        f.when(record.has_gradient()),
    ):
        prologue(record)
    pointers = [PTR] * (len(streams) + len(pass_.reductions_to(Level.TENSOR)) + len(pass_.gauges))
    with module.function("body", PTR, I64, I64, I64, *pointers) as f:
        body.Body(f, pass_, floats, streams, staged).emit()
    with (
        module.function("chunks", PTR, I64, I64) as f,
        flushing_subnormals(f, target),
        job.each_chunk(f, pass_) as chunk,
        f.when(is_taken(chunk.record)),
    ):
        with f.when(f.binary("icmp eq", chunk.start, 0)):
            store_scalars(chunk.record)
        for copy in pass_.copies.items():
            _copy(chunk, *copy)
        _elements(chunk, BLOCK if pass_.has_blocks else floats.lanes, streams, list(operands))
    with module.function("fold", PTR, I64, I64) as f, job.each_record(f, pass_) as record:
        for reduction in pass_.reductions:
            axes.Sums(record, reduction).fold()
    return str(module)


def vectors(pass_: Pass, target: Target) -> Type:
    """What the body computes with."""
    # Two vectors at a time hide the arithmetic's latency. But where memory is the limit, more than one cache line
    # of each tensor at a time is a tenth slower.
    width = 2 * target.vector_bytes if pass_.has_blocks else min(2 * target.vector_bytes, body.CACHE_LINE)
    return Type(STORAGE[pass_.dtype], width // pass_.dtype.itemsize)


@contextmanager
def flushing_subnormals(f: Function, target: Target) -> Iterator[None]:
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


def prologue(record: Record, sampled: int = 0) -> None:
    """`sampled` is the buffer that samples are taken of."""
    f, pass_ = record.f, record.pass_
    hyperparameters = f.at(job.field(f, PTR, JobField.HYPERPARAMETERS), "double", record.field(table.HYPERPARAMETERS))
    values: dict[Node, Val] = {}
    for node in pass_.prologue:
        if node.op == "hyperparameter":
            values[node] = f.load(F64, hyperparameters, node.detail)
        elif node.op == "shared":
            values[node] = f.load(F64, job.field(f, PTR, JobField.SHARED), node.detail)
        elif node.op == "norm":
            values[node] = f.load(F64, job.field(f, PTR, JobField.NORMS), record.number)
        elif node.op in ("seed", "place"):
            field = table.SEED if node.op == "seed" else table.fields_of(pass_).places[node.detail]
            values[node] = f.cast("trunc", record.field(field), "i32")
        elif node.op == "size":
            values[node] = f.cast("sitofp", record.field(table.fields_of(pass_).sizes[node.detail]), "double")
        elif node.op == "load":
            values[node] = arithmetic.load_scalar(f, node.detail.dtype, record.address(node.detail))
        elif node.op == "sample":
            values[node] = _sample(record, pass_.buffers[sampled], *node.detail)
        else:
            values[node] = arithmetic.operate(f, node, [values[arg] for arg in node.args], F64)
    coefficients = record.coefficients()
    for node, index in pass_.coefficients.items():
        f.store(arithmetic.to_coefficient(f, values[node]), coefficients, index)


def _sample(record: Record, buffer: Buffer, numerator: int, denominator: int) -> Val:
    f, size = record.f, record.field(table.SIZE)
    value = f.variable(constant(F64, 0))
    with f.when(f.binary("icmp sgt", size, 0)):
        index = f.binary("udiv", f.binary("mul", size, numerator), denominator)
        index = strides.offset(record, index) if record.pass_.is_strided(buffer) else index
        element = arithmetic.at(f, buffer.dtype, record.address(buffer), index)
        f.store(arithmetic.load_scalar(f, buffer.dtype, element), value)
    return f.load(F64, value)


def _coefficient(record: Record, node: Node) -> Val:
    return record.f.load(F64, record.coefficients(), record.pass_.coefficients[node])


def is_taken(record: Record) -> Val:
    if record.pass_.skip is None:
        return record.has_gradient()
    is_kept = record.f.binary("fcmp oeq", _coefficient(record, record.pass_.skip), 0)
    return record.f.binary("and", record.has_gradient(), is_kept)


def store_scalars(record: Record) -> None:
    for buffer, node in record.pass_.scalar_stores.items():
        arithmetic.store_scalar(record.f, buffer.dtype, record.address(buffer), _coefficient(record, node))


def _copy(chunk: Chunk, target: Buffer, source: Buffer) -> None:
    """Each of a record's chunks takes an equal share."""
    record, f = chunk.record, chunk.record.f
    chunks = f.divided_up(record.field(table.SIZE), record.chunk_length())
    chunks = f.select(f.binary("icmp eq", chunks, 0), constant(I64, 1), chunks)
    values = record.field(table.fields_of(record.pass_).copied[target])
    old, new = record.address(target), record.address(source)
    start, stop = (
        f.binary("udiv", f.binary("mul", values, f.binary("add", chunk.position, i)), chunks) for i in (0, 1)
    )

    def copy(index: Val, lanes: int) -> None:
        value = arithmetic.load(f, source.dtype, new, index, Type(STORAGE[source.dtype], lanes))
        arithmetic.store(f, target.dtype, old, index, value)

    axes.each_vector(f, start, stop, copy)


def _elements(chunk: Chunk, unit: int, streams: list[Buffer], operands: list[Buffer]) -> None:
    record, f, pass_ = chunk.record, chunk.record.f, chunk.record.pass_
    piece, staged = PIECE, (*pass_.spread, *pass_.strided, *pass_.sampled, *operands)
    if pass_.strided:
        piece = max(1, _STRIDED_BYTES // sum(buffer.dtype.itemsize for buffer in staged) // PIECE) * PIECE
    stagings = {buffer: f.local(Type(STORAGE[buffer.dtype], piece)) for buffer in staged}
    addresses = {buffer: record.address(buffer) for buffer in streams if buffer not in stagings}

    def pointers(first: Val) -> dict[Buffer, Val]:
        return {buffer: stagings.get(buffer) or stream_at(f, buffer, addresses[buffer], first) for buffer in streams}

    with f.when(f.binary("icmp sgt", chunk.length, 0)):
        sums = {each.result: axes.Sums(record, each) for each in pass_.reductions}
        for own in sums.values():
            own.begin(chunk)
        totals = [sums.pop(each.result).only(chunk) for each in pass_.reductions_to(Level.TENSOR)]
        totals += _gauges(chunk) if pass_.gauges else []
        if not stagings:
            run_body(record, unit, chunk.start, chunk.length, pointers(chunk.start), totals)
            return
        end = f.binary("add", chunk.start, chunk.length)
        with f.loop(chunk.start, end, piece) as first:
            count = f.minimum(f.binary("sub", end, first), constant(I64, piece))
            for buffer in pass_.spread:
                axes.spread(record, buffer, stagings[buffer], first, count)
            for buffer in pass_.strided:
                strides.Copy(record, buffer, stagings[buffer]).emit(first, count)
            for buffer in pass_.sampled:
                strides.copy_samples(record, buffer, stagings[buffer], first, count)
            run_body(record, unit, first, count, pointers(first), totals)
            for buffer in filter(pass_.stores.__contains__, pass_.sampled):
                strides.copy_samples(record, buffer, stagings[buffer], first, count, back=True)
            for buffer in filter(pass_.stores.__contains__, pass_.strided):
                strides.Copy(record, buffer, stagings[buffer], back=True).emit(first, count)
            for own, operand in zip(sums.values(), operands, strict=True):
                own.add(chunk, stagings[operand], operand.dtype, first, count)


def _gauges(chunk: Chunk) -> list[Val]:
    """Where the chunk's share of each is added up, from 0."""
    f, count = chunk.record.f, len(chunk.record.pass_.gauges)
    first = f.at(job.field(f, PTR, JobField.GAUGES), "double", f.binary("mul", chunk.number, count))
    pointers = [f.at(first, "double", index) for index in range(count)]
    for pointer in pointers:
        f.store(constant(F64, 0), pointer)
    return pointers


def stream_at(f: Function, buffer: Buffer, pointer: Val, element: Val) -> Val:
    """A pointer to a stream, so many elements on."""
    offset = f.binary("udiv", element, BLOCK) if buffer.level is Level.BLOCK else element
    return arithmetic.at(f, buffer.dtype, pointer, offset)


def run_body(record: Record, unit: int, start: Val, count: Val, pointers: dict[Buffer, Val], totals: list[Val]) -> None:
    """Whole units in place. The rest goes through the same code, in copies padded with their last element."""
    f, coefficients = record.f, record.coefficients()
    full = f.binary("and", count, -unit)
    f.call(VOID, "body", coefficients, start, full, full, *pointers.values(), *totals)
    first, rest = f.binary("add", start, full), f.binary("sub", count, full)
    with f.when(f.binary("icmp sgt", rest, 0)):
        tail = {buffer: stream_at(f, buffer, pointer, full) for buffer, pointer in pointers.items()}
        own = [buffer for buffer in tail if buffer.level is not Level.BLOCK]
        copies = {buffer: f.local(Type(STORAGE[buffer.dtype], unit)) for buffer in own}
        with f.loop(0, unit) as lane:
            index = f.minimum(lane, f.binary("sub", rest, 1))
            for buffer, copy in copies.items():
                arithmetic.move(f, buffer.dtype, tail[buffer], index, copy, lane)
        f.call(VOID, "body", coefficients, first, constant(I64, unit), rest, *(tail | copies).values(), *totals)
        with f.loop(0, rest) as lane:
            for buffer, copy in copies.items():
                if buffer in record.pass_.stores:
                    arithmetic.move(f, buffer.dtype, copy, lane, tail[buffer], lane)
