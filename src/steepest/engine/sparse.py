"""A plan's sparse gradients: which way each takes, and the dense tensor that stands in for it.

With a stand-in, a table is checked, watched and given its state like any other parameter.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from steepest.backends.lookups import Lookups
from steepest.backends.torch import as_real
from steepest.engine import average, lookups, probe, routing
from steepest.engine.entries import EMA, EMA_STEPS, STEP
from steepest.engine.findings import Findings
from steepest.engine.inputs import Inputs
from steepest.engine.operands import Operands, Route, Way
from steepest.engine.procedure import Procedure
from steepest.engine.tracing import Settings


class Taken(NamedTuple):
    """A sparse gradient, with its indices checked and in order."""

    name: str
    grad: torch.Tensor
    lookups: Lookups


class _Table(NamedTuple):
    """What follows from a sparse gradient's description and its group's settings."""

    key: object
    name: str
    way: Way | None  # None: it has no rows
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
        self.ways: dict[int, Way] = {}  # of the parameters whose last gradient was sparse. LOOKUPS: if it can be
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
            param, way = inputs.params[index], None
            if grad.is_sparse:
                table = self._table(index, settings, inputs)
                if way := table.way:
                    found = Taken(table.name, grad, lookups.of(table.name, grad, table.memory))
                if way is not None and way is not Way.DENSE:
                    taken[index], inputs.grads[index] = found, param
                else:
                    with torch.set_grad_enabled(differentiable):
                        inputs.grads[index] = self._dense(param, found) if way else grad.to_dense()
            if way is not self.ways.get(index):
                switched.append(index)
                self._switch(index, param, way)
        return taken, switched

    def _table(self, index: int, settings: Settings, inputs: Inputs) -> _Table:
        """Checked anew only if the gradient or the settings are others. A parameter is checked with its stand-in."""
        param, grad, known = inputs.params[index], inputs.grads[index], self._tables.get(index)
        kinds = type(grad), grad.sparse_dim(), grad.dtype, param.dtype, grad.get_device(), param.get_device()
        key = settings, settings.zeros(), grad.shape, param.shape, kinds
        if known is None or known.key != key:
            pipeline, name = settings.pipeline, inputs.name(index)
            routing.check(name, param, grad, pipeline)
            way: Way | None = Way.DENSE
            if pipeline.lazy or (pipeline.rests_without_gradient and settings.can_step_rows(param)):
                way = Way.LOOKUPS if grad.dtype == param.dtype else Way.GATHERED
            memory = list[torch.Tensor]() if self._may_compile else None
            known = _Table(key, name, way if lookups.has_rows(grad) else None, memory)
            self._tables[index] = known
        return known

    def _switch(self, index: int, param: torch.Tensor, way: Way | None) -> None:
        if self.ways.pop(index, None) is Way.DENSE:
            self._copies.pop(param, None)
        if way is not None:
            self.ways[index] = way

    def _dense(self, param: torch.Tensor, found: Taken) -> torch.Tensor:
        summed, dtype = lookups.summed(*found), found.grad.dtype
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

    def catch_up(self, tables: Mapping[int, tuple[Taken, Route]], inputs: Inputs, skips: Findings | None) -> None:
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


def served(way: Way, route: Route, settings: Settings, operands: Operands) -> tuple[Route, Procedure]:
    """For a table whose stand-in has that route."""
    if way is Way.DENSE:
        return route._replace(way=way), settings.procedure(operands)
    param, procedure = operands.param, settings.for_lookups(operands)
    fits = route.backend != "torch" and procedure.is_elementwise and param.is_contiguous()
    if fits and param.is_cuda and (problem := probe.lookups_problem(param.device)):
        return Route("torch", problem, expected=False, way=Way.GATHERED), procedure
    return route._replace(way=way if fits else Way.GATHERED), procedure
