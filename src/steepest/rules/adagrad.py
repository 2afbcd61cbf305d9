"""Rules that divide the gradient by the root of its past squares."""

from dataclasses import dataclass

import torch

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update, optional
from steepest.rules.terms import capped, descent, is_matrix, is_vector, is_zero, mean_square
from steepest.trace.graph import Value


@dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad (Duchi et al., 2011)."""

    lr: Value = 1e-2
    lr_decay: Value = 0.0
    weight_decay: Value = 0.0
    initial_accumulator_value: Value = 0.0
    eps: Value = 1e-10
    maximize: bool = False
    eps_root: Value = 0.0
    rowwise: bool = optional(False)
    decoupled_weight_decay = False
    sparse_gradients = "accepted"

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, lr_decay=self.lr_decay, weight_decay=self.weight_decay, eps=self.eps)
        checks.non_negative(initial_accumulator_value=self.initial_accumulator_value, eps_root=self.eps_root)

    def slots(self) -> dict[str, Slot]:
        first = self.initial_accumulator_value
        if not self.rowwise:
            return {"sum": Slot(init=first, holds="squared", narrowest=torch.bfloat16)}
        return {
            "sum": Slot(init=first, holds="squared", reduced=-1, when=is_matrix),
            "vector_sum": Slot(init=first, holds="squared", narrowest=torch.float32, when=is_vector),
        }

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        name = "sum" if "sum" in state else "vector_sum"
        total = state[name] + (ops.mean(grad * grad, -1) if self.rowwise and name == "sum" else grad * grad)
        share = 1 / (1 + (step - 1) * self.lr_decay)
        return share * grad / (ops.sqrt(total + self.eps_root) + self.eps), {name: total}


@dataclass(frozen=True)
class Adadelta(Rule):
    """Adadelta (Zeiler, 2012)."""

    lr: Value = 1.0
    rho: Value = 0.9
    eps: Value = 1e-6
    weight_decay: Value = 0.0
    maximize: bool = False
    decoupled_weight_decay = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay)
        checks.fraction(rho=self.rho)

    def slots(self) -> dict[str, Slot]:
        # The ratio of the two makes the step, which goes back into acc_delta: an error outlasts rho by far.
        slot = Slot(holds="squared", narrowest=torch.float32 if averages.is_above(self.rho, 0.95) else torch.bfloat16)
        return {"square_avg": slot, "acc_delta": slot}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        square_avg = mean_square(state["square_avg"], grad, self.rho)
        delta = ops.sqrt(state["acc_delta"] + self.eps) / ops.sqrt(square_avg + self.eps) * grad
        acc_delta = mean_square(state["acc_delta"], delta, self.rho)
        return delta, {"square_avg": square_avg, "acc_delta": acc_delta}


@dataclass(frozen=True)
class RMSprop(Rule):
    """RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

    lr: Value = 1e-2
    alpha: Value = 0.99
    eps: Value = 1e-8
    weight_decay: Value = 0.0
    momentum: Value = 0.0
    centered: bool = False
    maximize: bool = False
    decoupled_weight_decay = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay, momentum=self.momentum)
        checks.fraction(alpha=self.alpha)

    def slots(self) -> dict[str, Slot]:
        momentum = {} if is_zero(self.momentum) else {"momentum_buffer": averages.momentum(self.momentum)}
        if self.centered:  # the variance is a small difference of these two, which rounding would swamp
            return {"square_avg": Slot(holds="exact")} | momentum | {"grad_avg": Slot(holds="exact")}
        return {"square_avg": averages.magnitude(self.alpha)} | momentum

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, capped(grad, param.dtype) if self.centered else grad, self.maximize, self.weight_decay)
        variance = mean_square(state["square_avg"], grad, self.alpha)
        new = {"square_avg": variance}
        if self.centered:
            mean = new["grad_avg"] = ops.lerp(state["grad_avg"], grad, 1 - self.alpha)
            variance = ops.maximum(variance - mean * mean, 0)  # rounding can take it below 0
        direction = grad / (ops.sqrt(variance) + self.eps)
        if "momentum_buffer" in state:
            direction = new["momentum_buffer"] = self.momentum * state["momentum_buffer"] + direction
        return direction, new
