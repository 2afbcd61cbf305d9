"""The Triton source of reductions. Each adds float64 values in a fixed order, with no atomics."""

import numpy as np

from steepest.backends import table
from steepest.backends.triton import offsets, source
from steepest.backends.triton.source import STORAGE, field, indented, kernel, pointers
from steepest.trace.graph import BLOCK, NIBBLES, Level, Node
from steepest.trace.passes import IDENTITY, Pass, up_to_coefficients

VALUES = 32  # the results of one block of threads along an axis
SEGMENT = 512  # the operands of each that it takes. A longer axis is shared among blocks
_DEPTH = 32  # the operands of each that it reads at a time
_FOLD_TILE = 1024
_AXIS_ARGUMENTS = "records, chunk_records, grads, coefficients, partials"


def identity(kind: str, shape: str = "()") -> str:
    return f"tl.full({shape}, float('{IDENTITY[kind]!r}'), tl.float64)"


def term(kind: str, operand: str, mask: str) -> str:
    """What an operand adds. A masked load gives any value."""
    wide = f"{operand}.to(tl.float64)"
    return f"tl.where({mask}, {f'{wide} * {wide}' if kind == 'squares' else wide}, {identity(kind)})"


def combine(kind: str, total: str, value: str) -> str:
    if kind != "max":
        return f"{total} += {value}"
    return f"{total} = tl.where(({value} > {total}) | ({value} != {value}), {value}, {total})"


def of_tile(kind: str, tile: str, axis: int | None = None) -> str:
    if kind != "max":
        return f"tl.sum({tile}, axis={axis})"
    nan = f"tl.sum(tl.where({tile} != {tile}, {tile}, 0), axis={axis})"  # tl.max drops one
    return f"tl.max({tile}, axis={axis}) + {nan}"


def fold(pass_: Pass, chunk: int) -> str:
    """One block for each record combines what the body found in its chunks."""
    reductions = pass_.reductions_to(Level.TENSOR)
    lines = [
        *pointers(records="int64", grads="int64", partials="float64"),
        "record = tl.program_id(0).to(tl.int64)",
        f"fields = records_ + record * {table.fields_of(pass_).count}",
        f"chunks = tl.where(tl.load(grads_ + record) != 0, ({field(table.SIZE)} + {chunk - 1}) // {chunk}, 0)",
        f"lane = tl.arange(0, {_FOLD_TILE})",
        "offset = tl.full((), 0, tl.int64)",
    ]
    loop, stores = [f"first = ({field(table.FIRST_CHUNK)} + offset + lane) * {len(reductions)}"], []
    for index, (result, kind, _) in enumerate(reductions):
        lines.append(f"total{index} = {identity(kind, f'[{_FOLD_TILE}]')}")
        partial = f"tl.load(partials_ + first + {index}, mask=offset + lane < chunks)"
        loop.append(f"value{index} = tl.where(offset + lane < chunks, {partial}, {identity(kind)})")
        loop.append(combine(kind, f"total{index}", f"value{index}"))
        stores.append(f"tl.store({source.pointer_to(pass_, result)}, {of_tile(kind, f'total{index}')})")
    lines += ["while offset < chunks:", indented([*loop, f"offset += {_FOLD_TILE}"]), *stores]
    return kernel("steepest_fold", "records, grads, partials", lines)


def blocks_along(records: np.ndarray, axis: table.Axis) -> tuple[np.ndarray, np.ndarray]:
    """For each record: its groups of results, and the segments of the axis. Each pair of them takes a block."""
    return table.chunks_in(records[:, axis.values], VALUES), table.chunks_in(records[:, axis.length], SEGMENT)


def _find_segment(pass_: Pass, level: Level) -> list[str]:
    fields = table.fields_of(pass_)
    axis = fields.axes[level]
    return [
        *source.find_record(fields.count),
        *pointers(coefficients="float64", partials="float64"),
        f"length = {field(axis.length)}",
        f"groups = tl.maximum(({field(axis.values)} + {VALUES - 1}) // {VALUES}, 1).to(tl.int32)",
        f"block = (chunk - {field(table.FIRST_CHUNK)}).to(tl.int32)",
        "segment = block // groups",
        f"start = (block - segment * groups).to(tl.int64) * {VALUES}",
        f"lane = tl.arange(0, {VALUES})",
        f"exists = start + lane < {field(axis.values)}",
    ]


def _partial(chunk: str, index: int, count: int) -> str:
    return f"partials_ + (({chunk}) * {count} + {index}) * {VALUES} + lane"


