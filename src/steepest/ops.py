"""The functions that a rule may use beside Python's operators. Each takes tensors, traced values and numbers."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import torch

from steepest import internals as _internals
from steepest.tensors import derivatives as _derivatives
from steepest.tensors import devices as _devices
from steepest.trace import graph as _graph
from steepest.trace import noise as _noise
from steepest.trace import reductions as _reductions
from steepest.trace.graph import Value
from steepest.trace.refusals import TraceError as _TraceError
from steepest.trace.whole import Whole as _Whole
from steepest.trace.whole import is_running as _is_in_whole_function

__all__ = [
    "Value",
    "abs",
    "amax",
    "atan2",
    "clamp",
    "cos",
    "exp",
    "floor",
    "lerp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "normal",
    "pow",
    "rsqrt",
    "sampled",
    "sign",
    "sin",
    "size",
    "sqrt",
    "sum",
    "tanh",
    "total",
    "uniform",
    "where",
    "whole",
]

_Dim = Literal[-1, -2] | None
_Function = Callable[..., Any]
_Like = Callable[..., Any] | None


def _traced(*values: Value) -> bool:
    return any(isinstance(value, _graph.Node) for value in values)


def _tensors(*values: Value, beside: Value = None) -> list[torch.Tensor]:
    """`values` in one dtype, on one device. As in a kernel, scalars are float64 until they meet elements."""
    given = [value for value in (*values, beside) if isinstance(value, torch.Tensor)]
    device = next((tensor.device for tensor in given if tensor.device.type != "cpu"), torch.device("cpu"))
    elements = (tensor.dtype for tensor in given if tensor.ndim and tensor.is_floating_point())
    dtype = next(elements, _devices.widest_float(device))
    return [
        value.to(device, dtype, non_blocking=_devices.takes_at_once(device))
        if isinstance(value, torch.Tensor)
        else torch.full((), value, dtype=dtype, device=device)
        for value in values
    ]


def _eager(on_tensors: Callable[..., torch.Tensor], *values: Value) -> Value:
    numbers_only = not any(isinstance(value, torch.Tensor) for value in values)
    if numbers_only and _graph.is_tracing():  # a constant of the trace, even among torch.compile's fake tensors
        with _internals.without_modes():
            return on_tensors(*_tensors(*values)).item()
    result = on_tensors(*_tensors(*values))
    return result.item() if numbers_only and not torch.compiler.is_compiling() else result


def _call(op: str, on_tensors: Callable[..., torch.Tensor], *values: Value) -> Value:
    return _graph.apply(op, *values) if _traced(*values) else _eager(on_tensors, *values)


def sqrt(x: Value) -> Value:
    """The square root. Its derivative at 0 is taken as 0, so a zero gradient does not poison a meta-gradient."""
    return _call("sqrt", _derivatives.sqrt, x)


def rsqrt(x: Value) -> Value:
    """1 / sqrt(x)."""
    return _eager(torch.rsqrt, x) if isinstance(x, (int, float)) else 1 / sqrt(x)


def abs(x: Value) -> Value:
    """The absolute value."""
    return builtins.abs(x)


def sign(x: Value) -> Value:
    """-1, 0 or 1. Like `torch.sign`, it gives 0 for NaN."""
    return (x > 0) - (x < 0) if _traced(x) else _eager(torch.sign, x)


def exp(x: Value) -> Value:
    """e to the power of `x`."""
    return _call("exp", torch.exp, x)


def log(x: Value) -> Value:
    """The natural logarithm."""
    return _call("log", torch.log, x)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return _call("tanh", torch.tanh, x)


def floor(x: Value) -> Value:
    """The largest whole number that is not above `x`."""
    return _call("floor", torch.floor, x)


def cos(x: Value) -> Value:
    """The cosine of an angle in radians."""
    return _call("cos", torch.cos, x)


def sin(x: Value) -> Value:
    """The sine of an angle in radians."""
    return _call("sin", torch.sin, x)


def uniform(seed: Value = 0) -> Value:
    """For each element and step its own random number, at least 0 and below 1.

    It follows from `seed`, the step, the parameter's index in the optimizer and the element's in the whole parameter.
    So two calls with one seed give the same numbers, whatever the threads, back end, layout or sharding.
    """
    return _noise.drawn(seed, 0, 24) * 2.0**-24


def normal(seed: Value = 0) -> Value:
    """As `uniform`, but normally distributed with the mean 0 and the variance 1 (Box and Muller, 1958)."""
    radius = sqrt(-2 * log((_noise.drawn(seed, 1, 23) + 0.5) * 2.0**-23))
    return radius * cos(_noise.drawn(seed, 2, 24) * (2.0**-23 * math.pi))


def sampled() -> Value:
    """Whether an element is one of those for which a slot with `every` has a value. Without such a slot, all are."""
    return _graph.sampled(every) if _graph.is_tracing() and (every := _graph.active().every) > 1 else True


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y). Its derivative at the origin is taken as 0."""
    return _call("atan2", _derivatives.atan2, y, x)


