"""The tracer: values that record what is done to them."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from steepest.tensors import pytrees
from steepest.trace.refusals import Refusing, TraceError

Value: TypeAlias = Any
"""A tensor, a traced `Node` or a number. One formula serves all three."""


BLOCK = 256
NIBBLES: torch.dtype = torch.uint4  # type: ignore[attr-defined]
"""The dtype of a buffer that has two elements in each byte of a flat uint8 tensor, the first in the low half."""
_T = TypeVar("_T")


class Level(enum.IntEnum):
    """Along which of a parameter's axes a value varies, and so where it is computed.

    The bits are the leading dimensions (1), the dimension -2 (2) and the dimension -1 (4). So `|` gives the level of
    a result: a row's value times a column's is an element's.
    """

    TENSOR = 0  # one number, in the prologue, in float64
    MATRIX = 1
    ROW = 3
    COLUMN = 5
    BLOCK = 6  # one for each run of BLOCK elements, which takes no notice of rows
    ELEMENT = 7
    OPAQUE = 8  # a tensor whose shape does not follow from the parameter's

    def without(self, dim: int | None) -> Level:
        """That of a reduction over `dim`, or over everything."""
        return Level.TENSOR if dim is None else Level(self & ~AXES[dim])

    def shape(self, full: Sequence[int]) -> tuple[int, ...]:
        """For a parameter of the shape `full`."""
        kept = [size if self & AXES.get(dim, 1) else 1 for dim, size in enumerate(full, -len(full))]
        return () if self is Level.TENSOR else tuple(kept)


AXES = {-1: 4, -2: 2}
"""The bit in a level of each dimension that can be reduced by itself."""


class Kind(enum.Enum):
    FLOAT = enum.auto()
    BOOL = enum.auto()
    BITS = enum.auto()  # a 32-bit integer that wraps around


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LOGIC = ("and", "or", "xor")
_CONVERSIONS = {"to_bits": Kind.BITS, "to_int": Kind.BITS, "from_bits": Kind.FLOAT, "to_float": Kind.FLOAT}


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Value], Node]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Node(Refusing):
    """One operation of a traced graph. A leaf has no `args`; `detail` says which input or constant it is."""

    __slots__ = ("args", "detail", "kind", "level", "op")

    def __init__(self, op: str, args: tuple[Node, ...], kind: Kind, level: Level, detail: Any = None) -> None:
        self.op, self.args, self.kind, self.level, self.detail = op, args, kind, level, detail

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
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

    @property
    def ndim(self) -> int:
        return 0 if self.level is Level.TENSOR else active().ask(len)

    @property
    def dtype(self) -> torch.dtype:
        """Of the arithmetic."""
        if self.kind is Kind.BOOL:
            return torch.bool
        return torch.float64 if self.level is Level.TENSOR else active().dtype

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Value, **_: object) -> Node:
        name = ufunc.__name__
        if method != "__call__" or name not in _NUMPY_OPERATORS:
            self.__array_function__(ufunc)
        # This is how a NumPy scalar on the left of an operator arrives.
        return apply(_NUMPY_OPERATORS[name], *[x.item() if getattr(x, "shape", None) == () else x for x in values])


_CHEAP_POWERS: dict[float, Callable[[Node], Node]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / apply("sqrt", x),
    0.5: lambda x: apply("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) ** 2,
}


_NUMPY_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "remainder": "mod",
    "floor_divide": "floordiv",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}


class Trace:
    """One call of a rule on traced values.

    Args:
        shape: Of the whole parameter.
        dtype: Of the arithmetic.
        trial: From a call of an `ops.whole` function to what that returns for this shape.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, trial: Callable[[Node], Any]) -> None:
        self._shape, self.dtype, self.trial = shape, dtype, trial
        self.answers: list[Hashable] = []  # the graph is the same for every shape that gives the same ones
        self.nodes: dict[Hashable, Node] = {}
        self.reductions: list[Node] = []
        self.totals: list[Node] = []
        self.calls: list[Node] = []
        self.results: dict[Hashable, tuple[Any, Any]] = {}  # for `once`, each after the arguments that its key names
        self.step: Value = None  # the count that the rule is given
        self.every = 1  # that of its slots which have one

    def ask(self, question: Callable[[tuple[int, ...]], _T]) -> _T:
        """The only way to the parameter's shape."""
        answer = question(self._shape)
        self.answers.append(answer)
        return answer


