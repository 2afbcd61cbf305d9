"""The Triton source of reductions. Each adds float64 values in a fixed order, with no atomics."""

from steepest.backends import table
from steepest.backends.triton import source
from steepest.backends.triton.source import STORAGE, field, indented, kernel, pointers
from steepest.trace.graph import BLOCK, NIBBLES, Level, Node
from steepest.trace.passes import IDENTITY, Pass, up_to_coefficients

VALUES = 32  # the results of one block of threads along an axis
_DEPTH = 64  # the operands of each that it reads at a time
_FOLD_TILE = 1024


def _identity(kind: str, shape: str = "()") -> str:
    return f"tl.full({shape}, float('{IDENTITY[kind]!r}'), tl.float64)"


def term(kind: str, operand: str, mask: str) -> str:
    """What an operand adds. A masked load gives any value."""
    wide = f"{operand}.to(tl.float64)"
    return f"tl.where({mask}, {f'{wide} * {wide}' if kind == 'squares' else wide}, {_identity(kind)})"


def _combine(kind: str, total: str, value: str) -> str:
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
        lines.append(f"total{index} = {_identity(kind, f'[{_FOLD_TILE}]')}")
        partial = f"tl.load(partials_ + first + {index}, mask=offset + lane < chunks)"
        loop.append(f"value{index} = tl.where(offset + lane < chunks, {partial}, {_identity(kind)})")
        loop.append(_combine(kind, f"total{index}", f"value{index}"))
        stores.append(f"tl.store({source.pointer_to(pass_, result)}, {of_tile(kind, f'total{index}')})")
    lines += ["while offset < chunks:", indented([*loop, f"offset += {_FOLD_TILE}"]), *stores]
    return kernel("steepest_fold", "records, grads, partials", lines)


def along_axis(pass_: Pass, level: Level) -> str:
    """A block has some rows or columns, and walks along them. Its table's chunks are of those results."""
    reductions, fields, floats = pass_.reductions_to(level), table.fields_of(pass_), STORAGE[pass_.dtype]
    nodes, axis = up_to_coefficients([each.operand for each in reductions]), fields.axes[level]
    names = {node: f"v{index}" for index, node in enumerate(nodes)}

    def given(node: Node) -> str | None:
        if node.op == "index":
            return "element.to(tl.uint32)"
        if node.op != "load" or node in pass_.coefficients:
            return source.in_body(pass_, node) if node in pass_.coefficients else None
        buffer = node.detail
        element = "element // 2" if buffer.dtype == NIBBLES else "element"
        offsets = {Level.ELEMENT: element, Level.BLOCK: f"element // {BLOCK}"}
        offset = offsets.get(buffer.level) or source.reduced_offset(pass_, buffer.level, "element")
        offset = source.strided_offset(pass_, "element") if buffer in pass_.strided else offset
        offset = f"element // {buffer.every}" if buffer in pass_.sampled else offset
        raw = f"tl.load({source.pointer_to(pass_, buffer)} + ({offset}), mask=inside)"
        return source.loaded(
            buffer.dtype, f"({raw} >> element % 2 * 4 & 15)" if buffer.dtype == NIBBLES else raw, floats
        )

    # Neighbouring threads take the tile's last dimension, which is the one that a row-major tensor has in a run.
    along = 1 if level is Level.ROW else 0
    tile, across = ([VALUES, _DEPTH], "[:, None]") if along else ([_DEPTH, VALUES], "[None, :]")
    lines = [
        *source.find_chunk(fields.count, VALUES, axis.values),
        *pointers(coefficients="float64"),
        f"length = tl.where(active, {field(axis.length)}, 0)",
        f"stride = tl.maximum({field(axis.stride)}, 1)",
        f"value = start + tl.arange(0, {VALUES})",
        f"exists = value < {field(axis.values)}",
        f"first = (value // stride * length * stride + value % stride){across}",
        "offset = tl.full((), 0, tl.int64)",
    ]
    loop = [
        f"position = (offset + tl.arange(0, {_DEPTH})){'[None, :]' if along else '[:, None]'}",
        "element = first + position * stride",
        f"inside = exists{across} & (position < length)",
        *source.operations(nodes, names, floats, given),
    ]
    stores = []
    for index, (result, kind, operand) in enumerate(reductions):
        lines.append(f"total{index} = {_identity(kind, str(tile))}")
        loop += [
            f"term{index} = {term(kind, names[operand], 'inside')}",
            _combine(kind, f"total{index}", f"term{index}"),
        ]
        total = of_tile(kind, f"total{index}", along)
        stores.append(f"tl.store({source.pointer_to(pass_, result)} + value, {total}, mask=exists)")
    lines += ["while offset < length:", indented([*loop, f"offset += {_DEPTH}"]), *stores]
    return kernel("steepest_axis", "records, chunk_records, grads, coefficients", lines)
