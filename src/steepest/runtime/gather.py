"""The sparse rows that the kernels cannot take where they lie are copied out, stepped, and put back.

The copies are padded to one of a few lengths, so that a launcher serves many steps.
"""

import math
from typing import NamedTuple

import torch

from steepest.backends.torch.norms import tensor_norm
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Record
from steepest.compiler.operands import Operands
from steepest.formats.entries import GRAD, PARAM
from steepest.runtime import sparse_rows
from steepest.tensors.devices import as_scalar
from steepest.tensors.layout import as_real
from steepest.trace.graph import BLOCK, Level

Index = tuple[torch.Tensor, ...]
_KEPT = 1 << 15  # elements


class _Copy(NamedTuple):
    table: torch.Tensor
    places: Index
    rows: torch.Tensor


def prepare(index: int, record: Record, inputs: Inputs, kept: dict[object, torch.Tensor]) -> Operands:
    """Put a table's copies in its place among the `operands`. Only that of its gradient has been filled.

    Args:
        kept: Small copies of earlier steps. Making one takes longer than stepping it.
    """

    def memory(name: str, like: torch.Tensor, *shape: int) -> torch.Tensor:
        if (found := kept.get((name, shape))) is None or torch.is_grad_enabled():
            found = like.new_zeros(shape)
            if found.numel() <= _KEPT and not torch.is_grad_enabled():
                kept[name, shape] = found
        return found

    table, program, tensors = inputs.sparse[index], record.program, inputs.tensors(index)
    grad = sparse_rows.summed(*table)
    if program.passes[-1].has_blocks:
        values, places = _blocks(grad)
        blocks = _padded(places[Level.BLOCK][0].numel())
        lengths = {Level.BLOCK: blocks, Level.ELEMENT: blocks * BLOCK}
    else:
        values, rows = _rows(grad, must_be_whole=not program.is_elementwise)
        places = {Level.ELEMENT: rows, Level.ROW: rows}
        lengths = dict.fromkeys(places, _padded(values.shape[0]))
    state, copies = {}, inputs.scratch.setdefault(index, [])
    for name, _, level, _ in program.buffers[1:]:
        state[name] = tensor = tensors[name]
        if name in program.used:
            copy = memory(name, tensor, lengths[level], *tensor.shape[len(places[level]) :])
            copies.append(_Copy(tensor, places[level], copy))
            state[name] = as_real(copy)
    padded = memory(GRAD, values, lengths[Level.ELEMENT], *values.shape[1:]).fill_(-0.0)
    padded[: values.shape[0]] = values
    own = record.group, record.seed, record.bucket
    inputs.operands[index] = Operands(table.name, state.pop(PARAM), as_real(padded), state, *own)
    return inputs.operands[index]


def fill(index: int, inputs: Inputs) -> None:
    for table, places, rows in inputs.scratch[index]:
        if len(places) == 1 and not torch.is_grad_enabled():
            torch.index_select(table, 0, places[0], out=rows[: places[0].numel()])
        else:
            rows[: places[0].numel()] = table[places]


def gauge(index: int, group: int, inputs: Inputs) -> None:
    """Before the rows are put back. The norm of the whole table is left to whoever asks."""
    if inputs.settings[group].track_norms and (index,) not in inputs.gauges:
        table, places, rows = inputs.scratch[index][0]
        after = rows[: places[0].numel()].detach().to(torch.promote_types(rows.dtype, torch.float32))
        change = after - table.detach()[places]
        grad, update = tensor_norm(inputs.operands[index].grad.detach()), tensor_norm(change)
        grad = grad / as_scalar(inputs.shared[1], grad.device)
        inputs.gauges[index,] = torch.stack([grad.square(), -torch.ones_like(grad), update.square()])[None]


def scatter(index: int, inputs: Inputs) -> None:
    for table, places, rows in inputs.scratch[index]:
        if len(places) == 1 and not torch.is_grad_enabled():
            table.index_copy_(0, places[0], rows[: places[0].numel()])
        else:
            table.index_put_(places, rows[: places[0].numel()])


def _padded(count: int) -> int:
    """By up to a quarter. Padding could give a derivative a NaN."""
    unit = 1 if torch.is_grad_enabled() else 1 << max(0, count.bit_length() - 3)
    return -(-count // unit) * unit


def _rows(grad: sparse_rows.Summed, must_be_whole: bool) -> tuple[torch.Tensor, Index]:
    """The values, and where they belong. A rule that reduces along a row needs all of it."""
    if grad.values.ndim > 1 or not must_be_whole:
        return grad.values, grad.indices
    indices, values = torch.stack(grad.indices), grad.values
    rows, positions = indices[:-1].unique_consecutive(dim=1, return_inverse=True)
    return values.new_zeros(rows.shape[1], grad.shape[-1]).index_put((positions, indices[-1]), values), tuple(rows)


def _blocks(grad: sparse_rows.Summed) -> tuple[torch.Tensor, dict[Level, Index]]:
    """The same for every block that a row reaches into, with -0.0 for its other elements, as on the kernels."""
    lengths, width = grad.shape[: len(grad.indices)], math.prod(grad.values.shape[1:])
    offsets = sparse_rows.flattened(grad.indices, lengths)
    offsets = (offsets[:, None] * width + torch.arange(width, device=offsets.device)).flatten()
    blocks, positions = (offsets // BLOCK).unique_consecutive(return_inverse=True)
    elements = (blocks[:, None] * BLOCK + torch.arange(BLOCK, device=offsets.device)).flatten()
    elements = elements[elements < grad.shape.numel()]
    values = grad.values.new_full(elements.shape, -0.0)
    values[positions * BLOCK + offsets % BLOCK] = grad.values.flatten() + 0.0
    return values, {Level.ELEMENT: torch.unravel_index(elements, grad.shape), Level.BLOCK: (blocks,)}
