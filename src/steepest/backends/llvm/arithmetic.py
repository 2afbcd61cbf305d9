"""A graph's operations and a tensor's dtypes, as LLVM instructions on scalars or vectors."""

from collections.abc import Callable

import torch

from steepest.backends.llvm import elementary
from steepest.backends.llvm.ir import F64, I32, Function, Type, Val, constant, integers
from steepest.trace.graph import NIBBLES, Kind, Level, Node, ordered

STORAGE = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    NIBBLES: "i8",
}

_BINARY = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
    "udiv": "udiv",
    "and": "and",
    "or": "or",
    "xor": "xor",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "gt": "fcmp ogt",
    "ge": "fcmp oge",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_ON_INTEGERS = {"add": "add", "sub": "sub", "mul": "mul", "shl": "shl", "shr": "lshr"}
_CONVERSIONS: dict[str, Callable[[Function, Val, str], Val]] = {
    "to_bits": lambda f, value, _: f.cast("bitcast", resize(f, value, "float"), "i32"),
    "from_bits": lambda f, value, scalar: resize(f, f.cast("bitcast", value, "float"), scalar),
    "to_int": lambda f, value, _: f.cast("trunc", f.cast("fptosi", value, "i64"), "i32"),
    "to_float": lambda f, value, scalar: f.cast("sitofp", value, scalar),
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def type_of(node: Node, floats: Type) -> Type:
    return floats if node.kind is Kind.FLOAT else floats.of("i1" if node.kind is Kind.BOOL else "i32")


def operate(f: Function, node: Node, args: list[Val], floats: Type) -> Val:
    """Emit a node that is no input. `floats` is the type of its floating-point values."""
    if node.op == "constant":
        return constant(type_of(node, floats), node.detail)
    if node.op in _CONVERSIONS:
        return _CONVERSIONS[node.op](f, args[0], floats.scalar)
    if node.op in _ON_INTEGERS and node.kind is Kind.BITS:
        return f.binary(_ON_INTEGERS[node.op], *args)
    if node.op in _BINARY:
        return f.binary(_BINARY[node.op], *args)
    if node.op == "where":
        return f.select(*args)
    if node.op == "neg":
        return f.emit(floats, f"fneg {args[0]}")
    if node.op in _INTRINSICS:
        return f.external(floats, f"llvm.{_INTRINSICS[node.op]}.{floats.suffix}", *args)
    if floats.scalar == "double" or node.op == "fmod":
        return _from_c_library(f, node.op, args)
    if node.op not in ("cos", "sin"):
        return _by_formula(f, node.op, args, floats)
    result = f.variable(_by_formula(f, node.op, args, floats))
    size = f.external(floats, f"llvm.fabs.{floats.suffix}", args[0])
    is_large = f.viewed(f.binary("fcmp ogt", size, elementary.LARGEST_ANGLE), Type(f"i{floats.lanes}"))
    with f.when(f.binary("icmp ne", is_large, 0)):  # only those lanes, so that none depends on its neighbours
        exact = _from_c_library(f, node.op, args)
        f.store(f.select(f.binary("fcmp ogt", size, elementary.LARGEST_ANGLE), exact, f.load(floats, result)), result)
    return f.load(floats, result)


def _by_formula(f: Function, name: str, args: list[Val], floats: Type) -> Val:
    values = {Node("given", (), Kind.FLOAT, Level.ELEMENT): arg for arg in args}
    result = elementary.FUNCTIONS[name](*values)
    for part in ordered([result]):
        if part not in values:
            values[part] = operate(f, part, [values[arg] for arg in part.args], floats)
    return values[result]


def _from_c_library(f: Function, name: str, args: list[Val]) -> Val:
    if (type_ := args[0].type).scalar != "double":
        return resize(f, _from_c_library(f, name, [resize(f, arg, "double") for arg in args]), type_.scalar)
    if type_ == F64:
        return f.external(F64, name, *args)
    result = Val(type_, "poison")
    for lane in (constant(I32, lane) for lane in range(type_.lanes)):
        value = f.external(F64, name, *(f.emit(F64, f"extractelement {arg}, {lane}") for arg in args))
        result = f.emit(type_, f"insertelement {result}, {value}, {lane}")
    return result


def resize(f: Function, value: Val, scalar: str) -> Val:
    """A floating-point value in another width."""
    widths = ("half", "float", "double")
    return f.cast("fpext" if widths.index(scalar) > widths.index(value.type.scalar) else "fptrunc", value, scalar)


def at(f: Function, dtype: torch.dtype, pointer: Val, index: Val | int) -> Val:
    """The address of an element. Of a nibble, that of its byte."""
    if dtype == NIBBLES:
        index = f.binary("lshr", index, 1) if isinstance(index, Val) else index // 2
    return f.at(pointer, STORAGE[dtype], index)


def load(f: Function, dtype: torch.dtype, pointer: Val, index: Val | int, floats: Type) -> Val:
    """Nibbles come in whole bytes, here and in `store`."""
    if dtype == NIBBLES:
        each = min(8, floats.lanes)  # in a word, which goes to that many lanes
        words = f.cast("zext", f.load(Type(f"i{4 * each}", floats.lanes // each), at(f, dtype, pointer, index)), "i32")
        lanes = range(floats.lanes)
        words = f.splat(words, each) if each == floats.lanes else f.shuffled(words, words, [i // each for i in lanes])
        return f.binary("and", f.binary("lshr", words, integers([4 * (i % each) for i in lanes])), 15)
    value = f.load(floats.of(STORAGE[dtype]), pointer, index)
    if not dtype.is_floating_point:
        return f.cast("sext", value, "i32")
    if dtype == torch.bfloat16:
        value = f.cast("bitcast", f.binary("shl", f.cast("zext", value, "i32"), 16), "float")
    return resize(f, value, floats.scalar)


def store(f: Function, dtype: torch.dtype, pointer: Val, index: Val | int, value: Val) -> None:
    """Store a float rounded to nearest, or the low bits of an integer."""
    if dtype == NIBBLES:
        pairs = f.viewed(f.binary("and", f.cast("trunc", value, "i8"), 15), Type("i16", value.type.lanes // 2))
        f.store(f.cast("trunc", f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8"), at(f, dtype, pointer, index))
        return
    if value.type.scalar == "i32":
        f.store(f.cast("trunc", value, f"i{8 * dtype.itemsize}"), pointer, index)
        return
    value = resize(f, value, "double" if dtype == torch.float64 else "float")
    if dtype == torch.float16:
        value = resize(f, value, "half")
    elif dtype == torch.bfloat16:
        bits = f.cast("bitcast", value, "i32")
        to_even = f.binary("add", f.binary("and", f.binary("lshr", bits, 16), 1), 0x7FFF)
        rounded = f.binary("lshr", f.binary("add", bits, to_even), 16)
        value = f.cast(
            "trunc", f.select(f.binary("fcmp uno", value, value), constant(bits.type, 0x7FC0), rounded), "i16"
        )
    f.store(value, pointer, index)


def move(f: Function, dtype: torch.dtype, source: Val, origin: Val, target: Val, index: Val) -> None:
    """Copy the bits of one element."""
    raw = Type(f"i{8 * dtype.itemsize}")
    value, place = f.load(raw, at(f, dtype, source, origin)), at(f, dtype, target, index)
    if dtype == NIBBLES:
        out, into = (f.binary("shl", f.binary("and", f.cast("trunc", i, "i8"), 1), 2) for i in (origin, index))
        other = f.binary("and", f.load(raw, place), f.binary("lshr", constant(raw, -16), into))
        value = f.binary("or", other, f.binary("shl", f.binary("and", f.binary("lshr", value, out), 15), into))
    f.store(value, place)


def load_scalar(f: Function, dtype: torch.dtype, pointer: Val) -> Val:
    """A tensor's one number as a float64. Here an integer is a count, and not bits."""
    if dtype.is_floating_point:
        return load(f, dtype, pointer, 0, F64)
    return f.cast("sitofp", f.load(Type(STORAGE[dtype]), pointer), "double")


def store_scalar(f: Function, dtype: torch.dtype, pointer: Val, value: Val) -> None:
    if dtype.is_floating_point:
        store(f, dtype, pointer, 0, value)
    else:
        f.store(f.cast("fptosi", value, STORAGE[dtype]), pointer)


def to_coefficient(f: Function, value: Val) -> Val:
    return value if value.type == F64 else f.cast("uitofp", value, "double")


def from_coefficient(f: Function, node: Node, value: Val, scalar: str) -> Val:
    if node.kind is Kind.BITS:
        return f.cast("fptoui", value, "i32")
    if node.kind is Kind.BOOL:  # as an integer, which a loop can test in one instruction
        return f.binary("icmp ne", f.cast("bitcast", value, "i64"), 0)
    return resize(f, value, scalar)


def term(f: Function, kind: str, operand: Val) -> Val:
    """What an operand adds to a reduction."""
    wide = resize(f, operand, "double")
    return f.binary("fmul contract", wide, wide) if kind == "squares" else wide


def combined(f: Function, kind: str, total: Val, value: Val) -> Val:
    """One step of a reduction. In a maximum, NaN wins."""
    if kind != "max":
        return f.binary("fadd contract", total, value)
    return f.select(
        f.binary("or", f.binary("fcmp ogt", value, total), f.binary("fcmp uno", value, value)), value, total
    )


def combine(f: Function, kind: str, totals: Val, index: Val | int, value: Val) -> None:
    f.store(combined(f, kind, f.load(value.type, totals, index), value), totals, index)


def of_lanes(f: Function, kind: str, vector: Val) -> Val:
    while (lanes := vector.type.lanes) > 1:
        vector = combined(f, kind, *(f.part(vector, start, lanes // 2) for start in (0, lanes // 2)))
    return vector
