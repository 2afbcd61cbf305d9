"""Lion."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Slot, Slots, Update
from steepest.rules.wrapped import CautiousKeywords
from steepest.trace.graph import Value


@dataclass(frozen=True)
class Lion(CautiousKeywords):
    """The sign of a momentum (Chen et al., 2023). Not for small batches, whose noise the sign amplifies."""

    lr: Value = 1e-4
    betas: tuple[Value, Value] = (0.9, 0.99)
    weight_decay: Value = 0.0

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay)
        checks.betas(self.betas)

    def slots(self) -> dict[str, Slot]:
        return {"exp_avg": averages.momentum(self.betas[1], int8_limit=0.99)}  # no divisor adds its own noise

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        direction = ops.sign(ops.lerp(grad, state["exp_avg"], self.betas[0]))
        return direction, {"exp_avg": ops.lerp(grad, state["exp_avg"], self.betas[1])}
