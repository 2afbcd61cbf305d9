"""The looked-up rows that the kernel for lookups cannot take are copied out, stepped, and put back."""

import math

import torch

from steepest.backends.torch.norms import as_real
from steepest.binding.kernels import Launchers
from steepest.binding.operands import Operands
from steepest.binding.scratch import Row
from steepest.binding.tasks import TensorTask
from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import LAST
from steepest.compiler.tracing import Settings
from steepest.formats.entries import PARAM
from steepest.interrupts import on_interrupt
from steepest.runtime import sparse_rows
from steepest.trace.graph import BLOCK, Level

Index = tuple[torch.Tensor, ...]


def step_(settings: Settings, operands: Operands, stats: GradSummary, backend: str) -> None:
    """The gradient is sparse and coalesced."""
    program = settings.for_sparse_rows(operands)
    if settings.table.has_codes(operands.state):
        grad, indices = _blocks(operands.grad)
    else:
        grad, rows = _rows(operands.grad, must_be_whole=not program.is_elementwise)
        indices = {Level.ELEMENT: rows, Level.ROW: rows}
    tensors = {PARAM: operands.param, **operands.state}
    index_of = {buffer.name: indices.get(buffer.level) for buffer in program.buffers}
    copies = {key: _taken(tensor, index_of[key]) for key, tensor in tensors.items()}
    param, *state = map(as_real, copies.values())
    part = Operands("", param, as_real(grad), dict(zip(operands.state, state, strict=True)), seed=operands.seed)
    if backend == "torch":
        TensorTask(0, part, program, settings.hyperparameters, stats, stats.norm).advance(LAST)
    else:
        launchers = Launchers.ready([(part, Row.of(part, backend, program))], settings.hyperparameters)
        launchers.share(stats, settings.clipping.loss_scaled)
        if settings.clipping.by_tensor:
            launchers.set_norms({0: stats.norm})
        launchers.run()

    def put_back() -> None:
        for key, copy in copies.items():
            _put(tensors[key], index_of[key], copy)

    with on_interrupt(put_back):  # writing twice is harmless; stopping half way is not
        put_back()


def _taken(tensor: torch.Tensor, index: Index | None) -> torch.Tensor:
    if index is None:
        return tensor.clone()
    return (tensor.index_select(0, *index) if len(index) == 1 else tensor[index]).resolve_conj().contiguous()


def _put(tensor: torch.Tensor, index: Index | None, values: torch.Tensor) -> None:
    if index is None:
        tensor.copy_(values)
    else:
        tensor.index_put_(index, values)


def _rows(grad: torch.Tensor, must_be_whole: bool) -> tuple[torch.Tensor, Index]:
    """The values, and where they belong. A rule that reduces along a row needs all of it."""
    indices, values = grad.indices(), grad.values()
    if grad.dense_dim() or not must_be_whole:
        return values.contiguous(), tuple(indices)
    rows, positions = indices[:-1].unique_consecutive(dim=1, return_inverse=True)
    return values.new_zeros(rows.shape[1], grad.shape[-1]).index_put((positions, indices[-1]), values), tuple(rows)


def _blocks(grad: torch.Tensor) -> tuple[torch.Tensor, dict[Level, Index]]:
    """The same for every block that a row reaches into, with -0.0 for its other elements, as on the kernels."""
    lengths, width = grad.shape[: grad.sparse_dim()], math.prod(grad.shape[grad.sparse_dim() :])
    offsets = sparse_rows.flattened(grad.indices(), lengths)
    offsets = (offsets[:, None] * width + torch.arange(width, device=grad.device)).flatten()
    blocks, positions = (offsets // BLOCK).unique_consecutive(return_inverse=True)
    elements = (blocks[:, None] * BLOCK + torch.arange(BLOCK, device=grad.device)).flatten()
    elements = elements[elements < grad.numel()]
    values = grad.values().new_full(elements.shape, -0.0)
    values[positions * BLOCK + offsets % BLOCK] = grad.values().flatten() + 0.0
    return values, {Level.ELEMENT: torch.unravel_index(elements, grad.shape), Level.BLOCK: (blocks,)}
