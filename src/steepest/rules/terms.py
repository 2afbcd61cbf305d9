"""Terms that several rules share."""

import torch

from steepest import ops
from steepest.trace.graph import Value


def descent(param: Value, grad: Value, maximize: bool, weight_decay: Value, decoupled: bool = False) -> Value:
    """The gradient to descend along, with the L2 penalty unless the decay is decoupled."""
    grad = -grad if maximize else grad
    return grad if decoupled else grad + weight_decay * param


def decayed(param: Value, lr: Value, weight_decay: Value, decoupled: bool = True, along: Value = None) -> Value:
    """The parameter after decoupled weight decay (Loshchilov and Hutter, 2019).

    `along` is the update that is to be subtracted. With it the decay is cautious (Chen et al., 2025): it spares
    the weights that the update moves away from 0.
    """
    if not decoupled:
        return param
    shrunk = param * (1 - lr * weight_decay)
    return shrunk if along is None else ops.where(ops.sign(param) * along >= 0, shrunk, param)


def cautious(direction: Value, grad: Value) -> Value:
    """The elements of `direction` that have the gradient's sign, scaled up for the others (Liang et al., 2024)."""
    agrees = ops.sign(grad) * direction > 0
    return direction * agrees * (1 / ops.maximum(ops.mean(agrees), 1e-3))


def capped(grad: Value, dtype: torch.dtype) -> Value:
    """`grad`, small enough that 2**31 of its squares have a finite sum. An inf becomes NaN, so it is not hidden."""
    cap = torch.finfo(dtype).max ** 0.375
    below = ops.where(grad > cap, cap, grad)
    return ops.where(below < -cap, -cap, below) + 0 * grad


def mean_square(average: Value, value: Value, decay: Value) -> Value:
    """The moving average of `value` squared, one step on."""
    return decay * average + (1 - decay) * value * value


def is_zero(value: Value) -> bool:
    """Whether a hyperparameter turns its term off. A tensor never does: reading it would wait for its device."""
    return not isinstance(value, torch.Tensor) and bool(value == 0)


def warmed(step: Value, warmup_steps: Value) -> Value:
    """How much of a linear warm-up is over, up to 1."""
    return step / ops.maximum(step, warmup_steps)
