"""A plan's sparse gradients: which way each takes, and the dense tensor that stands in for it.

With a stand-in, a table is checked, watched and given its state like any other parameter.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from steepest.backends.sparse_rows import SparseRows
from steepest.backends.torch.norms import as_real
from steepest.binding.inputs import Inputs
from steepest.binding.operands import Operands, Route, SparseMode
from steepest.compiler.program import Program
from steepest.compiler.tracing import Settings
from steepest.formats import average
from steepest.formats.entries import EMA, EMA_STEPS, STEP
from steepest.runtime import probe, routing, sparse_rows
from steepest.runtime.statistics import GradStatistics


class Taken(NamedTuple):
    """A sparse gradient, with its indices checked and in order."""

    name: str
    grad: torch.Tensor
    lookups: SparseRows


class _Table(NamedTuple):
    """What follows from a sparse gradient's description and its group's settings."""

    key: object
    name: str
    mode: SparseMode | None  # None: it has no rows
    memory: list[torch.Tensor] | None  # of its last sort


class _DenseCopy:
    """Zeros, but for the rows of the last gradient."""

    def __init__(self, param: torch.Tensor, dtype: torch.dtype) -> None:
        self.key = self.key_of(param, dtype)
        with torch.inference_mode(False):  # later steps may be outside it
            self._tensor = torch.zeros_like(param, dtype=dtype)
        self._rows: tuple[torch.Tensor, ...] = ()

    @staticmethod
    def key_of(param: torch.Tensor, dtype: torch.dtype) -> object:
        return param.shape, param.stride(), param.device, dtype

    def of(self, grad: torch.Tensor) -> torch.Tensor:
        if self._rows:
            self._tensor[self._rows] = 0
        self._rows = tuple(grad.indices())
        return self._tensor.index_put_(self._rows, grad.values().to(self._tensor.dtype))


class SparseGrads:
    def __init__(self, backend: str) -> None:
        self._may_compile = backend != "torch"
        self.modes: dict[
            int, SparseMode
        ] = {}  # of the parameters whose last gradient was sparse. LOOKUPS: if it can be
        self._copies = WeakIdKeyDictionary()  # by parameter, so that a plan which outlives it holds no memory
        self._tables: dict[int, _Table] = {}
        self._started = WeakIdKeyDictionary()  # flags on a GPU that are known to be set

    def replace(
        self, tables: Mapping[int, Settings], inputs: Inputs, differentiable: bool
    ) -> tuple[dict[int, Taken], list[int]]:
        """Put stand-ins in place of those of these gradients that are sparse.

        Returns those that are stepped by rows, and the indices whose way is now another.
        """
        taken: dict[int, Taken] = {}
        switched = []
        for index, settings in tables.items():
            if (grad := inputs.grads[index]) is None:
                continue
            param, mode = inputs.params[index], None
            if grad.is_sparse:
                table = self._table(index, settings, inputs)
                if mode := table.mode:
                    found = Taken(table.name, grad, sparse_rows.of(table.name, grad, table.memory))
                if mode is not None and mode is not SparseMode.DENSE:
                    taken[index], inputs.grads[index] = found, param
                else:
                    with torch.set_grad_enabled(differentiable):
                        inputs.grads[index] = self._dense(param, found) if mode else grad.to_dense()
            if mode is not self.modes.get(index):
                switched.append(index)
                self._switch(index, param, mode)
        return taken, switched

    def _table(self, index: int, settings: Settings, inputs: Inputs) -> _Table:
        """Checked anew only if the gradient or the settings are others. A parameter is checked with its stand-in."""
        param, grad, known = inputs.params[index], inputs.grads[index], self._tables.get(index)
        kinds = type(grad), grad.sparse_dim(), grad.dtype, param.dtype, grad.get_device(), param.get_device()
        key = settings, settings.zeros(), grad.shape, param.shape, kinds
        if known is None or known.key != key:
            pipeline, name = settings.pipeline, inputs.name(index)
            routing.check(name, param, grad, pipeline)
            mode: SparseMode | None = SparseMode.DENSE
            if pipeline.lazy or (pipeline.rests_without_gradient and settings.can_step_rows(param)):
                mode = SparseMode.ROWS if grad.dtype == param.dtype else SparseMode.GATHERED
            memory = list[torch.Tensor]() if self._may_compile else None
            known = _Table(key, name, mode if sparse_rows.has_rows(grad) else None, memory)
            self._tables[index] = known
        return known

    def _switch(self, index: int, param: torch.Tensor, mode: SparseMode | None) -> None:
        if self.modes.pop(index, None) is SparseMode.DENSE:
            self._copies.pop(param, None)
        if mode is not None:
            self.modes[index] = mode

    def _dense(self, param: torch.Tensor, found: Taken) -> torch.Tensor:
        summed, dtype = sparse_rows.summed(*found), found.grad.dtype
        if torch.is_grad_enabled():  # autograd may keep it
            return summed.to_dense()
        if param not in self._copies or self._copies[param].key != _DenseCopy.key_of(param, dtype):
            self._copies[param] = _DenseCopy(param, dtype)
        copy: _DenseCopy = self._copies[param]
        return copy.of(summed)

    def start(self, index: int, settings: Settings, inputs: Inputs) -> None:
        """Until a table's first real step, a dense one would renew some entries in all rows. A lazy one cannot."""
        if not (settings.table.slots or settings.table.averaged):
            return
        pipeline = settings.pipeline
        copies = pipeline.rule._copies_of_weights() + [(EMA, EMA_STEPS)] * pipeline.table.averaged
        firsts = [(key, flag, inputs.params[index]) for key, flag in copies]
        firsts += [(key, STEP, value) for key, value in pipeline.first_values if pipeline.clipping.may_skip]
        state = inputs.state(index) if firsts else {}
        for key, flag, value in firsts:
            if key in state and not self._is_set(state[flag]):
                with torch.set_grad_enabled(settings.differentiable):
                    as_real(state[key]).copy_(as_real(value) if isinstance(value, torch.Tensor) else value)

    def catch_up(self, tables: Mapping[int, tuple[Taken, Route]], inputs: Inputs, skips: GradStatistics | None) -> None:
        """Bring the average of the looked-up rows up to date, before they change."""
        flags = skips.skipped(tables) if skips else None
        skipped = [False] * len(tables) if flags is None else flags.tolist() if flags.is_cpu else flags.unbind()
        for (index, ((name, grad, found), route)), is_skipped in zip(tables.items(), skipped, strict=True):
            weights, state, dims = inputs.params[index].detach(), inputs.state(index), grad.sparse_dim()
            average.check_rows(name, state, weights)
            if is_skipped is not True:
                rows = found.keys // math.prod(grad.shape[1:dims]) if dims > 1 else found.keys
                rows = rows if rows.is_cpu else rows.clamp(max=len(weights) - 1)
                average.catch_up_rows(state, weights, rows, is_skipped, route.backend == "llvm")

    def _is_set(self, flag: torch.Tensor) -> bool:
        """A GPU is waited for only until it is."""
        if flag.is_cpu:
            return flag.item() > 0
        if flag not in self._started and flag > 0:
            self._started[flag] = True
        return flag in self._started


def served(mode: SparseMode, route: Route, settings: Settings, operands: Operands) -> tuple[Route, Program]:
    """For a table whose stand-in has that route."""
    if mode is SparseMode.DENSE:
        return route._replace(mode=mode), settings.program(operands)
    param, program = operands.param, settings.for_sparse_rows(operands)
    fits = route.backend != "torch" and program.is_elementwise and param.is_contiguous()
    if fits and param.is_cuda and (problem := probe.sparse_rows_problem(param.device)):
        return Route("torch", problem, expected=False, mode=SparseMode.GATHERED), program
    return route._replace(mode=mode if fits else SparseMode.GATHERED), program
