"""The parts of which Triton kernels are written.

Every argument of a kernel is a 64-bit integer, an address or a count, so one signature serves all launches.
"""

import textwrap
from collections.abc import Callable, Container, Iterable

import torch

from steepest.backends import table
from steepest.backends.quantized_grads import SCALES
from steepest.trace.graph import BLOCK, NIBBLES, Buffer, Kind, Node
from steepest.trace.passes import Pass

COMPACT, CROWDED = "steepest_compact_step", "steepest_crowded_step"
"""The names of the kernels that are compiled with options of their own."""
STORAGE = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",  # converted by hand, because the interpreter's conversion truncates
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    NIBBLES: "tl.uint8",
}
FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "udiv": "{} // {}",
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
    "floor": "tl.floor({})",
    "where": "tl.where({}, {}, {})",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "to_bits": "{}.to(tl.float32).to(tl.uint32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True).to({floats})",
    "to_int": "{}.to(tl.int64).to(tl.uint32)",
    "to_float": "{}.to(tl.int32, bitcast=True).to({floats})",
}
_EXACT_FLOAT32 = {"div": "div_rn({}, {})", "sqrt": "sqrt_rn({})"}  # the plain forms are off by up to 2 last places


def kernel(name: str, arguments: str, lines: Iterable[str]) -> str:
    return f"def {name}({arguments}):\n{indented(lines)}\n"


def indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def pointer(address: str, type_: str) -> str:
    return f"({address}).to(tl.int64).to(tl.pointer_type({type_}))"


def pointers(**types: str) -> list[str]:
    return [f"{name}_ = {pointer(name, f'tl.{type_}')}" for name, type_ in types.items()]


def loaded(dtype: torch.dtype, raw: str, floats: str) -> str:
    if not dtype.is_floating_point:
        return f"{raw}.to(tl.int32).to(tl.uint32, bitcast=True)"
    if dtype == torch.bfloat16:
        raw = f"({raw}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
    return f"{raw}.to({floats})"


def stored(dtype: torch.dtype, value: str, kind: Kind = Kind.FLOAT) -> str:
    """A float rounded to nearest, or the low bits of an integer."""
    if dtype.itemsize > 2 or kind is Kind.BITS:
        return f"{value}.to({STORAGE[dtype]})"
    if dtype == torch.float16:
        return f"{value}.to(tl.float32).to(tl.float16)"
    bits = f"{value}.to(tl.float32).to(tl.uint32, bitcast=True)"
    return f"tl.where({value} != {value}, 0x7FC0, ({bits} + (({bits} >> 16) & 1) + 0x7FFF) >> 16).to(tl.uint16)"


def operations(
    nodes: Iterable[Node],
    names: dict[Node, str],
    floats: str,
    given: Callable[[Node], str | None],
    rough: Container[Node] = (),
) -> list[str]:
    """A line for each node. `given` knows the inputs. The `rough` ones need not be exact."""
    forms = FORMS | _EXACT_FLOAT32 if floats == "tl.float32" else FORMS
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
            form = (FORMS if node in rough else forms).get(
                node.op, f"libdevice.{node.op}({', '.join(['{}'] * len(args))})"
            )
            expression = form.format(*args, floats=floats)
        lines.append(f"{names[node]} = {expression}")
    return lines


def field(index: int) -> str:
    """Of the record."""
    return f"tl.load(fields + {index})"


def address(pass_: Pass, buffer: Buffer) -> str:
    if buffer == SCALES:
        return f"tl.load(grads_ + record) + ({field(table.SIZE)} + {BLOCK - 1}) // {BLOCK} * {BLOCK}"
    return "tl.load(grads_ + record)" if buffer == pass_.buffers[0] else field(table.fields_of(pass_).addresses[buffer])


def pointer_to(pass_: Pass, buffer: Buffer) -> str:
    return pointer(address(pass_, buffer), STORAGE[buffer.dtype])


def coefficient(pass_: Pass, node: Node) -> str:
    return f"tl.load(coefficients_ + record * {len(pass_.coefficients)} + {pass_.coefficients[node]})"


def in_body(pass_: Pass, node: Node) -> str:
    """A coefficient as the body computes with it."""
    floats = STORAGE[pass_.dtype]
    as_kind = {Kind.FLOAT: f".to({floats})", Kind.BOOL: ".to(tl.int32) != 0", Kind.BITS: ".to(tl.int64).to(tl.uint32)"}
    return coefficient(pass_, node) + as_kind[node.kind]


def sampled_access(pass_: Pass, buffer: Buffer, element: str, mask: str | None) -> tuple[str, str]:
    """The offset in a sampled buffer of the element at that place in row-major order, and whether it has a value."""
    is_sampled = f"(({element} + {field(table.fields_of(pass_).places[0])}) % {buffer.every} == 0)"
    return f"({element}) // {buffer.every}", f"{is_sampled} & ({mask})" if mask else is_sampled


def find_record(record_length: int) -> list[str]:
    return [
        *pointers(records="int64", chunk_records="int32", grads="int64"),
        "chunk = tl.program_id(0).to(tl.int64)",
        "record = tl.load(chunk_records_ + chunk).to(tl.int64)",
        f"fields = records_ + record * {record_length}",
        "active = tl.load(grads_ + record) != 0",
    ]


def find_chunk(record_length: int, chunk: int) -> list[str]:
    return [
        *find_record(record_length),
        f"start = (chunk - {field(table.FIRST_CHUNK)}) * {chunk}",
        f"count = tl.where(active, tl.minimum({field(table.SIZE)} - start, {chunk}), 0).to(tl.int32)",
    ]
