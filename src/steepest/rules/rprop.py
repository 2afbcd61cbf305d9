"""Resilient backpropagation."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.trace.graph import Value


@dataclass(frozen=True)
class Rprop(Rule):
    """Rprop (Riedmiller and Braun, 1993). `lr` is only the first step size."""

    lr: Value = 1e-2
    etas: tuple[Value, Value] = (0.5, 1.2)
    step_sizes: tuple[Value, Value] = (1e-6, 50)
    maximize: bool = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr)
        checks.require(lambda size: size >= 0, "0 or more", **checks.entries("step_sizes", self.step_sizes, 2))
        checks.require(lambda sizes: sizes[0] <= sizes[1], "in rising order", step_sizes=self.step_sizes)
        checks.entries("etas", self.etas, 2)
        checks.require(lambda etas: 0 < etas[0] < 1 < etas[1], "(a, b) with 0 < a < 1 < b", etas=self.etas)

    def slots(self) -> dict[str, Slot]:
        return {"prev": Slot(holds="signed"), "step_size": Slot(init=self.lr, holds="exact")}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        shrink, grow = self.etas
        grad = -grad if self.maximize else grad
        agreement = ops.sign(grad) * state["prev"]  # grad * prev could underflow
        size = state["step_size"]
        size = ops.where(agreement > 0, grow * size, ops.where(agreement < 0, shrink * size, size))
        size = ops.clamp(size, *self.step_sizes)
        grad = ops.where(agreement < 0, 0, grad)
        return param - ops.sign(grad) * size, {"prev": grad, "step_size": size}
