"""SOAP."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from steepest import internals, ops
from steepest.rules import averages, checks
from steepest.rules.adam import Moments, adam_direction, adam_moments
from steepest.rules.base import Shape, Slot, Slots, Update, optional
from steepest.rules.terms import capped, mean_square
from steepest.tensors.devices import widest_float
from steepest.trace.graph import Value

_SIDES = ("left", "right", "third", "fourth", "fifth")  # the slots' names, by dimension


def _unfolded(tensors: torch.Tensor, dim: int) -> torch.Tensor:
    """A batch of tensors as one of matrices, whose columns lie along that dimension of each."""
    return tensors.movedim(1 + dim, -1).flatten(1, -2)


def _rotated(tensors: torch.Tensor, bases: Mapping[int, torch.Tensor], back: bool = False) -> torch.Tensor:
    for dim, basis in bases.items():
        turned = _unfolded(tensors, dim) @ (basis.mT if back else basis)
        tensors = turned.view(tensors.movedim(1 + dim, -1).shape).movedim(-1, 1 + dim)
    return tensors


def _reordered(tensors: torch.Tensor, dim: int, orders: torch.Tensor) -> torch.Tensor:
    """Each of a batch in its own order along that dimension."""
    orders = orders.view(len(orders), *[1] * (tensors.ndim - 2), orders.shape[1]).movedim(-1, 1 + dim)
    return tensors.gather(1 + dim, orders.expand_as(tensors))


def _or_identity(bases: torch.Tensor) -> torch.Tensor:
    """A side that gets a basis during a run, by a higher `max_precond_dim`, starts from the unrotated one."""
    return bases if bases[:, :1].any() else torch.eye(bases.shape[1], device=bases.device).to(bases).expand_as(bases)


def _decomposable(matrix: torch.Tensor) -> torch.Tensor:
    """In float64, and finite. In float32, LAPACK fails or gives NaN on the low ranks that unused embeddings cause."""
    device = matrix.device if widest_float(matrix.device) == torch.float64 else "cpu"
    return matrix.nan_to_num(0, 0, 0).to(device).double()


def _eigenvectors(matrix: torch.Tensor) -> torch.Tensor:
    """As columns, the largest eigenvalue's first."""
    vectors: torch.Tensor = torch.linalg.eigh(_decomposable(matrix)).eigenvectors
    return vectors.flip(-1).to(matrix)


def _orthonormalized(matrix: torch.Tensor) -> torch.Tensor:
    columns: torch.Tensor = torch.linalg.qr(_decomposable(matrix)).Q
    return columns.to(matrix)


def _squares(state: Slots) -> Slots:
    return {name: value for name, value in state.items() if name.removesuffix("_basis") in _SIDES}


def _check_is_plain_step(grad: torch.Tensor) -> None:
    if torch.is_grad_enabled() or internals.is_transforming():
        raise RuntimeError(
            "SOAP cannot be differentiated or run under torch.func: its eigenvectors have no stable derivative, "
            "and its step count decides when they are renewed"
        )
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the step of SOAP branches on its count, and cannot be captured in a CUDA graph")


class _Layout(NamedTuple):
    """What decides the shapes of the slots. They are values and not closures, so a schedule leaves them equal."""

    stacked: bool
    merge_dims: bool
    longest: Value

    def sides(self, shape: Shape) -> tuple[Shape, Shape]:
        """The dimensions that count matrices, and the lengths of the sides of each. A vector has none."""
        if len(shape) < 2:
            return (), ()
        if self.stacked:
            return shape[:-2], shape[-2:]
        if not self.merge_dims and len(shape) > len(_SIDES):
            raise ValueError(f"merge_dims=False takes up to {len(_SIDES)} dimensions, got the shape {shape}")
        return (), (shape[0], math.prod(shape[1:])) if self.merge_dims else shape


@dataclass(frozen=True)
class _Square:
    layout: _Layout
    dim: int

    def __call__(self, shape: Shape) -> Shape:
        leading, sides = self.layout.sides(shape)
        return *leading, sides[self.dim], sides[self.dim]


@dataclass(frozen=True)
class _HasSquare:
    layout: _Layout
    dim: int

    def __call__(self, shape: Shape) -> bool:
        _, sides = self.layout.sides(shape)
        return self.dim < len(sides) and bool(sides[self.dim] <= self.layout.longest)


