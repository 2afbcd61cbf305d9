"""Muon."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.graph import Value
from steepest.rules import averages, checks
from steepest.rules.adam import adam_direction, adam_moments, adam_slots
from steepest.rules.base import Slot, Slots, Update
from steepest.rules.staged import Shape, StagedRule, Tensors, Whole
from steepest.rules.terms import decayed

_RATE_FOR_SHAPE: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    tests = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, test, bool)() for test in tests)


def orthogonalized(matrices: torch.Tensor, coefficients: Sequence[Value], steps: int, eps: Value) -> torch.Tensor:
    """A batch of matrices with their singular values brought near 1, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, coefficients, steps, eps).mT
    a, b, c = coefficients
    x: torch.Tensor = matrices / ops.maximum(ops.sqrt(matrices.square().sum((1, 2), keepdim=True)), eps)
    # The iteration needs no more than bfloat16, but where that is emulated float32 is several times as fast.
    if x.dtype == torch.float32 and (x.is_cuda or (x.is_cpu and _cpu_multiplies_bfloat16())):
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


@dataclass(frozen=True)
class Muon(StagedRule):
    """Orthogonalised momentum (Jordan et al., 2024). Not for embeddings, output layers, or very small batches.

    A tensor of more than two dimensions is flattened after the first. With `use_muon=False` the rule is AdamW.
    """

    lr: Value = 1e-3
    weight_decay: Value = 0.1
    momentum: Value = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[Value, Value, Value] = (3.4445, -4.775, 2.0315)
    eps: Value = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    adamw_betas: tuple[Value, Value] = (0.9, 0.95)
    adamw_eps: Value = 1e-8
    use_muon: bool = True

    _PREPARES = ("direction",)

    def __post_init__(self) -> None:
        checks.non_negative(lr=self.lr, weight_decay=self.weight_decay, eps=self.eps, adamw_eps=self.adamw_eps)
        checks.require(lambda momentum: 0 <= momentum < 1, "at least 0 and below 1", momentum=self.momentum)
        checks.require(math.isfinite, "finite", **checks.entries("ns_coefficients", self.ns_coefficients, 3))
        checks.require(lambda steps: steps in range(100), "a whole number below 100", ns_steps=self.ns_steps)
        checks.require(_RATE_FOR_SHAPE.__contains__, f"in {list(_RATE_FOR_SHAPE)}", adjust_lr_fn=self.adjust_lr_fn)
        checks.betas(self.adamw_betas, name="adamw_betas")

    def slots(self) -> dict[str, Slot]:
        return {"momentum_buffer": averages.momentum(self.momentum)} if self.use_muon else adam_slots(self.adamw_betas)

    def _is_staged(self, shape: Shape) -> bool:
        if self.use_muon and len(shape) < 2:
            raise ValueError(
                f"Muon orthogonalises matrices, but a parameter has the shape {shape}: "
                "pass the whole model, or put it in a group with use_muon=False"
            )
        return self.use_muon

    def _method(self, shape: Shape) -> str:
        return super()._method(shape) if self._is_staged(shape) else "AdamW"

    def _needs_count(self) -> bool:
        return not self.use_muon

    def _buffer(self, grad: Value, state: Slots) -> Value:
        return ops.lerp(state["momentum_buffer"], grad, 1 - self.momentum)

    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        buffer = self._buffer(grad, state)
        return {"direction": ops.lerp(grad, buffer, self.momentum) if self.nesterov else buffer}

    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        batch = torch.stack([values["direction"] for values, _ in wholes])
        matrices = orthogonalized(batch.flatten(2), self.ns_coefficients, int(self.ns_steps), self.eps)
        factor = _RATE_FOR_SHAPE[self.adjust_lr_fn](matrices.shape[1], max(1, matrices.shape[2]))
        factors = torch.full_like(wholes[0].step, factor)
        return [{"direction": direction, "factor": factors} for direction in matrices.reshape(batch.shape)]

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        param = decayed(param, self.lr, self.weight_decay)
        if self.use_muon:
            self._require_stages(state)
            return param - self.lr * state["factor"] * state["direction"], {
                "momentum_buffer": self._buffer(grad, state)
            }
        new = adam_moments(grad, state, self.adamw_betas)
        return param - self.lr * adam_direction(new, step, self.adamw_betas, self.adamw_eps), new
