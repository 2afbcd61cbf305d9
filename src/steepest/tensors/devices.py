"""What differs from device to device."""

import contextlib
from typing import Any

import torch

from steepest.tensors import layout


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of counts and coefficients: float64, where the device has it."""
    if device.type == "mps" or (device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64):
        return torch.float32
    return torch.float64


def takes_at_once(device: torch.device) -> bool:
    """Whether a copy to it need not be waited for. MPS would read the source later, when that may have been freed."""
    return device.type not in ("cpu", "mps")


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As coefficients on `device`. Only a move to the CPU waits."""
    dtype = widest_float(device)
    if not values.is_cpu:
        return values.to(device).to(dtype)
    if device.type != "cpu" and not values.ndim and can_be_read(values):  # a CUDA graph takes no copy from the host
        return torch.full((), values.item(), dtype=dtype, device=device)
    return values.to(dtype).to(device, non_blocking=takes_at_once(device))


def as_scalar(value: Any, device: torch.device) -> torch.Tensor:
    """A number, or a tensor of one, as a 0-d coefficient on `device`."""
    if isinstance(value, torch.Tensor):
        return moved(value.reshape(()) if value.ndim else value, device)
    return torch.full((), value, dtype=widest_float(device), device=device)


def can_be_read(tensor: torch.Tensor) -> bool:
    """Whether its values can be taken as Python's numbers, with no wait and no loss to autograd or a transform."""
    is_recorded = torch.compiler.is_compiling() or (tensor.requires_grad and torch.is_grad_enabled())
    return tensor.is_cpu and not is_recorded and layout.is_ordinary(tensor)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A block in which operations on `device` run in the dtypes of their arguments."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured there."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "this step would make state or tables, and a CUDA graph would make them anew on every replay: "
            "take one ordinary step, with the same tensors and settings, before the capture"
        )
