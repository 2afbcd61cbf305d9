"""The L2 norm of many tensors, apart from a step."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from steepest.backends.torch.norms import tensor_norms, total_norm
from steepest.binding.inputs import Inputs
from steepest.binding.kernels import KernelLauncher
from steepest.binding.launcher import Record
from steepest.compiler.operands import Operands
from steepest.compiler.program import Program
from steepest.runtime import routing
from steepest.tensors.devices import is_capturing
from steepest.trace.passes import reader


@functools.cache
def _reader(dtype: torch.dtype) -> Program:
    """For a launcher that is asked for its norm and nothing else."""
    return Program(reader(dtype).buffers, (reader(dtype),), torch.float32)


def norm(tensors: Sequence[torch.Tensor], backend: str) -> torch.Tensor:
    """Of all the elements of `tensors`, on the kernels where they can read them. An int8 one is a gradient's codes."""
    inputs = Inputs.of([Operands("a parameter", tensor, tensor, {}) for tensor in tensors])
    unfused, by_device = [], defaultdict[torch.device, dict[int, Record]](dict)
    for index, operands in inputs.operands.items():
        device = operands.grad.device
        if (route := routing.route(operands, "torch" if is_capturing(device) else backend)).backend == "torch":
            unfused.append(operands.grad)
        else:
            by_device[device][index] = Record.of(operands, route, _reader(operands.grad.dtype.to_real()))
    norms = tensor_norms(unfused)
    for launcher in [KernelLauncher.of(records, inputs) for records in by_device.values()]:
        for action in launcher.first_actions(needs_norm=True, by_tensor=False):
            action(inputs)
        norms.append(launcher.norm())
    return total_norm(norms)