_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def with_value(variable: ContextVar[Any], value: object, work: Callable[[], _T]) -> _T:
    """Call `work` in a context of its own, so that no interrupt can leave the value behind."""
    context = copy_context()
    context.run(variable.set, value)
    return context.run(work)


def within(trace: Trace | None, work: Callable[[], _T]) -> _T:
    """Call `work` as part of `trace`, or of none."""
    return with_value(_active, trace, work)


def is_tracing() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _active.get() is not None


def active() -> Trace:
    if (trace := _active.get()) is None:
        raise TraceError(
            "one of a rule's values was used after its update() had returned: "
            "pass it to the @ops.whole function as an argument"
        )
    return trace


def node(op: str, args: tuple[Node, ...], kind: Kind, level: Level, detail: Hashable = None) -> Node:
    """Within a trace, identical nodes are one object."""
    if (trace := _active.get()) is None:
        return Node(op, args, kind, level, detail)
    key = op, *map(id, args), kind, level, repr(detail)  # 0.0 equals -0.0, and their texts differ
    if key not in trace.nodes:
        trace.nodes[key] = Node(op, args, kind, level, detail)
    return trace.nodes[key]


def once(function: Callable[..., _T], *args: Any) -> _T:
    """Within a trace, a function that is given the same values again is not called again."""
    if (trace := _active.get()) is None:
        return function(*args)
    leaves = pytrees.leaves(args)
    if (key := (function, *map(type, args), *map(id, leaves))) not in trace.results:
        trace.results[key] = leaves, function(*args)
    found: _T = trace.results[key][1]
    return found


_PYTHON_TYPES: dict[Kind, Callable[[Any], object]] = {Kind.FLOAT: float, Kind.BOOL: bool, Kind.BITS: int}


def lift(value: Value, kind: Kind) -> Node:
    """`value` as a node of `kind`. A condition used as a number is 1 or 0."""
    if not isinstance(value, Node):
        if not isinstance(value, numbers.Real):
            raise TraceError(f"a rule computes with its arguments, its fields and numbers; got {type(value).__name__}")
        return node("constant", (), kind, Level.TENSOR, _PYTHON_TYPES[kind](value))
    if value.level is Level.OPAQUE:
        raise TraceError(
            "a rule computes with a tensor whose shape does not follow from the parameter's: a slot with shape=, or "
            "the result of an @ops.whole function. Move that arithmetic into such a function, or have the function "
            "return one number, the parameter's shape, or that of a reduction over dim -1 or -2 with keepdim=True"
        )
    if value.kind is kind:
        return value
    if value.kind is Kind.BOOL:
        return apply("where", value, 1, 0)
    raise TraceError("a condition must be a comparison, such as x != 0, not a number")


def apply(op: str, *values: Value) -> Node:
    """Record `op` on `values`, of which some may be plain numbers."""
    if op in ("mod", "floordiv"):
        return _divided(*(lift(value, Kind.FLOAT) for value in values))[op == "mod"]
    integers = any(isinstance(value, Node) and value.kind is Kind.BITS for value in values)
    kinds = [Kind.BITS if integers else Kind.BOOL if op in _LOGIC else Kind.FLOAT] * len(values)
    if op == "where":
        kinds[0] = Kind.BOOL
    args = tuple(map(lift, values, kinds))
    kind = Kind.BOOL if op in COMPARISONS else _CONVERSIONS.get(op, kinds[-1])
    level = Level(functools.reduce(operator.or_, [arg.level for arg in args]))
    if op == "block_max":
        return args[0] if level is Level.TENSOR else node(op, args, kind, Level.BLOCK)
    return node(op, args, kind, level)


