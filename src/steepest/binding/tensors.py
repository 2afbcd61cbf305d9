"""The elementwise steps of the torch back end: together where they can be, and else one after the other."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from steepest.backends.torch import executor, pieces
from steepest.backends.torch.norms import is_ordinary
from steepest.binding.operands import Operands
from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.formats.entries import GRAD, PARAM
from steepest.tensors import layout
from steepest.trace.graph import Level, takes_at_once


class _Batch(NamedTuple):
    indices: list[int]
    pieces: list[pieces.Piece]
    seeds: torch.Tensor


class Batches:
    """Keeps the pieces from step to step, and so memory for a pack of each batch, but none of the caller's tensors."""

    def __init__(self) -> None:
        self._key: list[Hashable] = []
        self._batches: list[_Batch] = []

    def step(
        self,
        rows: Mapping[int, tuple[Operands, Program]],
        settings: Sequence[Settings],
        stats: GradSummary,
        norms: Mapping[int, torch.Tensor],
    ) -> set[int]:
        """Step those of `rows` that can be stepped together, and return their indices."""
        if torch.is_grad_enabled():
            return set()
        if (key := [_key(index, *row) for index, row in rows.items()]) != self._key:
            self._key, self._batches = [], []  # the old memory goes first
            self._key, self._batches = key, _batches(rows)
        for indices, own, seeds in self._batches:
            (first, program), members = rows[indices[0]], [rows[index][0] for index in indices]
            given = executor.Given(
                settings[first.group].hyperparameters, stats, seeds, [norms[i] for i in indices if norms]
            )
            executor.run(program.passes[0].pass_, list(map(_row, members)), own, given)
        return {index for batch in self._batches for index in batch.indices}


def _row(operands: Operands) -> pieces.Row:
    return {GRAD: operands.grad, PARAM: operands.param, **operands.state}


def _tensors(operands: Operands) -> tuple[torch.Tensor, ...]:
    return operands.grad, operands.param, *operands.state.values()


def _key(index: int, operands: Operands, program: Program) -> Hashable:
    """Whatever decides a row's place in a batch."""
    param, tensors = operands.param, _tensors(operands)
    if not (is_ordinary(param) and is_ordinary(operands.grad) and {*map(type, tensors)} <= {*layout.PLAIN_TYPES}):
        return index
    is_flat = all(map(torch.Tensor.is_contiguous, tensors))
    grad, *others = map(torch.Tensor.data_ptr, tensors)
    return index, program, operands.group, param.shape, param.device, is_flat, grad in others, *others


def _batches(rows: Mapping[int, tuple[Operands, Program]]) -> list[_Batch]:
    written = {index: [x for x in _tensors(each)[1:] if x.layout is torch.strided] for index, (each, _) in rows.items()}
    in_turn, alike = layout.sharing(written), defaultdict(list)
    for index, (operands, program) in rows.items():
        if index not in in_turn and program.is_elementwise and _fits(operands, program):
            alike[operands.group, operands.param.device, program].append(index)
    batches = []
    for (_, device, program), indices in alike.items():
        indices.sort(key=lambda index: not pieces.is_small(rows[index][0].param.numel(), device))
        members = [rows[index][0] for index in indices]
        own = pieces.of(list(map(_row, members)), program.passes[0].pass_)
        seeds = torch.tensor([each.seed for each in members], dtype=torch.int32, device="cpu")
        batches.append(_Batch(indices, own, seeds.to(device, non_blocking=takes_at_once(device))))
    return batches


def _fits(operands: Operands, program: Program) -> bool:
    scalars = [operands.state[name] for name, _, level in program.buffers if level is Level.TENSOR]
    is_alike = all(not scalar.ndim and scalar.device == operands.param.device for scalar in scalars)
    if not (is_alike and all(map(is_ordinary, _tensors(operands)))):
        return False
    grad, *others = map(torch.Tensor.data_ptr, _tensors(operands))
    return not grad or grad not in others  # it must outlast the first write