def pow(base: Value, exponent: Value) -> Value:
    """`base ** exponent`; NaN for a negative base and a fractional exponent. The power 0.5 is `sqrt`."""
    if isinstance(exponent, float) and exponent == 0.5:
        return sqrt(base)
    numbers_only = isinstance(base, (int, float)) and isinstance(exponent, (int, float))
    return _eager(torch.pow, base, exponent) if numbers_only else base**exponent  # Python's may raise or be complex


def minimum(a: Value, b: Value) -> Value:
    """The smaller of the two; NaN if either is."""
    return where((a < b) | (a != a), a, b) if _traced(a, b) else _eager(torch.minimum, a, b)


def maximum(a: Value, b: Value) -> Value:
    """The larger of the two; NaN if either is."""
    return where((a > b) | (a != a), a, b) if _traced(a, b) else _eager(torch.maximum, a, b)


def clamp(x: Value, min: Value = None, max: Value = None) -> Value:
    """`x`, kept between the bounds that are given."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def lerp(start: Value, end: Value, weight: Value) -> Value:
    """start + weight * (end - start), exact at both ends."""
    if not _traced(start, end, weight):
        return _eager(torch.lerp, start, end, weight)
    near_start = weight < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


def where(condition: Value, a: Value, b: Value) -> Value:
    """`a` where `condition` holds, else `b`. Both are computed, and both must be finite for a finite derivative."""
    if isinstance(condition, int):  # `~` turns False into -1, and True into -2
        chosen, other = (a, b) if condition in (True, -1) else (b, a)
        if isinstance(other, torch.Tensor) and other.ndim and getattr(chosen, "shape", ()) != other.shape:
            return torch.broadcast_tensors(*_tensors(chosen, other))[0]  # a sum of it counts every element
        return chosen
    if _traced(condition, a, b):
        return _graph.apply("where", condition, a, b)
    return torch.where(condition, *_tensors(a, b, beside=condition))


def _like(x: Value, result: Value) -> Value:
    """A row's or column's value in the dtype of the elements that it is to meet."""
    is_elements = isinstance(result, torch.Tensor) and result.ndim and x.is_floating_point()
    return result.to(x.dtype) if is_elements else result


def sum(x: Value, dim: _Dim = None) -> Value:
    """The sum over the whole parameter, however it is sharded; or along `dim`, which is kept with the length 1.

    It is added up in float64. A condition counts as 1 or 0.
    """
    return _reductions.as_number(x) if _reductions.has_one(x, dim) else _like(x, _reductions.reduced("sum", x, dim))


def mean(x: Value, dim: _Dim = None) -> Value:
    """The mean, with `dim` as in `sum`. That of no elements is 0."""
    if _reductions.has_one(x, dim):
        return _reductions.as_number(x)
    count = size(x, dim)
    return _like(x, _reductions.reduced("sum", x, dim) / where(count > 0, count, 1))


def amax(x: Value, dim: _Dim = None) -> Value:
    """The largest value, with `dim` as in `sum`. NaN wins, and that of no elements is -inf."""
    return _reductions.as_number(x) if _reductions.has_one(x, dim) else _like(x, _reductions.reduced("max", x, dim))


def norm(x: Value, dim: _Dim = None) -> Value:
    """The L2 norm, with `dim` as in `sum`. The squares are float64, so those of a float32 cannot overflow."""
    if _reductions.has_one(x, dim):
        return abs(_reductions.as_number(x))
    return _like(x, sqrt(_reductions.reduced("squares", x, dim)))


def total(x: Value) -> Value:
    """`sum(x)`, added up over all the parameters that this step takes, on all ranks."""
    if _is_in_whole_function():
        raise _TraceError("an @ops.whole function sees one parameter: take ops.total in update(), and pass it in")
    return _reductions.total(x)


def size(x: Value, dim: _Dim = None) -> Value:
    """How many values `x` has for the whole parameter, or along `dim`. In a kernel it is known only at run time."""
    return _reductions.size(x, dim)


@overload
def whole(
    function: _Function, /, *, batched: bool = False, matrixwise: bool = False, like: _Like = None
) -> _Function: ...


@overload
def whole(
    *, batched: bool = False, matrixwise: bool = False, like: _Like = None
) -> Callable[[_Function], _Function]: ...


def whole(
    function: _Function | None = None, /, *, batched: bool = False, matrixwise: bool = False, like: _Like = None
) -> _Function:
    """Mark a pure function in torch operations, so that a rule can call it. It gets whole tensors, never shards.

    Its arguments and results may be nested in tuples, lists and dicts. To learn the shapes of its results, the
    optimizer first calls it once for each shape of parameter, on stand-ins.

    Args:
        batched: Every argument and result but for 0-d tensors has a further, first dimension, along which lie
            parameters of one shape.
        matrixwise: It treats each matrix of the last two dimensions by itself. So it may be given only some of
            them, and shards that hold whole matrices stay where they are.
        like: From its arguments to those whose shapes its results have. That spares the call for each further shape.
    """
    if function is None:
        return functools.partial(whole, batched=batched, matrixwise=matrixwise, like=like)
    marked = _Whole(function, batched, matrixwise, like)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return marked(*args, **kwargs)

    return call
