"""The Triton source of a program's prologue and body, and of the two stages of the norm.

Every argument of a kernel is a 64-bit integer, an address or a count, so one signature serves all launches.
"""

import textwrap
from collections.abc import Callable, Iterable

import torch

from steepest.backends import table
from steepest.graph import BLOCK, Column, Kind, Level, Node, Program

CHUNK = 2048
NORM_CHUNK = 16384
PROLOGUE_ROWS = 128
_NORM_TILE = 4096

_STORAGE = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",  # converted by hand, because the interpreter's conversion truncates
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
}
_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "where": "tl.where({}, {}, {})",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "to_bits": "{}.to(tl.float32).to(tl.uint32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True).to({floats})",
    "to_int": "{}.to(tl.int64).to(tl.uint32)",
    "to_float": "{}.to(tl.int32, bitcast=True).to({floats})",
}
_EXACT_FLOAT32 = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # the plain forms are approximate


def _kernel(name: str, arguments: str, lines: Iterable[str]) -> str:
    return f"def {name}({arguments}):\n{_indented(lines)}\n"


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _pointer(address: str, type_: str) -> str:
    return f"({address}).to(tl.int64).to(tl.pointer_type({type_}))"


def _pointers(**types: str) -> list[str]:
    return [f"{name}_ = {_pointer(name, f'tl.{type_}')}" for name, type_ in types.items()]


def _loaded(dtype: torch.dtype, raw: str, floats: str) -> str:
    if not dtype.is_floating_point:
        return f"{raw}.to(tl.int32).to(tl.uint32, bitcast=True)"
    if dtype == torch.bfloat16:
        raw = f"({raw}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
    return f"{raw}.to({floats})"


def _stored(dtype: torch.dtype, value: str, kind: Kind = Kind.FLOAT) -> str:
    """A float rounded to nearest, or the low bits of an integer."""
    if dtype.itemsize > 2 or kind is Kind.BITS:
        return f"{value}.to({_STORAGE[dtype]})"
    if dtype == torch.float16:
        return f"{value}.to(tl.float32).to(tl.float16)"
    bits = f"{value}.to(tl.float32).to(tl.uint32, bitcast=True)"
    return f"tl.where({value} != {value}, 0x7FC0, ({bits} + (({bits} >> 16) & 1) + 0x7FFF) >> 16).to(tl.uint16)"


def _operations(
    nodes: Iterable[Node], names: dict[Node, str], floats: str, given: Callable[[Node], str | None]
) -> list[str]:
    """A line for each node. `given` knows the inputs."""
    forms = _FORMS | _EXACT_FLOAT32 if floats == "tl.float32" else _FORMS
    lines = []
    for node in nodes:
        if (expression := given(node)) is not None:
            pass
        elif node.op == "constant" and node.kind is Kind.FLOAT:
            expression = f"tl.full((), float('{node.detail!r}'), tl.float64).to({floats})"
        elif node.op == "constant":
            expression = f"tl.full((), {node.detail % 2**32}, tl.{'int1' if node.kind is Kind.BOOL else 'uint32'})"
        else:
            args = [names[arg] for arg in node.args]
            form = forms.get(node.op, f"libdevice.{node.op}({', '.join(['{}'] * len(args))})")
            expression = form.format(*args, floats=floats)
        lines.append(f"{names[node]} = {expression}")
    return lines


def _address(program: Program, column: Column) -> str:
    index = program.columns.index(column)
    return f"tl.load(words + {table.ADDRESSES + index - 1})" if index else "tl.load(grads_ + row)"


def _find_chunk(row_words: int, chunk: int) -> list[str]:
    return [
        *_pointers(rows="int64", chunk_rows="int32", grads="int64"),
        "chunk = tl.program_id(0).to(tl.int64)",
        "row = tl.load(chunk_rows_ + chunk).to(tl.int64)",
        f"words = rows_ + row * {row_words}",
        f"start = (chunk - tl.load(words + {table.FIRST_CHUNK})) * {chunk}",
        "active = tl.load(grads_ + row) != 0",
        f"count = tl.where(active, tl.minimum(tl.load(words + {table.SIZE}) - start, {chunk}), 0).to(tl.int32)",
    ]


