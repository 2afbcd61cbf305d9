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

_CACHED = 1 << 18  # a band of so many elements stays in a CPU's cache


def _estimate(
    squares: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, floor: Value
) -> tuple[torch.Tensor, torch.Tensor]:
    """The second moment of each element, which may take the place of `squares`, and the sum of the squares over it."""
    if torch.is_grad_enabled() or not squares.is_cpu or squares.numel() <= _CACHED:
        estimate = (rows * columns).clamp_min(floor)
        return estimate, (squares / estimate).sum()
    height, sums = max(1, _CACHED // columns.numel()), []
    for band, its_rows in zip(squares.split(height, -2), rows.split(height, -2), strict=True):
        estimate = (its_rows * columns).clamp_min_(floor)
        sums.append(band.div_(estimate).sum())
        band.copy_(estimate)
    return squares, torch.stack(sums).sum()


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
            total = (squares / estimate).sum()
        else:
            rows = ops.lerp(values["row_var"], squares.mean(-1, keepdim=True), weight)
            columns = ops.lerp(values["col_var"], squares.mean(-2, keepdim=True), weight)
            new = {"row_var": rows, "col_var": columns}
            shares = rows / ops.maximum(rows.mean(-2, keepdim=True), eps)
            estimate, total = _estimate(squares, shares, columns, eps * eps)
        count = max(1, squares.numel())
        size = ops.maximum(norm(values["param"]) / count**0.5, self.eps[1])
        factor = size * ops.minimum(self.lr, ops.rsqrt(step)) / ops.maximum(ops.sqrt(total / count) / self.d, 1)
        return new | {"estimate": estimate, "factor": factor}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        direction = (-grad if self.maximize else grad) / ops.sqrt(state["estimate"])
        return decayed(param, self.lr, self.weight_decay) - state["factor"] * direction, {}
