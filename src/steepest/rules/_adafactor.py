"""Adafactor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.graph import Value
from steepest.rules import _checks
from steepest.rules._base import Slots, Update
from steepest.rules._staged import Shape, StagedRule, Tensors, Whole, norm
from steepest.rules._terms import decayed


@dataclass(frozen=True)
class Adafactor(StagedRule):
    """A matrix's second moment kept as a row and a column (Shazeer and Stern, 2018), in torch's variant.

    Not where memory allows AdamW, which usually trains faster.
    """

    lr: Value = 1e-2
    beta2_decay: Value = -0.8
    eps: tuple[Value, Value] = (None, 1e-3)
    d: Value = 1.0
    weight_decay: Value = 0.0
    maximize: bool = False

    _PREPARES = ("squares",)
    _SHAPED = ("row_var", "col_var", "variance")
    _READS_PARAM = True

    def __post_init__(self) -> None:
        eps = {name: value for name, value in _checks.entries("eps", self.eps, 2).items() if value is not None}
        _checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, **eps | {"eps[1]": self.eps[1]})
        _checks.require(lambda decay: decay <= 0, "0 or less", beta2_decay=self.beta2_decay)
        _checks.require(lambda d: d >= 1, "1 or more", d=self.d)

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        return {"squares": grad * grad}

    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        return [self._factored(*whole) for whole in wholes]

    def _factored(self, values: Tensors, step: torch.Tensor) -> Tensors:
        squares, weight = values["squares"], step**self.beta2_decay
        eps = torch.finfo(squares.dtype).eps if self.eps[0] is None else self.eps[0]
        if "variance" in values:
            new = {"variance": ops.lerp(values["variance"], squares, weight)}
            estimate = ops.maximum(new["variance"], eps * eps)
        else:
            rows = ops.lerp(values["row_var"], squares.mean(-1, keepdim=True), weight)
            columns = ops.lerp(values["col_var"], squares.mean(-2, keepdim=True), weight)
            new = {"row_var": rows, "col_var": columns}
            estimate = (rows / ops.maximum(rows.mean(-2, keepdim=True), eps) * columns).clamp_min_(eps * eps)
        ratios = squares / estimate if torch.is_grad_enabled() else squares.div_(estimate)
        size = ops.maximum(norm(values["param"]) / max(1, squares.numel()) ** 0.5, self.eps[1])
        factor = size * ops.minimum(self.lr, ops.rsqrt(step)) / ops.maximum(ops.sqrt(ratios.mean()) / self.d, 1)
        return new | {"estimate": estimate, "factor": factor}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        direction = (-grad if self.maximize else grad) / ops.sqrt(state["estimate"])
        return decayed(param, self.lr, self.weight_decay) - state["factor"] * direction, {}
