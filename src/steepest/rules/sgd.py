"""Stochastic gradient descent, plain and averaged."""

from dataclasses import dataclass

from steepest import ops
from steepest.graph import Value
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import descent, is_zero


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013)."""

    lr: Value = 1e-3
    momentum: Value = 0.0
    dampening: Value = 0.0
    weight_decay: Value = 0.0
    nesterov: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay)
        checks.fraction(dampening=self.dampening)
        if self.nesterov:
            checks.require(lambda value: value > 0, "above 0 with nesterov=True", momentum=self.momentum)
            checks.require(lambda value: value == 0, "0 with nesterov=True", dampening=self.dampening)

    def slots(self) -> dict[str, Slot]:
        return {} if is_zero(self.momentum) else {"momentum_buffer": averages.momentum(self.momentum)}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        if "momentum_buffer" not in state:
            return param - self.lr * grad, {}
        # The first gradient enters undamped.
        buffer = self.momentum * state["momentum_buffer"] + ops.where(step > 1, 1 - self.dampening, 1) * grad
        direction = grad + self.momentum * buffer if self.nesterov else buffer
        return param - self.lr * direction, {"momentum_buffer": buffer}

    def _needs_count(self) -> bool:
        return False  # torch's has none: its buffer, or the lack of one, tells whether this is the first step

    def _takes_sparse(self) -> bool:
        return True

    def _rests_without_gradient(self) -> bool:
        return is_zero(self.momentum) and is_zero(self.weight_decay)


@dataclass(frozen=True)
class ASGD(Rule):
    """Averaged SGD (Polyak and Juditsky, 1992). The average of the weights from step `t0` on is the slot `ax`."""

    lr: Value = 1e-2
    lambd: Value = 1e-4
    alpha: Value = 0.75
    t0: Value = 1e6
    weight_decay: Value = 0.0
    maximize: bool = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, lambd=self.lambd, alpha=self.alpha, t0=self.t0, weight_decay=self.weight_decay)

    def slots(self) -> dict[str, Slot]:
        return {"eta": Slot(init=self.lr, scalar=True), "mu": Slot(init=1.0, scalar=True), "ax": Slot(holds="exact")}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        param = param * (1 - self.lambd * state["eta"]) - state["eta"] * grad
        return param, {
            "eta": self.lr / (1 + self.lambd * self.lr * step) ** self.alpha,
            "mu": 1 / ops.maximum(step - self.t0, 1),
            "ax": ops.lerp(state["ax"], param, state["mu"]),
        }