def prologue(program: Program) -> str:
    def given(node: Node) -> str | None:
        if node.op == "number":
            return f"tl.load(numbers_ + tl.load(words + {table.NUMBERS}) + {node.detail})"
        if node.op == "seed":
            return f"tl.load(words + {table.SEED}).to(tl.uint32)"
        if node.op == "shared":
            return f"tl.load(shared_ + {node.detail})"
        if node.op == "load":
            pointer = _pointer(_address(program, node.detail), _STORAGE[node.detail.dtype])
            raw, dtype = f"tl.load({pointer}, mask=active, other=0)", node.detail.dtype
            return _loaded(dtype, raw, "tl.float64") if dtype.is_floating_point else f"{raw}.to(tl.float64)"
        if node.op == "sample":
            grad, size = program.columns[0], f"tl.load(words + {table.SIZE})"
            element = "{} + {} * {} // {}".format(
                _pointer(_address(program, grad), _STORAGE[grad.dtype]), size, *node.detail
            )
            return _loaded(grad.dtype, f"tl.load({element}, mask=active & ({size} > 0), other=0)", "tl.float64")
        return None

    names = {node: f"v{index}" for index, node in enumerate(program.prologue)}
    lines = [
        *_pointers(rows="int64", grads="int64", numbers="float64", shared="float64", coefficients="float64"),
        # Spare lanes repeat the last row, and store the same values.
        f"row = tl.minimum(tl.program_id(0) * {PROLOGUE_ROWS} + tl.arange(0, {PROLOGUE_ROWS}), count - 1).to(tl.int64)",
        f"words = rows_ + row * {table.row_words(program)}",
        "active = tl.load(grads_ + row) != 0",
        *_operations(program.prologue, names, "tl.float64", given),
        *(
            f"tl.store(coefficients_ + row * {len(program.coefficients)} + {index}, {names[node]}.to(tl.float64))"
            for node, index in program.coefficients.items()
        ),
    ]
    return _kernel("steepest_prologue", "rows, count, numbers, grads, shared, coefficients", lines)


