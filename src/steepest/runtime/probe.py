"""Tries the GPU kernels on scratch tensors, before `backend="auto"` trusts them with a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from steepest import ops
from steepest.binding.inputs import Inputs, SparseGrad
from steepest.binding.kernels import KernelLauncher
from steepest.binding.launcher import Record, Route, SparseMode
from steepest.binding.tensors import TensorLauncher
from steepest.compiler.clipping import Clipping
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.rules import Rule, Slot
from steepest.rules.base import Slots, Update
from steepest.runtime import sparse_rows
from steepest.state import forms
from steepest.tensors.devices import refuse_capture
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


def _step(settings: Settings, inputs: Inputs, route: Route) -> None:
    records = {index: Record.of(each, route, settings.program(each)) for index, each in inputs.operands.items()}
    hyperparameters, is_torch = settings.hyperparameters, route.backend == "torch"
    starts = 0, len(hyperparameters)
    launcher = TensorLauncher(records, ()) if is_torch else KernelLauncher.of(records, inputs, starts)
    for action in launcher.first_actions(needs_norm=True, by_tensor=False):
        action(inputs)
    inputs.shared[0] = launcher.norm()
    launcher.set_hyperparameters(hyperparameters)
    for action in [
        action for batch in launcher.batches(inputs) for action in batch.passes(0, len(batch.program.passes))
    ]:
        action(inputs)


def _two_steps(rule: Rule, backend: str, device: torch.device) -> torch.Tensor:
    settings = Settings(Pipeline.of(rule, Clipping(max_grad_norm=1.0)))
    grads = [torch.arange(n * m, dtype=torch.float32, device=device).cos().view(n, m) for n, m in _SHAPES]
    scratch = [Operands("", grad.flip(0), grad, forms.fresh("", grad, settings.pipeline)) for grad in grads]
    for _ in range(2):
        _step(settings, Inputs.of(scratch, [settings]), Route(backend))
    return torch.cat([each.param.flatten() for each in scratch])


def _sparse_step(backend: str, device: torch.device) -> torch.Tensor:
    settings = Settings(Pipeline.of(_Trial(), Clipping(max_grad_norm=1.0), lazy=True))
    values = torch.arange(40 * 50, dtype=torch.float32, device=device).cos().view(40, 50)
    param, rows = values.flip(0), torch.arange(40, device=device) ** 2 % 37
    # A row without a gradient keeps its weights, so the torch back end's dense step gives the same.
    dense = torch.zeros_like(param).index_add_(0, rows, values)
    inputs = Inputs.of([Operands("", param, dense, forms.fresh("", param, settings.pipeline))], [settings])
    grad = torch.sparse_coo_tensor(rows[None], values, param.shape, device=device, check_invariants=False)
    inputs.sparse[0] = SparseGrad("", grad, sparse_rows.of("", grad))
    _step(settings, inputs, Route(backend, mode=SparseMode.ROWS))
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


def _problem(trial: Callable[[str, torch.device], torch.Tensor], device: torch.device) -> str | None:
    refuse_capture(device)  # the trial would fail there, and that would be remembered
    try:
        with torch.no_grad():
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