@dataclass(frozen=True)
class SOAP(Moments):
    """AdamW in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024). Not for small batches or tight memory.

    A matrix's first step only finds its basis. Vectors get plain AdamW, and so does a side longer than
    `max_precond_dim`. A negative `shampoo_beta` stands for `betas[1]`.

    A tensor of more than two dimensions is flattened after the first. With `merge_dims=False` each dimension is a side
    of its own, as in the authors' code. If it is `stacked`, its last two are the matrix, and the others count matrices.
    """

    lr: Value = 3e-3
    betas: tuple[Value, Value] = (0.95, 0.95)
    weight_decay: Value = 1e-2
    shampoo_beta: Value = -1
    precondition_frequency: int = 10
    max_precond_dim: int = 10_000
    merge_dims: bool = optional(True)
    stacked: bool = optional(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(lambda beta: beta < 1, "below 1", shampoo_beta=self.shampoo_beta)
        checks.count(precondition_frequency=self.precondition_frequency, max_precond_dim=self.max_precond_dim)

    @property
    def _layout(self) -> _Layout:
        return _Layout(self.stacked, self.merge_dims, self.max_precond_dim)

    def slots(self) -> dict[str, Slot]:
        momentum = averages.momentum(self.betas[0], is_mixed=True)  # in another basis than the second moment
        sides = _SIDES[:2] if self.merge_dims else _SIDES
        squares = [
            Slot(shape=_Square(self._layout, dim), when=_HasSquare(self._layout, dim)) for dim in range(len(sides))
        ]
        named = {side + part: slot for part in ("", "_basis") for side, slot in zip(sides, squares, strict=True)}
        return super().slots() | {"exp_avg": momentum} | named

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = capped(grad, param.dtype)
        new = adam_moments(grad, state, self.betas)
        if not (squares := _squares(state)):
            return adam_direction(new, step, self.betas, self.eps), new
        direction, variance, squares = self._preconditioned(grad, new["exp_avg"], state["exp_avg_sq"], squares, step)
        return direction, {"exp_avg": ops.where(step > 1, new["exp_avg"], 0), "exp_avg_sq": variance, **squares}

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        return param * (1 - (ops.where(step > 1, self.lr, 0) if _squares(state) else self.lr) * self.weight_decay)

    @ops.whole
    def _preconditioned(
        self, grad: torch.Tensor, exp_avg: torch.Tensor, variance: torch.Tensor, squares: Slots, count: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, Slots]:
        """The direction, the new second moment, and the new preconditioners and bases."""
        _check_is_plain_step(grad)
        step, shape = int(count), grad.shape
        leading, sides = self._layout.sides(tuple(shape))
        grad, exp_avg, variance = (each.reshape(math.prod(leading), *sides) for each in (grad, exp_avg, variance))
        old = {name: square.reshape(len(grad), *square.shape[-2:]) for name, square in squares.items()}
        bases = {dim: _or_identity(old[f"{side}_basis"]) for dim, side in enumerate(_SIDES) if side in old}
        direction = torch.zeros_like(grad)
        if step > 1:
            variance = mean_square(variance, _rotated(grad, bases), self.betas[1])
            moments = {"exp_avg": _rotated(exp_avg, bases), "exp_avg_sq": variance}
            direction = _rotated(adam_direction(moments, step - 1, self.betas, self.eps), bases, back=True)
        new = {}
        beta = ops.where(self.shampoo_beta < 0, self.betas[1], self.shampoo_beta)
        for dim, basis in bases.items():
            side, unfolded = _SIDES[dim], _unfolded(grad, dim)
            new[side] = ops.lerp(unfolded.mT @ unfolded, old[side], beta)
            if step == 1:
                basis = _eigenvectors(new[side])
            elif (step - 1) % self.precondition_frequency == 0:  # one power iteration, the largest directions first
                stretched = new[side] @ basis
                order = (basis * stretched).sum(1).argsort(descending=True, stable=True)
                basis = _orthonormalized(_reordered(stretched, 1, order))
                variance = _reordered(variance, dim, order)
            new[f"{side}_basis"] = basis
        new = {name: square.reshape(squares[name].shape) for name, square in new.items()}
        return direction.reshape(shape), variance.reshape(shape), new

    def check_shape(self, shape: Shape) -> None:
        self._layout.sides(shape)

    def describe(self, shape: Shape) -> str:
        return "whole tensors" if any(slot.when and slot.when(shape) for slot in self.slots().values()) else "AdamW"
