"""The two cautious wrappers."""

from dataclasses import dataclass

from steepest import ops
from steepest.rules.base import Slots, Update
from steepest.rules.wrapper import Inner, Wrapper
from steepest.trace.graph import Value


@dataclass(frozen=True)
class Cautious(Wrapper):
    """Drops the direction's elements that lack the gradient's sign, and scales up the rest (Liang et al., 2024)."""

    def direction(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        direction = inner.direction(param, grad)
        if inner.decayed(param) is param and hasattr(inner.rule, "weight_decay"):  # a penalty is part of the loss
            grad = grad + inner.rule.weight_decay * param
        agrees = ops.sign(grad) * direction > 0
        return 1 / ops.maximum(ops.mean(agrees), 1e-3) * (direction * agrees), {}


@dataclass(frozen=True)
class CautiousDecay(Wrapper):
    """Does not decay the weights that the direction moves away from 0 (Chen et al., 2025)."""

    def direction(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        return inner.direction(param, grad), {}

    def decayed(self, inner: Inner, param: Value, direction: Value) -> Value:
        if (shrunk := inner.decayed(param)) is param:
            raise inner.refusal("has no decoupled weight decay")
        return ops.where(ops.sign(param) * direction >= 0, shrunk, param)


BY_KEYWORD: dict[str, type[Wrapper]] = {"caution": Cautious, "cautious_weight_decay": CautiousDecay}
"""In the order in which they wrap."""
