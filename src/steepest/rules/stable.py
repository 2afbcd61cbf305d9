"""Variants of Adam that guard against a second moment that is out of date."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.adam import Moments, adam_slots
from steepest.rules.base import Slot, Slots, Update
from steepest.rules.terms import capped, descent, mean_square
from steepest.trace.graph import Value


def _check_peak(max_lr: Value) -> None:
    checks.require(lambda peak: peak is None or peak > 0, "above 0", max_lr=max_lr)


@dataclass(frozen=True)
class ADOPT(Moments):
    """Adam that divides by the last step's second moment, before the momentum (Taniguchi et al., 2024).

    The first step only measures the gradient. With `max_lr`, a decoupled decay shrinks as `lr` does, once more.
    """

    betas: tuple[Value, Value] = (0.9, 0.9999)
    eps: Value = 1e-6
    clip_exp: Value = 0.333
    decoupled: bool = False
    max_lr: Value = None
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.non_negative(clip_exp=0 if self.clip_exp is None else self.clip_exp)
        _check_peak(self.max_lr)

    def slots(self) -> dict[str, Slot]:
        return adam_slots(self.betas) | {"exp_avg": averages.momentum(self.betas[0])}  # it has been divided

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = descent(param, grad, self.maximize, self.weight_decay, self.decoupled)
        normed = grad / ops.where(step > 1, ops.maximum(ops.sqrt(state["exp_avg_sq"]), self.eps), 1)
        if self.clip_exp is not None:
            limit = ops.maximum(step - 1, 1) ** self.clip_exp
            normed = ops.clamp(normed, -limit, limit)
        momentum = ops.lerp(state["exp_avg"], normed, ops.where(step > 1, 1 - self.betas[0], 0))
        variance = mean_square(state["exp_avg_sq"], grad, ops.where(step > 1, self.betas[1], 0))
        return momentum, {"exp_avg": momentum, "exp_avg_sq": variance}

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        rate = ops.where(step > 1, self.lr if self.max_lr is None else self.lr**2 / self.max_lr, 0)
        return param * (1 - rate * self.weight_decay) if self.decoupled else param


@dataclass(frozen=True)
class StableAdamW(Moments):
    """AdamW with a lower learning rate for a tensor whose gradient outgrows its second moment (Wortsman et al., 2023).

    The moments are kept with their bias corrected. With `max_lr`, the decay at that `lr` is `weight_decay` itself.
    """

    betas: tuple[Value, Value] = (0.9, 0.99)
    eps: Value = 1e-6
    weight_decay: Value = 1e-2
    max_lr: Value = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_peak(self.max_lr)

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        variance, share = self._variance(grad := capped(grad, param.dtype), state, step)
        momentum = ops.lerp(state["exp_avg"], grad, (1 - self.betas[0]) / self._corrections(step)[0])
        return share * momentum / (ops.sqrt(variance) + self.eps), {"exp_avg": momentum, "exp_avg_sq": variance}

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        _, share = self._variance(capped(grad, param.dtype), state, step)
        return param * (1 - share * self.lr / (1 if self.max_lr is None else self.max_lr) * self.weight_decay)

    def _variance(self, grad: Value, state: Slots, step: Value) -> tuple[Value, Value]:
        """The new second moment, and the share of `lr` that the tensor gets."""
        variance = mean_square(state["exp_avg_sq"], grad, 1 - (1 - self.betas[1]) / self._corrections(step)[1])
        excess = ops.mean(grad * grad / ops.maximum(variance, self.eps * self.eps))
        return variance, ops.rsqrt(ops.maximum(excess, 1))