def along_axis(pass_: Pass, level: Level) -> str:
    """A block has some rows or columns, and walks along one segment of them. If there are others, a fold follows."""
    reductions, fields, floats = pass_.reductions_to(level), table.fields_of(pass_), STORAGE[pass_.dtype]
    nodes, axis = up_to_coefficients([each.operand for each in reductions]), fields.axes[level]
    names = {node: f"v{index}" for index, node in enumerate(nodes)}
    # Neighbouring threads take the tile's last dimension, which is the one that a row-major tensor has in a run.
    along = 1 if level is Level.ROW else 0
    tile, across = ([VALUES, _DEPTH], "[:, None]") if along else ([_DEPTH, VALUES], "[None, :]")
    firsts = offsets.Mapping(("stride",), ("1", "length * stride"))
    before = [f"stride = tl.maximum({field(axis.stride)}, 1)", *firsts.of_start("first_", VALUES)]
    before.append(f"first = {firsts.of_lanes('first_', 'lane')}")

    def given(node: Node) -> str | None:
        if node.op == "index":
            return "element.to(tl.uint32)"
        if node.op != "load" or node in pass_.coefficients:
            return source.in_body(pass_, node) if node in pass_.coefficients else None
        buffer, name = node.detail, names[node]
        in_one = BLOCK if buffer.level is Level.BLOCK else 2 if buffer.dtype == NIBBLES else buffer.every
        offset = f"element // {in_one}"
        if buffer.level is level:
            offset = f"(start + lane){across} + 0 * position"
        elif mapping := offsets.mapping(pass_, buffer):  # it is linear in each index, so the loop need not divide
            before.extend([f"{name}_first = {mapping.of('first')}", f"{name}_stride = {mapping.of('stride')}"])
            offset = f"{name}_first{across} + position * {name}_stride"
        raw = f"tl.load({source.pointer_to(pass_, buffer)} + ({offset}), mask=inside)"
        raw = f"({raw} >> element % 2 * 4 & 15)" if buffer.dtype == NIBBLES else raw
        return source.loaded(buffer.dtype, raw, floats)

    loop = [
        f"position = (offset + tl.arange(0, {_DEPTH})){'[None, :]' if along else '[:, None]'}",
        f"element = first{across} + position * stride",
        f"inside = exists{across} & (position < length)",
        *source.operations(nodes, names, floats, given),
    ]
    stores = []
    for index, (result, kind, operand) in enumerate(reductions):
        before.append(f"total{index} = {identity(kind, str(tile))}")
        loop.append(f"term{index} = {term(kind, names[operand], 'inside')}")
        loop.append(combine(kind, f"total{index}", f"term{index}"))
        stores += [
            f"result{index} = {of_tile(kind, f'total{index}', along)}",
            f"if length > {SEGMENT}:",
            f"    tl.store({_partial('chunk', index, len(reductions))}, result{index})",
            "else:",
            f"    tl.store({source.pointer_to(pass_, result)} + start + lane, result{index}, mask=exists)",
        ]
    before += [f"offset = segment.to(tl.int64) * {SEGMENT}", f"stop = tl.minimum(offset + {SEGMENT}, length)"]
    work = [*before, "while offset < stop:", indented([*loop, f"offset += {_DEPTH}"]), *stores]
    return kernel("steepest_axis", _AXIS_ARGUMENTS, [*_find_segment(pass_, level), "if active:", indented(work)])


def fold_axis(pass_: Pass, level: Level) -> str:
    """On the grid of `along_axis`: each block of a first segment combines what all the segments found."""
    reductions = pass_.reductions_to(level)
    before, loop, stores = ["other = chunk", f"end = chunk + (length + {SEGMENT - 1}) // {SEGMENT} * groups"], [], []
    for index, (result, kind, _) in enumerate(reductions):
        before.append(f"total{index} = {identity(kind, f'[{VALUES}]')}")
        loop.append(f"value{index} = tl.load({_partial('other', index, len(reductions))})")
        loop.append(combine(kind, f"total{index}", f"value{index}"))
        stores.append(f"tl.store({source.pointer_to(pass_, result)} + start + lane, total{index}, mask=exists)")
    work = [*before, "while other < end:", indented([*loop, "other += groups"]), *stores]
    lines = [*_find_segment(pass_, level), f"if active & (segment == 0) & (length > {SEGMENT}):", indented(work)]
    return kernel("steepest_fold_axis", _AXIS_ARGUMENTS, lines)
