"""Schedule-free AdamW."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import mean_square, warmed
from steepest.trace.graph import Value


@dataclass(frozen=True)
class ScheduleFreeAdamW(Rule):
    """Averaging in place of a decaying learning rate (Defazio et al., 2024). Not with BatchNorm, whose statistics lag.

    The parameter is the paper's y, where gradients are taken. The average x is y + (1 - 1 / beta1) * (z - y).
    """

    lr: Value = 2.5e-3
    betas: tuple[Value, Value] = (0.9, 0.999)
    eps: Value = 1e-8
    weight_decay: Value = 0.0
    warmup_steps: Value = 0
    r: Value = 0.0
    weight_lr_power: Value = 2.0

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, eps=self.eps, weight_decay=self.weight_decay, r=self.r)
        checks.non_negative(warmup_steps=self.warmup_steps, weight_lr_power=self.weight_lr_power)
        checks.betas(self.betas)
        checks.require(lambda beta: beta > 0, "above 0, or the average is lost", **{"betas[0]": self.betas[0]})

    def slots(self) -> dict[str, Slot]:
        history = {"lr_max": Slot(scalar=True), "weight_sum": Slot(scalar=True)}
        z = Slot(init=Slot.WEIGHTS, until="lr_max", evaluated_at=1 - 1 / self.betas[0])
        return history | {"z": z, "exp_avg_sq": averages.magnitude(self.betas[1])}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        beta1, beta2 = self.betas
        lr = self.lr * warmed(step, self.warmup_steps)
        lr_max = ops.maximum(state["lr_max"], lr)
        weight = step**self.r * lr_max**self.weight_lr_power
        weight_sum = state["weight_sum"] + weight
        share = weight / ops.where(weight_sum > 0, weight_sum, 1)
        variance = mean_square(state["exp_avg_sq"], grad, beta2)
        direction = grad / (ops.sqrt(variance) * ops.rsqrt(1 - beta2**step) + self.eps) + self.weight_decay * param
        param = ops.lerp(param, state["z"], share) - lr * (1 - beta1 * (1 - share)) * direction
        z = state["z"] - lr * direction
        return param, {"lr_max": lr_max, "weight_sum": weight_sum, "z": z, "exp_avg_sq": variance}
