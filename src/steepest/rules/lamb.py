"""Rules that scale each tensor's step to that tensor's norm."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules import checks
from steepest.rules.adam import Moments, adam_direction, adam_moments
from steepest.rules.base import Rule, Slot, Slots, Update, optional
from steepest.rules.sgd import check_momentum, momentum_slots, with_momentum
from steepest.rules.terms import capped
from steepest.trace.graph import Value


@dataclass(frozen=True)
class LAMB(Moments):
    """AdamW, each tensor's step scaled to its norm (You et al., 2020). Not for batches of ordinary size."""

    eps: Value = 1e-6
    weight_decay: Value = 1e-2
    always_adapt: bool = optional(True)

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        new = adam_moments(capped(grad, param.dtype), state, self.betas)
        adams = adam_direction(new, step, self.betas, self.eps)
        return self._trust(param, adams) * adams, new

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        adams = adam_direction(adam_moments(capped(grad, param.dtype), state, self.betas), step, self.betas, self.eps)
        return param * (1 - self.lr * self._trust(param, adams) * self.weight_decay)

    def _trust(self, param: Value, adams: Value) -> Value:
        weight, length = ops.norm(param), ops.norm(adams + self.weight_decay * param)
        trust = ops.where((weight > 0) & (length > 0), weight / ops.where(length > 0, length, 1), 1)
        return trust if self.always_adapt else ops.where(self.weight_decay != 0, trust, 1)


@dataclass(frozen=True)
class LARS(Rule):
    """SGD, each tensor's gradient scaled to its norm (You et al., 2017). Not for batches of ordinary size.

    With `always_adapt=False` a tensor without weight decay is not scaled, as in timm. `trust_clip` gives LARC.
    """

    lr: Value = 1.0
    momentum: Value = 0.0
    dampening: Value = 0.0
    weight_decay: Value = 0.0
    nesterov: bool = False
    trust_coeff: Value = 1e-3
    eps: Value = 1e-8
    trust_clip: bool = False
    always_adapt: bool | None = None
    decoupled_weight_decay = False

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, trust_coeff=self.trust_coeff, eps=self.eps)
        check_momentum(self.momentum, self.dampening, self.nesterov)

    def slots(self) -> dict[str, Slot]:
        return momentum_slots(self.momentum)

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        weight, length = ops.norm(param), ops.norm(grad)
        bound = ops.where(length > 0, length + self.weight_decay * weight + self.eps, 1)
        trust = ops.where((weight > 0) & (length > 0), self.trust_coeff * weight / bound, 1)
        if self.trust_clip:
            trust = ops.where(trust < self.lr, trust / ops.where(self.lr > 0, self.lr, 1), 1)
        if self.always_adapt is False:
            trust = ops.where(self.weight_decay != 0, trust, 1)
        grad = trust * (grad + self.weight_decay * param)
        return with_momentum(grad, state, step, self.momentum, self.dampening, self.nesterov)
