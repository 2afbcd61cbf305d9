"""Adafactor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.graph import Value
from steepest.rules import checks
from steepest.rules.base import Slots, Update
from steepest.rules.staged import Shape, StagedRule, Tensors, Whole, norm
from steepest.rules.terms import decayed

_CACHED = 1 << 17  # a band of so many elements stays in a CPU's cache


def _scales(
    squares: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, floor: Value
) -> tuple[torch.Tensor, torch.Tensor]:
    """1 over each element's second moment, which may replace `squares`, and the sum of the squares so scaled."""
    if torch.is_grad_enabled() or not squares.is_cpu or squares.numel() <= _CACHED:
        scales = (rows * columns).clamp_min(floor).reciprocal()
        return scales, (squares * scales).sum()
    height, sums = max(1, _CACHED // columns.numel()), []
    rows, columns, ceiling = rows.reciprocal(), columns.reciprocal(), 1 / floor
    for band, its_rows in zip(squares.split(height, -2), rows.split(height, -2), strict=True):
        scales = (its_rows * columns).clamp_max_(ceiling)
        sums.append(band.mul_(scales).sum())
        band.copy_(scales)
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
        eps = {name: value for name, value in checks.entries("eps", self.eps, 2).items() if value is not None}
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, **eps | {"eps[1]": self.eps[1]})
        checks.require(lambda decay: decay <= 0, "0 or less", beta2_decay=self.beta2_decay)
        checks.require(lambda d: d >= 1, "1 or more", d=self.d)

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        return {"squares": grad * grad}

    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        """What is small is computed for all the parameters at once."""
        steps = torch.stack([step for _, step in wholes])
        squares = [values["squares"] for values, _ in wholes]
        dtype, ndim, count = squares[0].dtype, squares[0].ndim, max(1, squares[0].numel())
        eps = torch.finfo(dtype).eps if self.eps[0] is None else self.eps[0]
        # A smaller floor would be 0 in this dtype, and a row without gradient would get 0 / 0.
        eps, floor = (ops.maximum(value, torch.finfo(dtype).tiny) for value in (eps, eps * eps))
        weights = (steps**self.beta2_decay).to(dtype).reshape(-1, *[1] * ndim)

        def averaged(name: str, latest: list[torch.Tensor]) -> torch.Tensor:
            return torch.stack([values[name] for values, _ in wholes]).lerp(torch.stack(latest), weights)

        if ndim < 2:
            new = {"variance": averaged("variance", squares)}
            parts = zip(squares, (1 / new["variance"].clamp_min(floor)), strict=True)
            found = [(scales, (each * scales).sum()) for each, scales in parts]
        else:
            rows = averaged("row_var", [each.mean(-1, keepdim=True) for each in squares])
            columns = averaged("col_var", [each.mean(-2, keepdim=True) for each in squares])
            new, shares = {"row_var": rows, "col_var": columns}, rows / rows.mean(-2, keepdim=True).clamp_min(eps)
            found = [_scales(*each, floor) for each in zip(squares, shares, columns, strict=True)]
        sizes = ops.maximum(torch.stack([norm(values["param"]) for values, _ in wholes]) / count**0.5, self.eps[1])
        excess = ops.sqrt(torch.stack([total for _, total in found]) / count) / self.d
        factors = sizes * ops.minimum(self.lr, ops.rsqrt(steps)) / ops.maximum(excess, 1)
        return [
            {name: values[index] for name, values in new.items()} | {"scales": scales, "factor": factors[index]}
            for index, (scales, _) in enumerate(found)
        ]

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        self._require_stages(state)
        direction = (-grad if self.maximize else grad) * ops.sqrt(state["scales"])
        return decayed(param, self.lr, self.weight_decay) - state["factor"] * direction, {}
