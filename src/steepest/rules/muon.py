"""Muon and NorMuon."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from steepest import ops
from steepest.rules import averages, checks, newton_schulz
from steepest.rules.adam import adam_direction, adam_moments, adam_slots
from steepest.rules.base import Shape, Slot, Slots, Update, optional
from steepest.rules.terms import capped
from steepest.rules.wrapped import CautiousKeywords
from steepest.trace.graph import Value

_RATE_FOR_SHAPE: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_NEURON_EPS = 1e-10  # that of NorMuon's authors


class _Matrices(NamedTuple):
    """Which matrices a parameter holds, and how they are orthogonalised."""

    stacked: bool
    split: int
    transposed: bool
    coefficients: newton_schulz.Coefficients
    steps: int
    eps: Value
    adjust: str | None

    def shape(self, param: Shape) -> Shape:
        """Their number, rows and columns."""
        if len(param) < 2:
            raise ValueError(
                f"Muon orthogonalises matrices, but a parameter has the shape {param}: "
                "pass the whole model, or put it in a group with use_muon=False. "
                "If Hugging Face's Trainer made the groups, use steepest.integrations.transformers.attach"
            )
        if self.transposed and len(param) > 2 and not self.stacked:
            raise ValueError(f"transposed=True takes a matrix or a stack of them, got the shape {param}")
        *leading, rows, columns = param if self.stacked else (param[0], math.prod(param[1:]))
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        if rows % (split := int(self.split)):
            raise ValueError(f"split={split} does not divide the {rows} rows of a parameter of the shape {param}")
        return math.prod(leading) * split, rows // split, columns

    def turned(self, tensors: Tensor) -> Tensor:
        """With a row for each neuron, and back."""
        return tensors.mT if self.transposed else tensors

    def shaped(self, matrices: Tensor, like: Tensor) -> Tensor:
        return self.turned(matrices.reshape(self.turned(like).shape))

    def orthogonalized(self, momenta: Tensor) -> Tensor:
        """Those of a batch of parameters, as one batch of matrices that are scaled for their shape."""
        count, rows, columns = self.shape(tuple(momenta.shape[1:]))
        steps = newton_schulz.triples(self.coefficients, int(self.steps))
        matrices = self.turned(momenta).reshape(len(momenta) * count, rows, columns)
        matrices = newton_schulz.orthogonalized(matrices, steps, self.eps)
        return matrices.mul_(_RATE_FOR_SHAPE[self.adjust](rows, max(1, columns)))


def _whole(like: Callable[..., Any]) -> Callable[[Callable[..., Any]], dict[bool, Callable[..., Any]]]:
    """By whether the parameter is stacked, so that a shard of whole experts stays on its rank."""
    return lambda function: {x: ops.whole(function, batched=True, matrixwise=x, like=like) for x in (False, True)}


@_whole(like=lambda momenta, _: momenta)
def _directions(momenta: Tensor, matrices: _Matrices) -> Tensor:
    return matrices.shaped(matrices.orthogonalized(momenta), momenta)


@_whole(like=lambda momenta, moments, *_: (momenta, moments))
def _balanced_directions(momenta: Tensor, moments: Tensor, beta2: Value, matrices: _Matrices) -> tuple[Tensor, Tensor]:
    """With each row divided by the root of its second moment, and the new moments."""
    update = matrices.orthogonalized(momenta)
    count, rows, columns = update.shape
    squares = update.square().sum(2, keepdim=True)
    moment = ops.lerp(moments.reshape(count, rows, 1), squares / max(1, columns), 1 - beta2)
    factors = 1 / (ops.sqrt(moment) + _NEURON_EPS)
    before, after = (ops.sqrt(each.sum(1, keepdim=True)) for each in (squares, squares * factors * factors))
    length = 0.2 * math.sqrt(rows * columns) if matrices.adjust == "match_rms_adamw" else before
    return matrices.shaped(update * (factors * length / (after + _NEURON_EPS)), momenta), moment.reshape(moments.shape)


def _for_each_row(shape: Shape) -> Shape:
    return *shape[:1], 1


def _for_each_column(shape: Shape) -> Shape:
    return *shape[-1:], 1


@dataclass(frozen=True)
class Muon(CautiousKeywords):
    """Orthogonalised momentum (Jordan et al., 2024). Not for embeddings, output layers, or very small batches.

    A tensor of more than two dimensions is flattened after the first, unless it is `stacked`: then its last two are
    the matrix. Its rows, or if it is `transposed` its columns, are the outputs of `split` equal matrices. With
    `use_muon=False` the rule is AdamW, in which `betas` goes before `adamw_betas`, and `eps` stands in for an
    `adamw_eps` of None.
    """

    lr: Value = 1e-3
    weight_decay: Value = 0.1
    momentum: Value = 0.95
    nesterov: bool = True
    ns_coefficients: newton_schulz.Coefficients = (3.4445, -4.775, 2.0315)
    eps: Value = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    adamw_betas: tuple[Value, Value] = (0.9, 0.95)
    adamw_eps: Value = 1e-8
    use_muon: bool = True
    stacked: bool = optional(False)
    split: int = optional(1)
    transposed: bool = optional(False)
    betas: tuple[Value, Value] | None = optional(None)

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, eps=self.eps, adamw_eps=self._adamw_eps)
        checks.require(lambda momentum: 0 <= momentum < 1, "at least 0 and below 1", momentum=self.momentum)
        newton_schulz.check(self.ns_coefficients, self.ns_steps)
        checks.require(_RATE_FOR_SHAPE.__contains__, f"in {list(_RATE_FOR_SHAPE)}", adjust_lr_fn=self.adjust_lr_fn)
        checks.count(split=self.split)
        checks.betas(self.adamw_betas, name="adamw_betas")
        if not self.use_muon:
            checks.betas(self._adamw_betas)

    @property
    def _adamw_betas(self) -> tuple[Value, Value]:
        return self.adamw_betas if self.betas is None else self.betas

    @property
    def _adamw_eps(self) -> Value:
        return self.eps if self.adamw_eps is None else self.adamw_eps

    @property
    def _matrices(self) -> _Matrices:
        layout = self.stacked, self.split, self.transposed
        return _Matrices(*layout, self.ns_coefficients, self.ns_steps, self.eps, self.adjust_lr_fn)

    def slots(self) -> dict[str, Slot]:
        if not self.use_muon:
            return adam_slots(self._adamw_betas)
        return {"momentum_buffer": averages.momentum(self.momentum, is_mixed=True)}

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        grad = capped(grad, param.dtype)
        if not self.use_muon:
            new = adam_moments(grad, state, self._adamw_betas)
            return adam_direction(new, step, self._adamw_betas, self._adamw_eps), new
        buffer = ops.lerp(state["momentum_buffer"], grad, 1 - self.momentum)
        direction, own = self._orthogonalized(ops.lerp(grad, buffer, self.momentum) if self.nesterov else buffer, state)
        return direction, {"momentum_buffer": buffer, **own}

    def _orthogonalized(self, momentum: Value, state: Slots) -> Update:
        """Return the direction and any extra state."""
        return _directions[self.stacked](momentum, self._matrices), {}

    def check_shape(self, shape: Shape) -> None:
        if self.use_muon:
            self._matrices.shape(shape)

    def describe(self, shape: Shape) -> str:
        return "whole tensors" if self.use_muon else "AdamW"


@dataclass(frozen=True)
class NorMuon(Muon):
    """Muon, with each neuron's update divided by the root of its second moment (Li et al., 2025).

    A matrix's update keeps Muon's length, as in the authors' code. With `adjust_lr_fn="match_rms_adamw"` it has a root
    mean square of 0.2, as in their paper.
    """

    beta2: Value = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(lambda beta: 0 <= beta < 1, "at least 0 and below 1", beta2=self.beta2)

    def slots(self) -> dict[str, Slot]:
        if self.stacked:
            by_row = Slot(reduced=-2 if self.transposed else -1, holds="squared")
        else:
            by_row = Slot(shape=_for_each_column if self.transposed else _for_each_row, holds="squared")
        return super().slots() | ({"second_momentum_buffer": by_row} if self.use_muon else {})

    def _orthogonalized(self, momentum: Value, state: Slots) -> Update:
        balanced = _balanced_directions[self.stacked]
        direction, moment = balanced(momentum, state["second_momentum_buffer"], self.beta2, self._matrices)
        return direction, {"second_momentum_buffer": moment}
