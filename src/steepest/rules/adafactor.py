"""Adafactor."""

from dataclasses import dataclass
from typing import Any

import torch

from steepest import ops
from steepest.rules import averages, checks
from steepest.rules.base import Rule, Shape, Slot, Slots, Update, optional
from steepest.rules.terms import capped, factored_scale, inverse_root, root_mean_square
from steepest.trace.graph import Value


@ops.whole
def _by_channels(squares: torch.Tensor, outputs: Value, inputs: Value, share: Value) -> tuple[Value, Value, Value]:
    """A convolution's scale, and its two factors: by the output channels and by the input channels."""
    outputs, inputs = ops.lerp(outputs, squares.mean(1, True), share), ops.lerp(inputs, squares.mean(0, True), share)
    return (outputs / outputs.mean(0, True)).rsqrt() * inputs.rsqrt(), outputs, inputs


@dataclass(frozen=True)
class Adafactor(Rule):
    """A matrix's second moment kept as a row and a column (Shazeer and Stern, 2018).

    Not where memory allows AdamW, which usually trains faster. It is torch's variant while `relative_step` is None,
    and otherwise that of `transformers`; with `min_dim_size_to_factor`, timm's.
    """

    lr: Value = 1e-2
    beta2_decay: Value = -0.8
    eps: tuple[Value, Value] = (None, 1e-3)
    d: Value = 1.0
    weight_decay: Value = 0.0
    maximize: bool = False
    relative_step: bool | None = optional(None)
    scale_parameter: bool = optional(True)
    warmup_init: bool = optional(False)
    beta1: float | None = optional(None)
    min_dim_size_to_factor: int | None = optional(None)

    def __post_init__(self) -> None:
        eps = {name: value for name, value in checks.entries("eps", self.eps, 2).items() if value is not None}
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, **eps | {"eps[1]": self.eps[1]})
        checks.require(lambda decay: decay <= 0, "0 or less", beta2_decay=self.beta2_decay)
        checks.require(lambda d: d >= 1 or (d > 0 and self.relative_step is not None), "1 or more", d=self.d)
        checks.require(lambda beta: beta is None or 0 <= beta < 1, "at least 0 and below 1", beta1=self.beta1)
        if self.warmup_init and not self.relative_step:
            raise ValueError("warmup_init=True needs relative_step=True")

    def slots(self) -> dict[str, Slot]:
        def slot(dims: tuple[int, int] | None, **kind: Any) -> Slot:
            return Slot(holds="squared", narrowest=torch.float32, when=lambda x: self._factored(x) == dims, **kind)

        slots = {"row_var": slot((-2, -1), reduced=-1), "col_var": slot((-2, -1), reduced=-2), "variance": slot(None)}
        if self.relative_step is not None and self.min_dim_size_to_factor is not None:
            slots["output_var"] = slot((0, 1), shape=lambda shape: (shape[0], 1, *shape[2:]))
            slots["input_var"] = slot((0, 1), shape=lambda shape: (1, *shape[1:]))
        has_momentum = self.relative_step is not None and self.beta1 is not None
        return slots | ({"exp_avg": averages.momentum(self.beta1)} if has_momentum else {})

    def _factored(self, shape: Shape) -> tuple[int, int] | None:
        """The two dimensions along which a parameter has its factors."""
        if self.relative_step is None or self.min_dim_size_to_factor is None:
            return (-2, -1) if len(shape) > 1 else None
        if len(shape) > 2 and min(shape[:2]) > self.min_dim_size_to_factor:
            return 0, 1
        return (-2, -1) if len(shape) > 1 and min(shape[-2:]) > self.min_dim_size_to_factor else None

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        new_param, new = super().update(param, grad, state, step)
        if "exp_avg" in state:  # that is an average of whole steps, so it moves the weights at rate 0 too
            new_param = self.decayed(param, grad, state, step) - new["exp_avg"]
        return new_param, new

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = capped(-grad if self.maximize else grad, param.dtype)
        return (self._as_in_torch if self.relative_step is None else self._as_in_transformers)(param, grad, state, step)

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        rate = self.lr if self.relative_step is None else self.lr * self._share(param, step)
        return param * (1 - rate * self.weight_decay)

    def _share(self, param: Value, step: Value) -> Value:
        """A tensor's learning rate for each unit of `lr`."""
        is_torchs, lr, share = self.relative_step is None, ops.where(self.lr > 0, self.lr, 1), 1
        if is_torchs or self.relative_step:
            share = ops.minimum(1e-6 * step if self.warmup_init else lr, ops.rsqrt(step)) / lr
        return share * ops.maximum(root_mean_square(param), self.eps[1]) if is_torchs or self.scale_parameter else share

    def _scale(self, squares: Value, state: Slots, step: Value, least_mean: Value) -> Update:
        """The inverse root of the second moment, and that moment's slots."""
        share, dtype = step**self.beta2_decay, squares.dtype
        if "variance" in state:
            variance = ops.lerp(state["variance"], squares, share)
            return inverse_root(variance, dtype), {"variance": variance}
        if "output_var" in state:
            scale, outputs, inputs = _by_channels(squares, state["output_var"], state["input_var"], share)
            return scale, {"output_var": outputs, "input_var": inputs}
        row = ops.lerp(state["row_var"], ops.mean(squares, -1), share)
        column = ops.lerp(state["col_var"], ops.mean(squares, -2), share)
        return factored_scale(row, column, least_mean, dtype), {"row_var": row, "col_var": column}

    def _as_in_torch(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        limits = torch.finfo(param.dtype)
        eps = limits.eps if self.eps[0] is None else ops.maximum(self.eps[0], limits.tiny)
        scale, new = self._scale(grad * grad, state, step, eps)
        most = inverse_root(eps * eps, param.dtype)
        direction = grad * ops.where(scale > most, most, scale)
        return self._share(param, step) / ops.maximum(root_mean_square(direction) / self.d, 1) * direction, new

    def _as_in_transformers(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        eps = 1e-30 if self.eps[0] is None else self.eps[0]
        scale, new = self._scale(grad * grad + eps, state, step, torch.finfo(param.dtype).tiny)
        direction = self._share(param, step) / ops.maximum(root_mean_square(grad * scale) / self.d, 1) * grad * scale
        if self.beta1 is None:
            return direction, new
        change = ops.lerp(state["exp_avg"], self.lr * direction, 1 - self.beta1)
        return 1 / ops.where(self.lr > 0, self.lr, 1) * change, {**new, "exp_avg": change}
