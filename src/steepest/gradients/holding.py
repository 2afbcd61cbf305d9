"""Which gradients are held in 8 bits, and what a step or a norm is given for them."""

from collections.abc import Callable
from typing import Any

import torch

from steepest.binding.inputs import Inputs
from steepest.gradients.store import Store
from steepest.gradients.tensor import QuantizedGrad, can_encode
from steepest.internals import sharding, subclasses
from steepest.state.forms import SMALLEST_QUANTIZED
from steepest.trace.graph import Value


def matters(param: torch.Tensor) -> bool:
    """Whether `quantize` may do anything for it."""
    return param.numel() >= SMALLEST_QUANTIZED or sharding.local(param) is not param


def quantize(param: torch.Tensor, backend: str, clock: Callable[[], tuple[int, Value]]) -> None:
    """Of a gradient that has just arrived, or been added to."""
    grad = param.grad
    if isinstance(part := sharding.local(grad), QuantizedGrad):
        part.store.quantize()
    elif grad is None or grad.requires_grad or (part is grad and subclasses.is_view(grad)):
        return  # autograd follows it, or it lies in a buffer that the user reads and writes
    elif grad.numel() < SMALLEST_QUANTIZED or not can_encode(part):
        release_buffer(grad)
    else:
        store = Store(part, backend, clock)
        store.take("encode", part, store.whole)
        if part is grad:
            param.grad = QuantizedGrad.of(store)
        else:
            sharding.set_local(grad, QuantizedGrad.of(store))


def release_buffer(grad: Any) -> None:
    """FSDP2 cuts a layer's gradients from one buffer, all of which the smallest would keep alive."""
    if (
        (part := sharding.local(grad)) is not grad
        and can_encode(part)
        and part.untyped_storage().nbytes() > part.nbytes
    ):
        sharding.set_local(grad, part.clone())


def unwrap(inputs: Inputs, group_of: Callable[[int], int]) -> None:
    for index in inputs.indices:
        if (grad := inputs.grads[index]) is not None and inputs.settings[group_of(index)].grad_dtype:
            if grad.dtype == torch.int8:  # it would pass for codes
                raise TypeError(f"the gradient of {inputs.name(index)} is torch.int8; it must be a float")
            inputs.grads[index] = stored(grad)


def stored(grad: torch.Tensor) -> torch.Tensor:
    """What the kernels can read of a gradient: its codes, or else plain values."""
    if not isinstance(grad, QuantizedGrad):
        return grad
    if grad.store.plain is not None:
        return grad.within(grad.store.plain, grad.store.whole)
    return grad.clone() if (codes := grad.codes()) is None else codes
