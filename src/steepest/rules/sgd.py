"""Stochastic gradient descent, plain and averaged."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import descent, is_zero
from steepest.trace.graph import Value


def check_momentum(momentum: Value, dampening: Value, nesterov: bool) -> None:
    checks.non_negative(momentum=momentum)
    checks.fraction(dampening=dampening)
    if nesterov:
        checks.require(lambda value: value > 0, "above 0 with nesterov=True", momentum=momentum)
        checks.require(lambda value: value == 0, "0 with nesterov=True", dampening=dampening)


def momentum_slots(momentum: Value) -> dict[str, Slot]:
    return {} if is_zero(momentum) else {"momentum_buffer": averages.momentum(momentum)}


def with_momentum(grad: Value, state: Slots, step: Value, momentum: Value, dampening: Value, nesterov: bool) -> Update:
    """The direction to step in, and the new slots."""
    if "momentum_buffer" not in state:
        return grad, {}
    # The first gradient enters undamped.
    buffer = momentum * state["momentum_buffer"] + ops.where((step > 1) & (momentum != 0), 1 - dampening, 1) * grad
    return grad + momentum * buffer if nesterov else buffer, {"momentum_buffer": buffer}


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013)."""

    lr: Value = 1e-3
    momentum: Value = 0.0
    dampening: Value = 0.0
    weight_decay: Value = 0.0
    nesterov: bool = False
    maximize: bool = False
    decoupled_weight_decay = False
    sparse_gradients = "accepted"

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay)
        check_momentum(self.momentum, self.dampening, self.nesterov)

    def slots(self) -> dict[str, Slot]:
        return momentum_slots(self.momentum)

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        return with_momentum(grad, state, step, self.momentum, self.dampening, self.nesterov)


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
        scalars = {"eta": Slot(init=self.lr, scalar=True), "mu": Slot(init=1.0, scalar=True)}
        return scalars | {"ax": Slot(init=Slot.WEIGHTS, until="step")}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay)
        param = param * (1 - self.lambd * state["eta"]) - state["eta"] * grad
        return param, {
            "eta": self.lr / (1 + self.lambd * self.lr * step) ** self.alpha,
            "mu": 1 / ops.maximum(step - self.t0, 1),
            "ax": ops.lerp(state["ax"], param, state["mu"]),
        }
