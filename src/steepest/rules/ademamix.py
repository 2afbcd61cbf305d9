"""AdEMAMix."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import mean_square, warmed
from steepest.trace.graph import Value


@dataclass(frozen=True)
class AdEMAMix(Rule):
    """AdamW with a second, much slower momentum (Pagliardini et al., 2024). Not for runs too short to fill it."""

    lr: Value = 1e-3
    betas: tuple[Value, Value, Value] = (0.9, 0.999, 0.9999)
    alpha: Value = 2.0
    beta3_warmup: Value = None
    alpha_warmup: Value = None
    eps: Value = 1e-8
    weight_decay: Value = 0.0

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, alpha=self.alpha, eps=self.eps, weight_decay=self.weight_decay)
        checks.non_negative(beta3_warmup=self.beta3_warmup or 0, alpha_warmup=self.alpha_warmup or 0)
        checks.betas(self.betas, 3)

    def slots(self) -> dict[str, Slot]:
        fast, slow = averages.momentum(self.betas[0], "exp_avg_sq"), averages.momentum(self.betas[2])
        return {"exp_avg_fast": fast, "exp_avg_slow": slow, "exp_avg_sq": averages.magnitude(self.betas[1])}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        beta1, beta2, beta3 = self.betas
        if self.beta3_warmup is not None:  # its half-life grows in a line, from that of beta1
            start, end = (1 / ops.log(ops.maximum(beta, 1e-30)) for beta in (beta1, beta3))
            beta3 = ops.exp(1 / ops.lerp(start, end, warmed(step, self.beta3_warmup)))
        alpha = self.alpha if self.alpha_warmup is None else self.alpha * warmed(step, self.alpha_warmup)
        fast = ops.lerp(state["exp_avg_fast"], grad, 1 - beta1)
        slow = ops.lerp(state["exp_avg_slow"], grad, 1 - beta3)
        variance = mean_square(state["exp_avg_sq"], grad, beta2)
        denominator = ops.sqrt(variance) * ops.rsqrt(1 - beta2**step) + self.eps
        direction = (1 / (1 - beta1**step) * fast + alpha * slow) / denominator
        return direction, {"exp_avg_fast": fast, "exp_avg_slow": slow, "exp_avg_sq": variance}
