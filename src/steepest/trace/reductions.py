"""Reductions of traced values and of tensors, from which `ops` makes its own."""

import math
from collections.abc import Sequence

import torch

from steepest.tensors.devices import widest_float
from steepest.trace import graph
from steepest.trace.graph import AXES, Kind, Level, Node, Value
from steepest.trace.refusals import TraceError


def has_one(x: Value, dim: int | None) -> bool:
    """Whether `x` has just one value along `dim`, so that there is nothing to reduce."""
    if dim is not None and dim not in AXES:
        raise TraceError(f"dim must be -1, -2 or None, got {dim!r}: for another, write a function marked @ops.whole")
    if not isinstance(x, Node):
        shape = getattr(x, "shape", ())
        return not shape or (dim is not None and (len(shape) < -dim or shape[dim] == 1))
    if dim is None or x.level is Level.TENSOR:
        return x.level is Level.TENSOR
    return graph.active().ask(lambda shape: bool(length(shape, dim) == 1)) or not x.level & AXES[dim]


def length(shape: Sequence[int], dim: int) -> int:
    """Of a parameter along `dim`."""
    if len(shape) < -dim:
        raise TraceError(
            f"a rule uses dim={dim} of a parameter of the shape {tuple(shape)}. Treat such parameters apart, with "
            "`if param.ndim < 2` in update() and Slot(when=...) in slots(), or give them another optimizer"
        )
    return shape[dim]


def as_number(x: Value) -> Value:
    """A condition as 1 or 0."""
    if isinstance(x, Node):
        return graph.lift(x, Kind.FLOAT)
    if isinstance(x, torch.Tensor) and not x.is_floating_point():
        return x.to(widest_float(x.device))
    return x


def reduced(kind: str, x: Value, dim: int | None) -> Value:
    """The `"sum"`, the sum of the `"squares"` or the `"max"`, in float64."""
    if isinstance(x, Node):
        x = as_number(x)
        result = graph.node("reduce", (x,), Kind.FLOAT, x.level.without(dim), (kind, dim))
        graph.active().reductions.append(result)
        return result
    wide, along = widest_float(x.device), {} if dim is None else {"dim": dim, "keepdim": True}
    x = x if x.is_floating_point() or kind == "sum" else as_number(x)
    if kind == "sum":
        return x.sum(**along, dtype=wide)
    if kind == "max":
        return x.amax(**along).to(wide) if x.numel() else x.sum(**along, dtype=wide) - math.inf
    if torch.is_grad_enabled():  # a norm has no second derivative at 0
        return x.to(wide).square().sum(**along)
    return torch.linalg.vector_norm(x, **along, dtype=wide).square()


def total(x: Value) -> Value:
    if graph.is_tracing():
        totals = graph.active().totals
        totals.append(Node("total", (graph.lift(x, Kind.FLOAT),), Kind.FLOAT, Level.TENSOR, len(totals)))
        return totals[-1]
    return reduced("sum", x, None) if isinstance(x, torch.Tensor) else x


def size(x: Value, dim: int | None) -> Value:
    if has_one(x, dim):
        return 1
    if not isinstance(x, Node):
        count = x.numel() if dim is None else x.shape[dim]
        return x.new_zeros((), dtype=widest_float(x.device)) if count == 0 else count  # Python's 1 / 0 raises
    axes = as_number(x).level if dim is None else AXES[dim]
    return graph.node("size", (), Kind.FLOAT, Level.TENSOR, int(axes))
