"""Tries the GPU kernels on scratch tensors, before `backend="auto"` trusts them with a model."""

import functools
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.backends import torch as torch_backend
from steepest.engine import eager, state
from steepest.engine.clipping import Clipping, GradStats
from steepest.engine.fused import Launchers, Row
from steepest.engine.operands import Operands
from steepest.engine.pipeline import Pipeline
from steepest.engine.tracing import Settings
from steepest.graph import Value
from steepest.rules import Rule, Slot
from steepest.rules.base import Slots, Update

_SIZES = (3, 40_000)  # a masked chunk alone, and full ones of both kernels


@dataclass(frozen=True)
class _Trial(Rule):
    decay: float = 0.9

    def slots(self) -> dict[str, Slot]:
        return {"squares": Slot(init=1e-4)}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        squares = ops.lerp(state["squares"], grad * grad, self.decay**step)
        return param - grad / ops.sqrt(squares), {"squares": squares}


def _two_steps(backend: str, device: torch.device) -> torch.Tensor:
    settings = Settings(Pipeline.of(_Trial(), Clipping(max_grad_norm=1.0)))
    grads = [torch.arange(size, dtype=torch.float32, device=device).cos() for size in _SIZES]
    params = [grad.flip(0) for grad in grads]
    scratch = [
        Operands("a scratch tensor", param, grad, state.fresh(param, settings.pipeline))
        for param, grad in zip(params, grads, strict=True)
    ]
    for _ in range(2):
        if backend == "torch":
            for operands in scratch:
                eager.step_(settings, operands, GradStats(torch_backend.norm(grads)))
        else:
            steps = [(each, Row.of(each, backend, settings.program(each))) for each in scratch]
            launchers = Launchers.ready(steps, settings.numbers)
            launchers.measure()
            launchers.run()
    return torch.cat(params)


@functools.cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot serve `device`, or None if it can."""
    try:
        expected, found = _two_steps("torch", device), _two_steps("triton", device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton fails in many ways: not installed, no C compiler, no room for its cache
        return f"Triton cannot run here ({type(error).__name__}: {error})"
    # This wait, once in a process, is no reason to trip torch's check for waits.
    agree = (found - expected).abs().max().lt(1e-4).to("cpu", non_blocking=True)
    if device.type == "cuda":
        event = torch.cuda.current_stream(device).record_event()
        while not event.query():
            pass
    return None if agree else "Triton's kernel disagreed with the torch back end on a trial step"
