"""The IR that takes a chunk through the vector loop, in pieces where some buffers do not lie as its elements do."""

from collections.abc import Mapping
from contextlib import ExitStack

from steepest.backends.llvm import arithmetic, axes, body, job, strides
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I64, PTR, VOID, Function, Type, Val, constant
from steepest.backends.llvm.job import Chunk, JobField, Record
from steepest.trace.graph import BLOCK, Buffer, Level
from steepest.trace.passes import Pass

PIECE = 2 * BLOCK  # elements whose buffers stay in the first cache
_STRIDED_BYTES = 1 << 18  # of all buffers, so that a piece of a transposed matrix has much of each line that it reads
_LONG_LINE = 256  # elements, from which a line is worth a piece of its own


def _sums(pass_: Pass) -> list[Buffer]:
    return [each.result for each in pass_.reductions_to(Level.ROW, Level.COLUMN)]


def streams(pass_: Pass) -> list[Buffer]:
    """The buffers that the vector loop is given."""
    return [*pass_.streams, *_sums(pass_)]


def staged(pass_: Pass) -> list[Buffer]:
    """Those of them that may be copies on the stack."""
    return [*pass_.spread, *pass_.strided, *pass_.sampled, *_sums(pass_)]


def run_chunk(chunk: Chunk, unit: int) -> None:
    """For a chunk that has elements. The vector loop takes multiples of `unit`."""
    record, f, pass_ = chunk.record, chunk.record.f, chunk.record.pass_
    piece = PIECE
    if pass_.strided:
        piece *= max(1, _STRIDED_BYTES // sum(buffer.dtype.itemsize for buffer in staged(pass_)) // PIECE)
    stagings = {buffer: f.local(Type(STORAGE[buffer.dtype], piece)) for buffer in staged(pass_)}
    addresses = {buffer: record.address(buffer) for buffer in pass_.streams if buffer not in stagings}
    sums = {each.result: axes.Sums(record, each) for each in pass_.reductions}
    for own in sums.values():
        own.begin(chunk)
    totals = [sums.pop(each.result).only(chunk) for each in pass_.reductions_to(Level.TENSOR)]
    totals += _gauges(chunk) if pass_.gauges else []

    end, reached = f.binary("add", chunk.start, chunk.length), f.variable(chunk.start)
    with f.repeat() as proceed, ExitStack() as adding:
        first = f.load(I64, reached)
        proceed(f.binary("icmp slt", first, end))
        rest = f.binary("sub", end, first)
        count = f.minimum(rest, _length(record, first, piece)) if stagings else rest
        f.store(f.binary("add", first, count), reached)
        views = {buffer: axes.spread(record, buffer, stagings[buffer], first, count) for buffer in pass_.spread}
        views |= {x: adding.enter_context(own.adding(chunk, stagings[x], first, count)) for x, own in sums.items()}
        pointers = {buffer: stream_at(f, buffer, address, first) for buffer, address in addresses.items()}
        pointers |= stagings | {buffer: view.pointer for buffer, view in views.items()}
        masks = {buffer: view.mask for buffer, view in views.items()}
        _copy(record, stagings, first, count, back=False)
        run_body(record, unit, first, count, {buffer: pointers[buffer] for buffer in streams(pass_)}, totals, masks)
        _copy(record, {x: staging for x, staging in stagings.items() if x in pass_.stores}, first, count, back=True)


def _length(record: Record, first: Val, piece: int) -> Val:
    """The most that a piece from `first` may have. One that ends with its line needs almost no staging memory."""
    f, pass_ = record.f, record.pass_
    if pass_.strided or pass_.sampled:
        return constant(I64, piece)
    line = axes.shortest_line(record, staged(pass_))
    is_apt = f.binary("icmp sge", line, _LONG_LINE)
    if pass_.has_blocks:
        is_apt = f.binary("and", is_apt, f.binary("icmp eq", f.binary("urem", line, BLOCK), 0))
    return f.select(is_apt, f.binary("sub", line, f.binary("urem", first, line)), constant(I64, piece))


def _copy(record: Record, stagings: Mapping[Buffer, Val], first: Val, count: Val, back: bool) -> None:
    for buffer, staging in stagings.items():
        if buffer in record.pass_.strided:
            strides.Copy(record, buffer, staging, back).emit(first, count)
        elif buffer in record.pass_.sampled:
            strides.copy_samples(record, buffer, staging, first, count, back)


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


def run_body(
    record: Record,
    unit: int,
    start: Val,
    count: Val,
    pointers: Mapping[Buffer, Val],
    totals: list[Val],
    masks: Mapping[Buffer, Val] = {},
) -> None:
    """Whole units in place. The rest goes through the same code, in copies padded with their last element."""
    f, coefficients = record.f, record.coefficients()
    full, last_args = f.binary("and", count, -unit), [*totals, *map(masks.__getitem__, body.along_axes(pointers))]
    f.call(VOID, "body", coefficients, start, full, full, *pointers.values(), *last_args)
    first, rest = f.binary("add", start, full), f.binary("sub", count, full)
    with f.when(f.binary("icmp sgt", rest, 0)):
        places = {buffer: f.binary("and", full, mask) for buffer, mask in masks.items()}
        tail = {buffer: stream_at(f, buffer, pointer, places.get(buffer, full)) for buffer, pointer in pointers.items()}
        own = [buffer for buffer in tail if buffer.level is not Level.BLOCK]
        copies = {buffer: f.local(Type(STORAGE[buffer.dtype], unit)) for buffer in own}
        with f.loop(0, unit) as lane:
            index = f.minimum(lane, f.binary("sub", rest, 1))
            for buffer, copy in copies.items():
                arithmetic.move(f, buffer.dtype, tail[buffer], index, copy, lane)
        f.call(VOID, "body", coefficients, first, constant(I64, unit), rest, *(tail | copies).values(), *last_args)
        with f.loop(0, rest) as lane:
            for buffer, copy in copies.items():
                if buffer in (*record.pass_.stores, *_sums(record.pass_)):
                    arithmetic.move(f, buffer.dtype, copy, lane, tail[buffer], lane)
