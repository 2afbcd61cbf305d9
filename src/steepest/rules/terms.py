"""Terms that several rules share."""

import torch

from steepest import ops
from steepest.rules.base import Shape
from steepest.trace.graph import Value


def descent(param: Value, grad: Value, maximize: bool, weight_decay: Value, decoupled: bool = False) -> Value:
    """The gradient to descend along, with the L2 penalty unless the decay is decoupled."""
    grad = -grad if maximize else grad
    return grad if decoupled else grad + weight_decay * param


def capped(grad: Value, dtype: torch.dtype) -> Value:
    """`grad`, small enough that 2**31 of its squares have a finite sum. An inf becomes NaN, so it is not hidden."""
    cap = torch.finfo(dtype).max ** 0.375
    above = ops.where(grad < -cap, -cap, grad)
    return ops.where(above > cap, cap, above) + 0 * grad


def mean_square(average: Value, value: Value, decay: Value) -> Value:
    """The moving average of `value` squared, one step on."""
    return decay * average + (1 - decay) * value * value


def root_mean_square(x: Value) -> Value:
    return ops.norm(x) * ops.rsqrt(ops.maximum(ops.size(x), 1))


def inverse_root(x: Value, dtype: torch.dtype) -> Value:
    """Finite, or a row without gradient would get 0 / 0."""
    return ops.rsqrt(ops.maximum(x, torch.finfo(dtype).tiny))


def factored_scale(row: Value, column: Value, least_mean: Value, dtype: torch.dtype) -> Value:
    """The inverse root of the matrix of rank 1 that has these means (Shazeer and Stern, 2018)."""
    return inverse_root(row / ops.maximum(ops.mean(row, -2), least_mean), dtype) * inverse_root(column, dtype)


def is_matrix(shape: Shape) -> bool:
    """Or a tensor of more dimensions."""
    return len(shape) > 1


def is_vector(shape: Shape) -> bool:
    """Or a scalar."""
    return len(shape) < 2


def is_zero(value: Value) -> bool:
    """Whether a hyperparameter turns its term off. A tensor never does: reading it would wait for its device."""
    return not isinstance(value, torch.Tensor) and bool(value == 0)


def warmed(step: Value, warmup_steps: Value) -> Value:
    """How much of a linear warm-up is over, up to 1."""
    return step / ops.maximum(step, warmup_steps)
