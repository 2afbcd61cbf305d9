"""The IR that copies a piece of a tensor between its memory and the row-major order of the elements."""

from steepest.backends import table
from steepest.backends.llvm import arithmetic, body
from steepest.backends.llvm.ir import I64, Function, Type, Val, constant
from steepest.backends.llvm.job import Record
from steepest.trace.graph import Buffer

_TILE = 8
_AHEAD = 64  # elements along a column. There are too many columns for the processor to follow


def offset(record: Record, index: Val) -> Val:
    """In a strided buffer, of the element at that place in row-major order."""
    f, total = record.f, constant(I64, 0)
    for length, stride in table.fields_of(record.pass_).dims:
        position = f.binary("urem", index, record.field(length))
        total = f.binary("add", total, f.binary("mul", position, record.field(stride)))
        index = f.binary("udiv", index, record.field(length))
    return total


def copy_samples(record: Record, buffer: Buffer, staging: Val, first: Val, count: Val, back: bool = False) -> None:
    """Put the values of a sampled buffer at their elements' places in `staging`, or write them `back`."""
    f, every, tensor = record.f, buffer.every, record.address(buffer)
    phase = f.binary("urem", f.binary("add", record.field(table.fields_of(record.pass_).places[0]), first), every)
    start = f.binary("urem", f.binary("sub", constant(I64, every), phase), every)
    if not back:  # the others are computed with too, and subnormal leftovers may be slow
        zeros = constant(Type(f"i{8 * buffer.dtype.itemsize}", _TILE), 0)
        with f.loop(0, count, _TILE) as element:
            f.store(zeros, staging, element)
    values = arithmetic.at(f, buffer.dtype, tensor, f.binary("udiv", f.binary("add", first, start), every))
    with f.loop(0, f.divided_up(f.binary("sub", count, start), every)) as index:
        ends = (values, index), (staging, f.binary("add", start, f.binary("mul", index, every)))
        arithmetic.move(f, buffer.dtype, *ends[back], *ends[not back])


class Copy:
    """Fills `staging` with elements of a strided buffer, or writes them `back`.

    It takes the last two dimensions as a matrix whose columns lie in a run each, as in a transposed weight and in a
    filter in `channels_last`. Any other layout is copied by single elements.
    """

    def __init__(self, record: Record, buffer: Buffer, staging: Val, back: bool = False) -> None:
        self._f, self._record, self._staging, self._back = record.f, record, staging, back
        self._tensor, self._dtype = record.address(buffer), buffer.dtype
        dims = ([*map(record.field, dim)] for dim in table.fields_of(record.pass_).dims[:2])
        (self._width, self._across), (self._height, self._down) = dims

    def emit(self, first: Val, count: Val) -> None:
        f, width = self._f, self._width
        size, done = f.binary("mul", width, self._height), f.variable(constant(I64, 0))
        with f.repeat() as proceed:
            start = f.load(I64, done)
            proceed(f.binary("icmp slt", start, count))
            element = f.binary("add", first, start)
            in_matrix = f.minimum(f.binary("sub", count, start), f.binary("sub", size, f.binary("urem", element, size)))
            column = f.binary("urem", element, width)
            lines = f.select(f.binary("icmp eq", column, 0), f.binary("udiv", in_matrix, width), constant(I64, 0))
            is_tiled = f.binary("and", f.binary("icmp eq", self._down, 1), f.binary("icmp sge", lines, _TILE))
            lines = f.maximum(lines, constant(I64, 1))
            columns = f.minimum(in_matrix, f.binary("sub", width, column))
            corner = arithmetic.at(f, self._dtype, self._tensor, offset(self._record, element))
            staging = arithmetic.at(f, self._dtype, self._staging, start)
            tiled = f.select(is_tiled, f.binary("and", columns, -_TILE), constant(I64, 0))
            self._rectangle(corner, staging, lines, (constant(I64, 0), tiled), _TILE)
            self._rectangle(corner, staging, lines, (tiled, columns), 1)
            f.store(f.binary("add", start, f.binary("mul", lines, columns)), done)

    def _rectangle(self, corner: Val, staging: Val, lines: Val, columns: tuple[Val, Val], side: int) -> None:
        """By squares of that side. The last of a column overlaps its neighbour."""
        f, raw = self._f, Type(f"i{8 * self._dtype.itemsize}", side)
        with f.loop(*columns, side) as column:
            tops = f.at(corner, raw.scalar, f.binary("mul", column, self._across)), f.at(staging, raw.scalar, column)
            with f.loop(0, lines, side) as line:
                line = f.minimum(line, f.binary("sub", lines, side)) if side > 1 else line
                there = f.at(tops[0], raw.scalar, f.binary("mul", line, self._down)), self._across
                here = f.at(tops[1], raw.scalar, f.binary("mul", line, self._width)), self._width
                (source, source_stride), (target, target_stride) = (here, there) if self._back else (there, here)
                places = [f.at(source, raw.scalar, f.binary("mul", source_stride, i)) for i in range(side)]
                for place in places if side > 1 and not self._back else ():
                    body.prefetch_line(f, f.at(place, raw.scalar, _AHEAD))
                for index, vector in enumerate(_transposed(f, [f.load(raw, place) for place in places])):
                    f.store(vector, target, f.binary("mul", target_stride, index))


def _transposed(f: Function, vectors: list[Val]) -> list[Val]:
    """Of one vector or of eight. Only the last of its three rounds crosses a vector's halves, which is slow on x86."""
    if len(vectors) == 1:
        return vectors
    singles = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
    pairs = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
    halves = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
    vectors = [f.shuffled(vectors[i], vectors[i + 1], lanes) for i in (0, 2, 4, 6) for lanes in singles]
    vectors = [f.shuffled(vectors[i], vectors[i + 2], lanes) for i in (0, 1, 4, 5) for lanes in pairs]
    return [f.shuffled(vectors[i], vectors[i + 4], lanes) for lanes in halves for i in range(4)]
