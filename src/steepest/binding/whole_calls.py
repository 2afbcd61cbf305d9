"""Calls a whole function between two passes: finds its arguments, and checks its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest import interrupts
from steepest.backends.torch import operations
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Batch
from steepest.compiler.program import Result, WholeCall
from steepest.rules.base import Shape
from steepest.tensors import pytrees
from steepest.tensors.devices import as_scalar, widest_float, without_autocast
from steepest.trace import whole
from steepest.trace.graph import Level, Node, Value

Tensors = Mapping[str, torch.Tensor]


def run(call: WholeCall, batch: Batch, inputs: Inputs) -> None:
    found = results(call, batch, inputs, given(batch, inputs), batch.lead, batch.geometry.shape, batch.device)
    keep(found, batch, inputs)


def given(batch: Batch, inputs: Inputs) -> dict[str, torch.Tensor]:
    """By the buffers' names, all that its whole functions may read."""
    state = inputs.tensors(batch.indices[0]) if batch.geometry.opaque else {}
    is_recorded = inputs.overwrites and torch.is_grad_enabled()  # then the backward pass needs the old values
    slots = {name: state[name].to(batch.program.dtype, copy=is_recorded) for name, _ in batch.geometry.opaque}
    return slots | batch.values(inputs)


def keep(found: Mapping[Result, Value], batch: Batch, inputs: Inputs) -> None:
    for result, value in found.items():
        fitted = value if result.is_for_a_call else batch.fitted(result, value, inputs)
        batch.values(inputs)[result.buffer.name] = fitted


def results(
    call: WholeCall, batch: Batch, inputs: Inputs, tensors: Tensors, lead: Shape, shape: Shape, device: torch.device
) -> dict[Result, Value]:
    """For parameters like the batch's, of which `tensors` have parts of that shape, after the `lead` dimension."""
    hyperparameters, full = inputs.settings[batch.group].hyperparameters, batch.geometry.whole

    def leaf(node: Node) -> Value:
        value = operations.on_host(node, hyperparameters, full)
        return as_scalar(value, device) if isinstance(value, torch.Tensor) else value

    known = operations.evaluate(call.on_host, leaf, widest_float(device), device)

    def argument(node: object) -> object:
        if not isinstance(node, Node) or node in known:
            return known[node] if isinstance(node, Node) else node
        return tensors[node.detail.name] if node.op == "load" else tensors[node.args[0].detail.name] != 0

    args, kwargs = pytrees.mapped(argument, call.arguments)
    with without_autocast(device):
        found, outline = whole.taken_apart(_called(call.whole, args, kwargs, bool(lead)))
    if outline != call.outline:
        raise ValueError(
            f"{call.whole.function.__name__} returned {outline}, but first gave {call.outline}, where Ellipsis "
            "is a tensor or a number: at every step, an @ops.whole function must return the same structure"
        )
    return {x: _checked(call, x, found[x.position], lead, shape_of(x, tensors, shape), device) for x in call.results}


def _called(function: whole.Whole, args: Any, kwargs: Any, is_batch: bool) -> Any:
    while True:
        try:
            return function.unwrapped(args, kwargs) if is_batch else function(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if not interrupts.postpone(interrupt):
                raise


def shape_of(result: Result, tensors: Tensors, shape: Sequence[int]) -> tuple[int, ...]:
    """Beside a part of the parameter that has `shape`."""
    return tuple(tensors[result.slot].shape) if result.slot else result.buffer.level.shape(shape)


def _checked(call: WholeCall, result: Result, value: Value, lead: Shape, wanted: Shape, device: torch.device) -> Value:
    if result.is_for_a_call:
        return value
    value = value if isinstance(value, torch.Tensor) else as_scalar(value, device)
    if result.buffer.level is Level.TENSOR and value.shape[len(lead) :].numel() == 1:
        value = value.reshape(value.shape[: len(lead)]).expand(lead)
    if value.shape != lead + wanted or value.is_complex():
        use = f"the slot {result.slot!r} has" if result.slot else "it first gave"
        raise ValueError(
            f"{call.whole.function.__name__} returned a {value.dtype} tensor of the shape {tuple(value.shape)}, "
            f"but {use} real numbers in the shape {lead + wanted}"
        )
    return value
