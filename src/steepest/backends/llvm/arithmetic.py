"""A graph's operations and a tensor's dtypes, as LLVM instructions on scalars or vectors."""

import torch

from steepest.backends.llvm.ir import F64, I32, Function, Type, Val, constant
from steepest.graph import Kind, Node

STORAGE = {torch.float64: "double", torch.float32: "float", torch.float16: "half", torch.bfloat16: "i16"}

_BINARY = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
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
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt"}


def type_of(node: Node, floats: Type) -> Type:
    return floats if node.kind is Kind.FLOAT else floats.of("i1")


def operate(f: Function, node: Node, args: list[Val], floats: Type) -> Val:
    """Emit a node that is no input. `floats` is the type of its floating-point values."""
    if node.op == "constant":
        return constant(type_of(node, floats), node.detail)
    if node.op in _BINARY:
        return f.binary(_BINARY[node.op], *args)
    if node.op == "where":
        return f.select(*args)
    if node.op == "neg":
        return f.emit(floats, f"fneg {args[0]}")
    if node.op in _INTRINSICS:
        return f.external(floats, f"llvm.{_INTRINSICS[node.op]}.{floats.suffix}", *args)
    return _from_c_library(f, node.op, args)


def _from_c_library(f: Function, name: str, args: list[Val]) -> Val:
    type_ = args[0].type
    if type_ == F64:
        return f.external(F64, name, *args)
    result = Val(type_, "poison")
    for lane in (constant(I32, lane) for lane in range(type_.lanes)):
        scalars = [resize(f, f.emit(Type(type_.scalar), f"extractelement {arg}, {lane}"), "double") for arg in args]
        value = resize(f, f.external(F64, name, *scalars), type_.scalar)
        result = f.emit(type_, f"insertelement {result}, {value}, {lane}")
    return result


def resize(f: Function, value: Val, scalar: str) -> Val:
    """A floating-point value in another width."""
    widths = ("half", "float", "double")
    return f.cast("fpext" if widths.index(scalar) > widths.index(value.type.scalar) else "fptrunc", value, scalar)


def load(f: Function, dtype: torch.dtype, pointer: Val, index: Val | int, floats: Type) -> Val:
    value = f.load(floats.of(STORAGE[dtype]), pointer, index)
    if dtype == torch.bfloat16:
        value = f.cast("bitcast", f.binary("shl", f.cast("zext", value, "i32"), 16), "float")
    return resize(f, value, floats.scalar)


def store(f: Function, dtype: torch.dtype, pointer: Val, index: Val | int, value: Val) -> None:
    """Store `value`, rounded to nearest."""
    if dtype != torch.float64:
        value = resize(f, value, "float")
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


def to_coefficient(f: Function, value: Val) -> Val:
    return value if value.type == F64 else f.cast("uitofp", value, "double")


def from_coefficient(f: Function, node: Node, value: Val, scalar: str) -> Val:
    return resize(f, value, scalar) if node.kind is Kind.FLOAT else f.binary("fcmp une", value, 0)
