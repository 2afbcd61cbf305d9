"""What a rule cannot do with its values, and what to write instead."""

from collections.abc import Callable
from typing import NoReturn


class TraceError(TypeError):
    """A rule does something that cannot be compiled."""


class _NoSuchMethod(TraceError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` keeps working."""


class Refusing:
    """The methods of a tensor or a number that a traced value lacks. Each says why."""

    __slots__ = ()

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

    def __getitem__(self, _: object) -> NoReturn:
        raise TraceError(f"a rule cannot index its values, or loop over them. {_instead_of('__getitem__')}")

    def __matmul__(self, _: object) -> NoReturn:
        raise TraceError(f"a rule's values have no @. {_instead_of('matmul')}")

    __rmatmul__ = __matmul__

    def __array_function__(self, func: Callable[..., object], *_: object) -> NoReturn:
        raise TraceError(f"a rule cannot call NumPy's {func.__name__}. {_instead_of(func.__name__)}")

    @classmethod
    def __torch_function__(cls, func: Callable[..., object], *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f"a rule cannot call torch's {func.__name__}, or use a tensor that is not one of its fields. "
            + _instead_of(func.__name__)
        )


_OPS = ("abs", "amax", "atan2", "clamp", "exp", "lerp", "log", "maximum", "mean", "minimum", "norm", "pow", "rsqrt")
_OPS_BY_NAME = {
    name: name for name in (*_OPS, "cos", "floor", "sign", "sin", "size", "sqrt", "sum", "tanh", "where")
} | {
    "absolute": "abs",
    "arctan2": "atan2",
    "clip": "clamp",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
    "max": "amax",
    "randn_like": "normal",
    "rand_like": "uniform",
    "numel": "size",
    "shape": "size",
    "linalg_norm": "norm",
    "linalg_vector_norm": "norm",
}


def _instead_of(name: str) -> str:
    if function := _OPS_BY_NAME.get(name.rstrip("_")):
        return f"Write ops.{function}(...), from steepest.ops"
    return "Use Python's operators and the functions of steepest.ops, or move it into a function marked @ops.whole"
