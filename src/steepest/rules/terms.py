"""Terms that several rules share."""

import torch

from steepest import ops
from steepest.graph import Value


def descent(param: Value, grad: Value, maximize: bool, weight_decay: Value, decoupled: bool = False) -> Value:
    """The gradient to descend along, with the L2 penalty unless the decay is decoupled."""
    grad = -grad if maximize else grad
    return grad if decoupled else grad + weight_decay * param


def decayed(param: Value, lr: Value, weight_decay: Value, decoupled: bool = True) -> Value:
    """The parameter after decoupled weight decay (Loshchilov and Hutter, 2019)."""
    return param * (1 - lr * weight_decay) if decoupled else param


def mean_square(average: Value, value: Value, decay: Value) -> Value:
    """The moving average of `value` squared, one step on."""
    return decay * average + (1 - decay) * value * value


def is_zero(value: Value) -> bool:
    """Whether a hyperparameter turns its term off. A tensor never does: reading it would wait for its device."""
    return not isinstance(value, torch.Tensor) and bool(value == 0)


def warmed(step: Value, warmup_steps: Value) -> Value:
    """How much of a linear warm-up is over, up to 1."""
    return step / ops.maximum(step, warmup_steps)
