"""The tracer: values that record what is done to them, and the program that they add up to."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch

Value: TypeAlias = Any
"""A tensor, a traced `Node` or a number. One formula serves all three."""


BLOCK = 256


class TraceError(TypeError):
    """A rule does something that cannot be compiled."""


class _NoSuchMethod(TraceError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` keeps working."""


class Level(enum.IntEnum):
    """How often a value changes along a tensor, and so where it is computed."""

    TENSOR = 0  # in the prologue, in float64
    BLOCK = 1  # once for each run of BLOCK elements
    ELEMENT = 2  # in the vector loop


class Kind(enum.Enum):
    FLOAT = enum.auto()
    BOOL = enum.auto()
    BITS = enum.auto()  # a 32-bit integer that wraps around


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of counts and coefficients: float64, where the device has it."""
    if device.type == "mps" or (device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64):
        return torch.float32
    return torch.float64


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LOGIC = ("and", "or", "xor")
_CONVERSIONS = {"to_bits": Kind.BITS, "to_int": Kind.BITS, "from_bits": Kind.FLOAT, "to_float": Kind.FLOAT}


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Value], Node]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Node:
    """One operation of a traced graph. A leaf has no `args`; `detail` says which input or constant it is."""

    __slots__ = ("args", "detail", "kind", "level", "op")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected operator

    def __init__(self, op: str, args: tuple[Node, ...], kind: Kind, level: Level, detail: Any = None) -> None:
        self.op, self.args, self.kind, self.level, self.detail = op, args, kind, level, detail

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lshift__ = _operator("shl")
    __rpow__ = _operator("pow", reflected=True)

    def __pow__(self, exponent: Value) -> Node:
        if isinstance(exponent, numbers.Real) and exponent in _CHEAP_POWERS:
            return _CHEAP_POWERS[float(exponent)](self)
        return apply("pow", self, exponent)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("xor", self, True)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a rule cannot branch in Python (if, and, or, not, min, max) on a value that is only known at run time. "
            "Write ops.where(condition, a, b), & and |, or ops.minimum and ops.maximum. "
            "To choose between formulas, use a bool field, or test the number in slots()"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a rule's numbers are only known at run time, so float(), int(), range() and math functions "
            "cannot take them. Use steepest.ops, as in ops.sqrt(x)"
        )

    __int__ = __index__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchMethod(f"a rule's values have no .{name}. {_instead_of(name)}")

    @classmethod
    def __torch_function__(cls, func: Callable[..., object], *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f"a rule cannot call torch's {func.__name__}, or use a tensor that is not one of its fields. "
            + _instead_of(func.__name__)
        )


_CHEAP_POWERS: dict[float, Callable[[Node], Node]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / apply("sqrt", x),
    0.5: lambda x: apply("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) ** 2,
}


def _instead_of(name: str) -> str:
    return f"Use Python's operators and the elementwise functions of steepest.ops (is there an ops.{name.strip('_')}?)"


_PYTHON_TYPES: dict[Kind, Callable[[Any], object]] = {Kind.FLOAT: float, Kind.BOOL: bool, Kind.BITS: int}


def lift(value: Value, kind: Kind) -> Node:
    """`value` as a node of `kind`. A condition used as a number is 1 or 0."""
    if not isinstance(value, Node):
        if not isinstance(value, numbers.Real):
            raise TraceError(f"a rule computes with its arguments, its fields and numbers; got {type(value).__name__}")
        return Node("constant", (), kind, Level.TENSOR, _PYTHON_TYPES[kind](value))
    if value.kind is kind:
        return value
    if value.kind is Kind.BOOL:
        return apply("where", value, 1, 0)
    raise TraceError("a condition must be a comparison, such as x != 0, not a number")


def apply(op: str, *values: Value) -> Node:
    """Record `op` on `values`, of which some may be plain numbers."""
    integers = any(isinstance(value, Node) and value.kind is Kind.BITS for value in values)
    kinds = [Kind.BITS if integers else Kind.BOOL if op in _LOGIC else Kind.FLOAT] * len(values)
    if op == "where":
        kinds[0] = Kind.BOOL
    args = tuple(map(lift, values, kinds))
    kind = Kind.BOOL if op in COMPARISONS else _CONVERSIONS.get(op, kinds[-1])
    level = max(arg.level for arg in args)
    if op == "block_max":
        return args[0] if level is Level.TENSOR else Node(op, args, kind, Level.BLOCK)
    return Node(op, args, kind, level)


class Column(NamedTuple):
    """One tensor in each row of a launch: the parameter, its gradient or an entry of its state."""

    name: str
    dtype: torch.dtype
    level: Level  # TENSOR: it holds one number


def load(column: Column) -> Node:
    is_number = column.dtype.is_floating_point or column.level is Level.TENSOR  # a count may be an integer
    return Node("load", (), Kind.FLOAT if is_number else Kind.BITS, column.level, column)


def index() -> Node:
    """The low 32 bits of an element's offset in its tensor."""
    return Node("index", (), Kind.BITS, Level.ELEMENT)


def sample(part: int, parts: int) -> Node:
    """The middle element of one of so many equal parts of the first column, or 0 if that is empty."""
    return Node("sample", (), Kind.FLOAT, Level.TENSOR, (2 * part + 1, 2 * parts))


def seed() -> Node:
    """A number of the row's own, for its rounding noise."""
    return Node("seed", (), Kind.BITS, Level.TENSOR)


def number(index: int) -> Node:
    """A hyperparameter, by its index among those of the row's group."""
    return Node("number", (), Kind.FLOAT, Level.TENSOR, index)


def shared(index: int) -> Node:
    """A number that is the same for every row, and that the host may never see."""
    return Node("shared", (), Kind.FLOAT, Level.TENSOR, index)


def ordered(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """What `roots` depend on, arguments first, without looking inside nodes that fail `enter`."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args if enter(node) else ():
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


@dataclass(frozen=True, eq=False)
class Program:
    """A traced step, split into a prologue that runs once a tensor and a body that runs on each element.

    The prologue writes only coefficients. Its scalar results are stored with the tensor's first chunk,
    so a step that is interrupted between the two has changed nothing.
    """

    columns: tuple[Column, ...]  # the first is the gradient
    stores: Mapping[Column, Node]  # a float is rounded to nearest; of an integer, the low bits are stored as they are
    skip: Node | None  # when true, nothing is stored
    dtype: torch.dtype  # of the body's arithmetic

    @cached_property
    def body(self) -> list[Node]:
        """The nodes of the vector loop, and the constants and coefficients that it reads."""
        roots = (node for column, node in self.stores.items() if column.level > Level.TENSOR)
        return ordered(roots, enter=lambda node: node.level > Level.TENSOR)

    @cached_property
    def has_blocks(self) -> bool:
        return any(column.level is Level.BLOCK for column in self.columns)

    @cached_property
    def scalar_stores(self) -> dict[Column, Node]:
        return {column: node for column, node in self.stores.items() if column.level is Level.TENSOR}

    @cached_property
    def coefficients(self) -> dict[Node, int]:
        """What the prologue hands on, each with its index in the row's coefficients."""
        nodes = [node for node in self.body if node.level is Level.TENSOR and node.op != "constant"]
        nodes += self.scalar_stores.values()
        if self.skip is not None:
            nodes.append(self.skip)
        return {node: index for index, node in enumerate(dict.fromkeys(nodes))}

    @cached_property
    def prologue(self) -> list[Node]:
        return ordered(self.coefficients)
