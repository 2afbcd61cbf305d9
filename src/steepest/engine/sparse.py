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
from steepest.engine.pipeline import Pipeline
from steepest.engine.procedure import Procedure
from steepest.engine.tracing import Settings


class Taken(NamedTuple):
    """A sparse gradient, with its indices checked and in order."""

    name: str
    grad: torch.Tensor
    lookups: Lookups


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
        self._started = WeakIdKeyDictionary()  # flags on a GPU that are known to be set

    def replace(self, tables: Mapping[int, Settings], inputs: Inputs) -> tuple[dict[int, Taken], list[int]]:
        """Put stand-ins in place of these gradients, which are all the sparse ones.

        Returns those that are stepped by rows, and the indices whose way is now another.
        """
        taken, old = {}, self.ways
        self.ways = {index: way for index, way in old.items() if inputs.grads[index] is None}
        for index, settings in tables.items():
            name, param, grad = inputs.name(index), inputs.params[index], inputs.grads[index]
            pipeline, is_alike = settings.pipeline, grad.dtype == param.dtype
            spares = pipeline.lazy or (pipeline.rests_without_gradient and settings.can_step_rows(param))
            # The parameter itself is checked with its stand-in.
            if not (spares and is_alike and (grad.shape, grad.device) == (param.shape, param.device)):
                routing.check(name, param, grad, pipeline)
            if not lookups.has_rows(grad):
                inputs.grads[index] = grad.to_dense()
                continue
            found = Taken(name, grad, lookups.of(name, grad, self._may_compile))
            if spares:
                taken[index], inputs.grads[index] = found, param
                self.ways[index] = Way.LOOKUPS if is_alike else Way.GATHERED
            else:
                inputs.grads[index], self.ways[index] = self._dense(param, found), Way.DENSE
        if self.ways == old:
            return taken, []
        switched = [index for index in old.keys() | self.ways.keys() if old.get(index) != self.ways.get(index)]
        for index in switched:
            if old.get(index) is Way.DENSE:
                self._copies.pop(inputs.params[index], None)
        return taken, switched

    def _dense(self, param: torch.Tensor, found: Taken) -> torch.Tensor:
        summed, dtype = lookups.summed(*found), found.grad.dtype
        if torch.is_grad_enabled():  # autograd may keep it
            return summed.to_dense()
        if param not in self._copies or self._copies[param].key != _DenseCopy.key_of(param, dtype):
            self._copies[param] = _DenseCopy(param, dtype)
        copy: _DenseCopy = self._copies[param]
        return copy.of(summed)

    def start(self, index: int, pipeline: Pipeline, inputs: Inputs) -> None:
        """Until a table's first real step, a dense one would renew some entries in all rows. A lazy one cannot."""
        copies = pipeline.rule._copies_of_weights() + [(EMA, EMA_STEPS)] * pipeline.table.averaged
        firsts = [(key, flag, inputs.params[index]) for key, flag in copies]
        firsts += [(key, STEP, value) for key, value in pipeline.first_values if pipeline.clipping.may_skip]
        state = inputs.state(index) if firsts else {}
        for key, flag, value in firsts:
            if key in state and not self._is_set(state[flag]):
                as_real(state[key]).copy_(as_real(value) if isinstance(value, torch.Tensor) else value)

    @torch.no_grad()
    def catch_up(self, tables: Mapping[int, Taken], inputs: Inputs, skips: Findings | None) -> None:
        """Bring the average of the looked-up rows up to date, before they change."""
        flags = skips.skipped(tables) if skips else torch.zeros(len(tables), dtype=torch.bool, device="cpu")
        for index, skipped in zip(tables, flags.tolist() if flags.is_cpu else flags, strict=True):
            (_, grad, found), weights, state = tables[index], inputs.params[index], inputs.state(index)
            if skipped is not True:
                rows = found.keys // math.prod(grad.shape[1 : grad.sparse_dim()])
                rows = rows.unique_consecutive() if rows.is_cpu else rows.clamp(max=len(weights) - 1)
                average.catch_up_rows(state, weights, rows, skipped)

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
