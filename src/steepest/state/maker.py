"""Brings a parameter's state, as the optimizer holds it, into the form that a step needs."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from steepest.compiler.pipeline import Pipeline
from steepest.distributed import sharded_state
from steepest.formats import average
from steepest.internals import sharding
from steepest.state import forms


class Completed(NamedTuple):
    """A parameter's state, ready for a step."""

    param: torch.Tensor
    entries: Mapping[str, torch.Tensor]
    local: Mapping[str, torch.Tensor]  # this rank's part of each
    obsolete: Iterable[str]  # the keys of another form of a slot


class StateMaker:
    """Completes the states of many parameters, while their groups' settings stay as they are."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, forms.FirstState] = {}
        self._pipelines: dict[Hashable, Pipeline] = {}

    def _at(self, pipeline: Pipeline, whole: torch.Size, name: str = "a parameter") -> Pipeline:
        if not pipeline.table.by_shape:
            return pipeline
        key = id(pipeline), whole
        return self._pipelines.get(key) or self._pipelines.setdefault(key, pipeline.at(whole, name))

    def _first(self, param: torch.Tensor, pipeline: Pipeline, whole: torch.Size) -> forms.FirstState:
        key = id(pipeline.rule), pipeline.table, forms.FirstState.key(param, whole)
        return self._firsts.get(key) or self._firsts.setdefault(key, forms.FirstState(param, pipeline, whole))

    def fresh(self, params: list[torch.Tensor], pipeline: Pipeline) -> list[forms.Tensors]:
        """The entries of plain parameters without state, which have one dtype, device and shape."""
        shape = params[0].shape
        return self._first(params[0], self._at(pipeline, shape), shape).lacking(params, shape, {})

    def complete(
        self, name: str, param: torch.Tensor, old: Mapping[str, Any] | None, pipeline: Pipeline, row_major: bool = False
    ) -> Completed:
        """`row_major`: whatever the parameter's layout, as a quantized gradient is."""
        general, pipeline = pipeline.table, self._at(pipeline, param.shape, name)
        table, part, whole = pipeline.table, sharding.local(param), param.shape
        is_whole, part = part is param, part.contiguous() if row_major else part
        forms.check_keys(name, old or (), general, table, whole)
        average.check_rows(name, old or {}, part)
        given, kept = {key: value for key, value in old.items() if key in table.entries} if old else {}, {}
        if given:
            local = sharded_state.to_local(name, param, given, table)
            forms.check(name, part, local, pipeline, whole)
            kept = forms.kept(part, local, pipeline, whole)
        entries = self._first(part, pipeline, whole).completed(part, kept, whole)
        obsolete = given.keys() - entries.keys() if given else ()
        if is_whole:
            return Completed(param, entries, entries, obsolete)
        sharded = sharded_state.from_local(param, entries, table)
        return Completed(param, sharded, sharded_state.to_local(name, param, sharded, table), obsolete)