def _divided(a: Node, b: Node) -> tuple[Node, Node]:
    """As Python's `divmod`, from C's exact remainder, which has the sign of `a`."""
    rest = apply("fmod", a, b)
    is_over = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b - is_over
    whole = apply("floor", quotient)
    return apply("where", b == 0, a / b, whole + (quotient - whole > 0.5)), apply("where", is_over, rest + b, rest)


def scaled(x: Value, factor: Value) -> Value:
    """`factor * x`. Where `x` begins with a factor for the whole tensor, the elements take both in one product."""
    if not (isinstance(x, Node) and _has_factor(x)):
        return factor * x
    first, second = x.args
    return apply(x.op, factor * first if first.level is Level.TENSOR else scaled(first, factor), second)


def _has_factor(x: Node) -> bool:
    is_product = x.op in ("mul", "div") and x.level is not Level.TENSOR
    return is_product and (x.args[0].level is Level.TENSOR or _has_factor(x.args[0]))


class Buffer(NamedTuple):
    """A tensor that a pass reads or writes for each parameter: itself, its gradient, its state or scratch memory."""

    name: str
    dtype: torch.dtype
    level: Level  # TENSOR: it holds one number
    every: int = 1  # above 1: it has one value for each run of so many elements, that of the one that is `sampled`


def load(buffer: Buffer, level: Level | None = None) -> Node:
    is_number = buffer.dtype.is_floating_point or buffer.level is Level.TENSOR  # a count may be an integer
    return node("load", (), Kind.FLOAT if is_number else Kind.BITS, level or buffer.level, buffer)


def index() -> Node:
    """The low 32 bits of an element's offset in its tensor."""
    return node("index", (), Kind.BITS, Level.ELEMENT)


def position() -> Node:
    """An element's place in the whole parameter, in row-major order."""
    return node("position", (), Kind.BITS, Level.ELEMENT)


def sampled(every: int) -> Node:
    """Whether an element's place is a multiple of `every`, as if this rank's part lay in one run in the parameter."""
    place = index() + node("place", (), Kind.BITS, Level.TENSOR, 0)
    return apply("to_float", place - apply("udiv", place, every) * every) == 0


def size_along(axes: int, shape: Sequence[int]) -> int:
    """The value of a node `"size"`, whose detail is some of a level's bits."""
    return math.prod(length for dim, length in enumerate(shape, -len(shape)) if axes & AXES.get(dim, 1))


def sample(part: int, parts: int) -> Node:
    """The middle element of one of so many equal parts of the gradient, or 0 if that is empty."""
    return Node("sample", (), Kind.FLOAT, Level.TENSOR, (2 * part + 1, 2 * parts))


def seed() -> Node:
    """A number of the parameter's own, for its noise."""
    return node("seed", (), Kind.BITS, Level.TENSOR)


def hyperparameter(index: int) -> Node:
    """A hyperparameter, by its index among those of its group."""
    return Node("hyperparameter", (), Kind.FLOAT, Level.TENSOR, index)


def shared(index: int) -> Node:
    """A number that is the same for every parameter, and that the host may never see."""
    return node("shared", (), Kind.FLOAT, Level.TENSOR, index)


def own_norm() -> Node:
    """The L2 norm of the parameter's whole gradient."""
    return node("norm", (), Kind.FLOAT, Level.TENSOR)


def ordered(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """What `roots` depend on, arguments first, without looking inside nodes that fail `enter`."""
    seen: dict[Node, None] = {}

    def visit(each: Node) -> None:
        if each not in seen:
            for arg in each.args if enter(each) else ():
                visit(arg)
            seen[each] = None

    for root in roots:
        visit(root)
    return list(seen)
