"""CAME."""

from dataclasses import dataclass

import torch

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Slot, Slots, Update
from steepest.rules.terms import capped, factored_scale, inverse_root, is_matrix, is_vector, root_mean_square
from steepest.trace.graph import Value

_FACTORS = {
    f"{name}_{side}": Slot(holds="squared", reduced=dim, when=is_matrix)  # type: ignore[arg-type]
    for name in ("exp_avg_sq", "exp_avg_res")
    for side, dim in (("row", -1), ("col", -2))
}
_OF_VECTORS = {"exp_avg_sq": Slot(holds="squared", narrowest=torch.float32, when=is_vector)}


def _factored(name: str, squares: Value, state: Slots, beta: Value) -> tuple[Value, dict[str, Value]]:
    """The inverse root of their moving average, which is kept as a row and a column."""
    row = ops.lerp(state[f"{name}_row"], ops.mean(squares, -1), 1 - beta)
    column = ops.lerp(state[f"{name}_col"], ops.mean(squares, -2), 1 - beta)
    scale = factored_scale(row, column, torch.finfo(squares.dtype).tiny, squares.dtype)
    return scale, {f"{name}_row": row, f"{name}_col": column}


@dataclass(frozen=True)
class CAME(Rule):
    """Adafactor with a momentum, which is trusted less where the updates stray from it (Luo et al., 2023)."""

    lr: Value = 2e-4
    eps: tuple[Value, Value] = (1e-30, 1e-16)
    clip_threshold: Value = 1.0
    betas: tuple[Value, Value, Value] = (0.9, 0.999, 0.9999)
    weight_decay: Value = 0.0

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, **checks.entries("eps", self.eps, 2))
        checks.require(lambda limit: limit > 0, "above 0", clip_threshold=self.clip_threshold)
        checks.betas(self.betas, 3)

    def slots(self) -> dict[str, Slot]:
        return {"exp_avg": averages.momentum(self.betas[0]), **_FACTORS, **_OF_VECTORS}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        beta1, beta2, beta3 = self.betas
        grad = capped(grad, param.dtype)
        if "exp_avg_sq" in state:
            variance = ops.lerp(state["exp_avg_sq"], grad * grad + self.eps[0], 1 - beta2)
            scale, new = inverse_root(variance, param.dtype), {"exp_avg_sq": variance}
        else:
            scale, new = _factored("exp_avg_sq", grad * grad + self.eps[0], state, beta2)
        update = 1 / ops.maximum(root_mean_square(grad * scale) / self.clip_threshold, 1) * (grad * scale)
        momentum = ops.lerp(state["exp_avg"], update, 1 - beta1)
        if "exp_avg_sq" in state:
            return momentum, {"exp_avg": momentum, **new}
        confidence, residuals = _factored("exp_avg_res", (update - momentum) ** 2 + self.eps[1], state, beta3)
        return confidence * momentum, {"exp_avg": momentum, **new, **residuals}
