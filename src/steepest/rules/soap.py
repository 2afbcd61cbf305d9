"""SOAP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.graph import Value, widest_float
from steepest.rules import checks
from steepest.rules.adam import Moments
from steepest.rules.base import Slots, Update
from steepest.rules.staged import Shape, StagedRule, Tensors, Whole
from steepest.rules.terms import decayed, mean_square

_SIDES = ("left", "right")


def _rotated(matrix: torch.Tensor, bases: Sequence[torch.Tensor | None], back: bool = False) -> torch.Tensor:
    left, right = bases
    matrix = matrix if left is None else (left if back else left.mT) @ matrix
    return matrix if right is None else matrix @ (right.mT if back else right)


def _decomposable(matrix: torch.Tensor) -> torch.Tensor:
    """In float64, and finite. In float32, LAPACK fails or gives NaN on the low ranks that unused embeddings cause."""
    device = matrix.device if widest_float(matrix.device) == torch.float64 else "cpu"
    return matrix.nan_to_num(0, 0, 0).to(device).double()


def _eigenvectors(matrix: torch.Tensor) -> torch.Tensor:
    """As columns, the largest eigenvalue's first."""
    vectors: torch.Tensor = torch.linalg.eigh(_decomposable(matrix)).eigenvectors
    return vectors.flip(1).to(matrix)


def _orthonormalized(matrix: torch.Tensor) -> torch.Tensor:
    columns: torch.Tensor = torch.linalg.qr(_decomposable(matrix)).Q
    return columns.to(matrix)


@dataclass(frozen=True)
class SOAP(Moments, StagedRule):
    """AdamW in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024). Not for small batches or tight memory.

    A matrix's first step only finds its basis. Vectors get plain AdamW, and so does a side longer than
    `max_precond_dim`. A negative `shampoo_beta` stands for `betas[1]`.
    """

    lr: Value = 3e-3
    betas: tuple[Value, Value] = (0.95, 0.95)
    weight_decay: Value = 1e-2
    shampoo_beta: Value = -1
    precondition_frequency: int = 10
    max_precond_dim: int = 10_000

    _PREPARES = ("grad", "exp_avg", "variance")
    _SHAPED = ("left", "right", "left_basis", "right_basis")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(lambda beta: beta < 1, "below 1", shampoo_beta=self.shampoo_beta)
        counts = {"precondition_frequency": self.precondition_frequency, "max_precond_dim": self.max_precond_dim}
        checks.require(lambda count: count >= 1 and count % 1 == 0, "a whole number, 1 or more", **counts)

    def _is_staged(self, shape: Shape) -> bool:
        return bool(self._shapes(shape))

    def _method(self, shape: Shape) -> str:
        return super()._method(shape) if self._is_staged(shape) else "AdamW"

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        sizes = dict(zip(_SIDES, (shape[0], math.prod(shape[1:])), strict=True)) if len(shape) > 1 else {}
        kept = [(side, size) for side, size in sizes.items() if size <= self.max_precond_dim]
        return {side + part: (size, size) for side, size in kept for part in ("", "_basis")}

    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        return {"grad": grad, "exp_avg": self._moments(grad, state)["exp_avg"], "variance": state["exp_avg_sq"]}

    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            raise RuntimeError(
                "SOAP cannot be differentiated or run under torch.func: its eigenvectors have no stable derivative, "
                "and its step count decides when they are renewed"
            )
        return [self._preconditioned(values, int(step)) for values, step in wholes]

    def _preconditioned(self, values: Tensors, step: int) -> Tensors:
        grad, exp_avg, variance = (values[name].flatten(1) for name in self._PREPARES)
        bases = [values.get(f"{side}_basis") for side in _SIDES]
        direction = torch.zeros_like(grad)
        if step > 1:
            variance = mean_square(variance, _rotated(grad, bases), self.betas[1])
            direction = self._direction({"exp_avg": _rotated(exp_avg, bases), "exp_avg_sq": variance}, step - 1)
            direction = _rotated(direction, bases, back=True)
        new = {}
        beta = ops.where(self.shampoo_beta < 0, self.betas[1], self.shampoo_beta)
        for dim, (side, basis) in enumerate(zip(_SIDES, bases, strict=True)):
            if basis is None:
                continue
            new[side] = ops.lerp(grad.mT @ grad if dim else grad @ grad.mT, values[side], beta)
            if step == 1:
                basis = _eigenvectors(new[side])
            elif (step - 1) % self.precondition_frequency == 0:  # one power iteration, the largest directions first
                stretched = new[side] @ basis
                order = (basis * stretched).sum(0).argsort(descending=True, stable=True)
                basis, variance = _orthonormalized(stretched[:, order]), variance.index_select(dim, order)
            new[f"{side}_basis"] = basis
        shape = values["grad"].shape
        return new | {"direction": direction.reshape(shape), "variance": variance.reshape(shape)}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        self._require_stages(state)
        new = self._moments(grad, state)
        if "direction" not in state:
            return decayed(param, self.lr, self.weight_decay) - self.lr * self._direction(new, step), new
        lr = ops.where(step > 1, self.lr, 0)
        new = {"exp_avg": ops.where(step > 1, new["exp_avg"], 0), "exp_avg_sq": state["variance"]}
        return decayed(param, lr, self.weight_decay) - lr * state["direction"], new