def body(program: Program) -> str:
    """One chunk. A full one with aligned addresses takes a path without masks, whose loads are 128 bits wide."""
    columns = {column: f"a{index}" for index, column in enumerate(program.columns) if column.level > Level.TENSOR}

    def coefficient(node: Node) -> str:
        return f"tl.load(coefficients_ + row * {len(program.coefficients)} + {program.coefficients[node]})"

    def path(full: bool) -> list[str]:
        floats, prefix = _STORAGE[program.dtype], "f" if full else "m"
        names = {node: f"{prefix}{index}" for index, node in enumerate(program.body)}

        def access(column: Column, *value: str) -> str:
            offset, first = ("lane", "lane") if column.level is Level.ELEMENT else ("block", f"block * {BLOCK}")
            return ", ".join(
                [f"{prefix}{columns[column]} + {offset}", *value, *([] if full else [f"mask={first} < count"])]
            )

        def given(node: Node) -> str | None:
            if node in program.coefficients:
                as_kind = {Kind.FLOAT: f".to({floats})", Kind.BOOL: " != 0", Kind.BITS: ".to(tl.int64).to(tl.uint32)"}
                return coefficient(node) + as_kind[node.kind]
            if node.op == "load":
                return _loaded(node.detail.dtype, f"tl.load({access(node.detail)})", floats)
            if node.op == "index":
                return "start.to(tl.uint32) + lane.to(tl.uint32)"
            if node.op == "block_max":  # floats that are not negative are ordered like their bits, NaN above all
                words = _FORMS["to_bits"].format(names[node.args[0]])
                words = words if full else f"tl.where(lane < count, {words}, 0)"
                return _FORMS["from_bits"].format(f"tl.max({words}, axis=1, keep_dims=True)", floats=floats)
            return None

        lines = []
        for column, name in columns.items():
            pointer = _pointer(name, _STORAGE[column.dtype])
            aligned = full and column.level is Level.ELEMENT
            lines.append(f"{prefix}{name} = " + (f"tl.multiple_of({pointer}, 16)" if aligned else pointer))
        lines += _operations(program.body, names, floats, given)
        if program.has_blocks:
            lines.append("tl.debug_barrier()")  # a block's threads all read its old value before one replaces it
        for column in columns:
            if (node := program.stores.get(column)) is not None:
                lines.append(f"tl.store({access(column, _stored(column.dtype, names[node], node.kind))})")
        return lines

    def first_address(column: Column) -> str:
        offset = "start" if column.level is Level.ELEMENT else f"start // {BLOCK}"
        return f"{columns[column]} = {_address(program, column)} + {offset} * {column.dtype.itemsize}"

    lanes = [f"lane = tl.arange(0, {CHUNK})"]
    if program.has_blocks:
        lanes = [
            f"block = tl.arange(0, {CHUNK // BLOCK})[:, None]",
            f"lane = block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
        ]
    addresses = " | ".join(name for column, name in columns.items() if column.level is Level.ELEMENT)
    scalars = [
        f"tl.store({_pointer(_address(program, column), _STORAGE[column.dtype])}, "
        f"{_stored(column.dtype, coefficient(node))})"
        for column, node in program.scalar_stores.items()
    ]
    work = [
        "if start == 0:",
        _indented(scalars),
        f"if (count == {CHUNK}) & ((({addresses}) & 15) == 0):",
        _indented(path(full=True)),
        "else:",
        _indented(path(full=False)),
    ]
    taken = "active" if program.skip is None else f"active & ({coefficient(program.skip)} == 0)"
    lines = [
        *_find_chunk(table.row_words(program), CHUNK),
        *_pointers(coefficients="float64"),
        *map(first_address, columns),
        *lanes,
        f"if {taken}:",
        _indented(work),
    ]
    return _kernel("steepest_step", "rows, chunk_rows, grads, coefficients", lines)


def squares(dtype: torch.dtype) -> str:
    """Each chunk's sum of squares. Its table has no addresses but the gradients'."""

    def add(pointer: str, mask: str) -> list[str]:
        value = _loaded(dtype, f"tl.load({pointer} + offset + lane{mask})", "tl.float64")
        return [f"value = {value}", "total += value * value"]

    pointer = _pointer("address", _STORAGE[dtype])
    lines = [
        *_find_chunk(table.ADDRESSES, NORM_CHUNK),
        f"address = tl.load(grads_ + row) + start * {dtype.itemsize}",
        f"lane = tl.arange(0, {_NORM_TILE})",
        f"total = tl.full([{_NORM_TILE}], 0, tl.float64)",
        f"if (count == {NORM_CHUNK}) & ((address & 15) == 0):",
        f"    aligned = tl.multiple_of({pointer}, 16)",
        f"    for offset in tl.static_range(0, {NORM_CHUNK}, {_NORM_TILE}):",
        _indented([_indented(add("aligned", ""))]),
        "else:",
        f"    for offset in tl.static_range(0, {NORM_CHUNK}, {_NORM_TILE}):",
        _indented([_indented(add(pointer, ", mask=offset + lane < count, other=0"))]),
        f"tl.store({_pointer('partials', 'tl.float64')} + chunk, tl.sum(total))",
    ]
    return _kernel("steepest_squares", "rows, chunk_rows, grads, partials", lines)


def root_of_sum() -> str:
    """One block adds the chunks' sums, always in the same order."""
    lines = [
        *_pointers(partials="float64", shared="float64"),
        f"lane = tl.arange(0, {_NORM_TILE})",
        f"total = tl.full([{_NORM_TILE}], 0, tl.float64)",
        "offset = tl.full((), 0, tl.int64)",
        "while offset < count:",
        "    total += tl.load(partials_ + offset + lane, mask=offset + lane < count, other=0)",
        f"    offset += {_NORM_TILE}",
        "tl.store(shared_, tl.sqrt(tl.sum(total)))",
    ]
    return _kernel("steepest_norm", "partials, count, shared", lines)
