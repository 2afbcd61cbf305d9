"""Wrappers that change the step of any rule. Each is written in the public language of rules."""

from dataclasses import dataclass

from steepest import ops
from steepest.ops import Value
from steepest.rules import Inner, Slot, Wrapper, checks
from steepest.rules.base import Slots, Update
from steepest.rules.cautious import Cautious, CautiousDecay
from steepest.rules.terms import is_matrix

__all__ = ["Cautious", "CautiousDecay", "Hyperball", "Langevin", "Lookahead", "Mars", "ScheduleFree"]


@dataclass(frozen=True)
class Lookahead(Wrapper):
    """Every `k` steps, the weights go back to `alpha` of the way that they have come (Zhang et al., 2019)."""

    k: int = 6
    alpha: float = 0.5

    def __post_init__(self) -> None:
        checks.count(k=self.k)
        checks.fraction(alpha=self.alpha)

    def slots(self) -> dict[str, Slot]:
        return {"slow": Slot(init=Slot.WEIGHTS)}

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        fast = inner.update(param, grad)
        is_due = step % self.k == 0
        slow = ops.where(is_due, ops.lerp(state["slow"], fast, self.alpha), state["slow"])
        return ops.where(is_due, slow, fast), {"slow": slow}


@dataclass(frozen=True)
class Hyperball(Wrapper):
    """A matrix moves by `lr` times its norm, and is scaled back to that norm, with no decay (Wen et al., 2025).

    Vectors and matrices of zeros take the plain step.
    """

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        direction, plain = inner.direction(param, grad), inner.update(param, grad)
        if param.ndim < 2:
            return plain, {}
        radius = ops.norm(param)
        moved = param - _ratio(inner.rule.lr * radius, ops.norm(direction)) * direction
        return ops.where(radius > 0, _ratio(radius, ops.norm(moved)) * moved, plain), {}


@dataclass(frozen=True)
class Mars(Wrapper):
    """Corrects a matrix's gradient by its last change, and clips it to the norm 1 (Yuan et al., 2024)."""

    gamma: float = 0.025

    def __post_init__(self) -> None:
        checks.non_negative(gamma=self.gamma)

    def slots(self) -> dict[str, Slot]:
        return {"last_grad": Slot(holds="signed", when=is_matrix)}

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        return inner.update(param, self._corrected(inner, grad, state, step)), dict.fromkeys(state, grad)

    def direction(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        return inner.direction(param, self._corrected(inner, grad, state, step)), dict.fromkeys(state, grad)

    def _corrected(self, inner: Inner, grad: Value, state: Slots, step: Value) -> Value:
        beta = _momentum_of(inner)
        if not state:
            return grad
        grad = grad + ops.where(step > 1, self.gamma * beta / (1 - beta), 0) * (grad - state["last_grad"])
        return 1 / ops.maximum(ops.norm(grad), 1) * grad


@dataclass(frozen=True)
class ScheduleFree(Wrapper):
    """Averaging in place of a schedule (Defazio et al., 2024). The optimizer gains `train()` and `eval()`.

    The rule steps the paper's z. The parameter is its y, where gradients are taken.
    """

    momentum: float = 0.9

    def __post_init__(self) -> None:
        checks.require(lambda momentum: 0 < momentum <= 1, "above 0 and at most 1", momentum=self.momentum)

    def slots(self) -> dict[str, Slot]:
        z = Slot(init=Slot.WEIGHTS, until="lr_max", evaluated_at=1 - 1 / self.momentum)
        return {"z": z, "lr_max": Slot(scalar=True), "weight_sum": Slot(scalar=True)}

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        z = inner.update(state["z"], grad)
        estimate = inner.state["d"] if hasattr(inner.rule, "d_coef") else 1  # Prodigy's rate is lr times that
        lr_max = ops.maximum(state["lr_max"], getattr(inner.rule, "lr", 1) * estimate)
        weight_sum = state["weight_sum"] + lr_max**2
        share = _ratio(lr_max**2, weight_sum)
        param = ops.lerp(param, state["z"], share) + (1 - self.momentum * (1 - share)) * (z - state["z"])
        return param, {"z": z, "lr_max": lr_max, "weight_sum": weight_sum}


@dataclass(frozen=True)
class Langevin(Wrapper):
    """Adds noise of the variance `2 * lr * temperature`. Over SGD it samples (Welling and Teh, 2011)."""

    temperature: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        checks.non_negative(temperature=self.temperature)
        checks.require(lambda seed: seed % 1 == 0, "a whole number", seed=self.seed)

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        if not hasattr(inner.rule, "lr"):
            raise inner.refusal("has no field lr")
        return inner.update(param, grad) + ops.sqrt(2 * inner.rule.lr * self.temperature) * ops.normal(self.seed), {}


def _ratio(a: Value, b: Value) -> Value:
    """Finite, and with a finite derivative, where both are 0."""
    return a / ops.where(b > 0, b, 1)


def _momentum_of(inner: Inner) -> Value:
    rule = inner.rule
    if not getattr(rule, "use_muon", True):
        return (rule.betas or rule.adamw_betas)[0]
    for beta in (getattr(rule, "momentum", None), getattr(rule, "beta1", None), *(getattr(rule, "betas", None) or ())):
        if beta is not None:
            return beta
    raise inner.refusal("has no momentum: no field momentum, beta1 or betas")
