"""Tries the GPU kernels on scratch tensors, before `backend="auto"` trusts them with a model."""

import functools
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.engine import state
from steepest.engine.pipeline import Gate, Pipeline, Settings
from steepest.engine.plan import Plan
from steepest.engine.routing import Item, Route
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
    pipeline = Pipeline.of(_Trial(), Gate(max_grad_norm=1.0))
    grads = [torch.arange(size, dtype=torch.float32, device=device).cos() for size in _SIZES]
    params = [grad.flip(0) for grad in grads]
    items = [Item("a scratch tensor", 0, 0, param, state.fresh(param, pipeline)) for param in params]
    plan = Plan(items, grads, [Route(backend)] * len(items), [Settings.of(pipeline)])
    plan.run(grads)
    plan.run(grads)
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
