"""Tries the GPU kernels on scratch tensors, before `backend="auto"` trusts them with a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.backends.torch import norms as torch_backend
from steepest.binding.kernels import Launchers
from steepest.binding.operands import Operands
from steepest.binding.scratch import Row
from steepest.compiler.clipping import Clipping, GradSummary
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.rules import Rule, Slot
from steepest.rules.base import Slots, Update
from steepest.runtime import eager, sparse_rows
from steepest.state import forms
from steepest.trace.graph import Value

DISAGREED = "Triton's kernel disagreed with the torch back end on a trial step"
_SHAPES = ((3, 2), (200, 201))  # a masked chunk alone, and full ones of both kernels


@dataclass(frozen=True)
class _Trial(Rule):
    decay: float = 0.9

    def slots(self) -> dict[str, Slot]:
        return {"squares": Slot(init=1e-4)}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        squares = ops.lerp(state["squares"], grad * grad, self.decay**step)
        return param - grad / ops.sqrt(squares), {"squares": squares}


@dataclass(frozen=True)
class _ReducingTrial(Rule):
    def slots(self) -> dict[str, Slot]:
        return {"rows": Slot(init=1.0, reduced=-1)}

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        rows = state["rows"] + ops.amax(grad, -1) / ops.amax(grad)
        return param - grad / ops.norm(grad, -2) / (1 + rows * rows) + ops.mean(param), {"rows": rows}


def _two_steps(rule: Rule, backend: str, device: torch.device) -> torch.Tensor:
    settings = Settings(Pipeline.of(rule, Clipping(max_grad_norm=1.0)))
    grads = [torch.arange(n * m, dtype=torch.float32, device=device).cos().view(n, m) for n, m in _SHAPES]
    params = [grad.flip(0) for grad in grads]
    scratch = [
        Operands("a scratch tensor", param, grad, forms.fresh(param, settings.pipeline))
        for param, grad in zip(params, grads, strict=True)
    ]
    for _ in range(2):
        if backend == "torch":
            for operands in scratch:
                eager.step_(settings, operands, GradSummary(torch_backend.norm(grads)))
        else:
            steps = [(each, Row.of(each, backend, settings.program(each))) for each in scratch]
            launchers = Launchers.ready(steps, settings.hyperparameters)
            launchers.measure()
            launchers.run()
    return torch.cat([param.flatten() for param in params])


def _sparse_step(backend: str, device: torch.device) -> torch.Tensor:
    settings = Settings(Pipeline.of(_Trial(), Clipping(max_grad_norm=1.0), lazy=True))
    values = torch.arange(40 * 50, dtype=torch.float32, device=device).cos().view(40, 50)
    param, rows = values.flip(0), torch.arange(40, device=device) ** 2 % 37
    operands = Operands("a scratch tensor", param, param, forms.fresh(param, settings.pipeline))
    if backend == "torch":  # a row without a gradient keeps its weights, so a dense step gives the same
        grad = torch.zeros_like(param).index_add_(0, rows, values)
        eager.step_(settings, operands._replace(grad=grad), GradSummary(torch_backend.norm([grad])))
        return param
    found = sparse_rows.of(
        "", torch.sparse_coo_tensor(rows[None], values, param.shape, device=device, check_invariants=False)
    )
    steps = [(operands, Row.of(operands, backend, settings.program(operands)))]
    launchers = Launchers.ready(steps, settings.hyperparameters, looked_up=[0])
    launchers.set_lookups({0: found})
    launchers.measure()
    launchers.run()
    return param


@functools.cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot serve `device`, or None if it can."""
    return _problem(functools.partial(_two_steps, _Trial()), device)


@functools.cache
def reductions_problem(device: torch.device) -> str | None:
    """The same for the kernels of reductions, which only some rules need."""
    return _problem(functools.partial(_two_steps, _ReducingTrial()), device)


@functools.cache
def sparse_rows_problem(device: torch.device) -> str | None:
    """The same for the kernels of sparse gradients."""
    return _problem(_sparse_step, device)


def refuse_capture(is_on_cuda: bool) -> None:
    if is_on_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "this step would make state or tables, and a CUDA graph would make them anew on every replay: "
            "take one ordinary step, with the same tensors and settings, before the capture"
        )


def _problem(trial: Callable[[str, torch.device], torch.Tensor], device: torch.device) -> str | None:
    refuse_capture(device.type == "cuda")  # the trial would fail there, and that would be remembered
    try:
        expected, found = trial("torch", device), trial("triton", device)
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
    return None if agree else DISAGREED
