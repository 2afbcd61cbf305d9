"""Brings a parameter's state, as the optimizer holds it, into the form that a step needs."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from steepest.engine import state
from steepest.engine.pipeline import Pipeline
from steepest.optim import sharded_state, shards


class Completed(NamedTuple):
    """A parameter's state, ready for a step."""

    param: torch.Tensor
    entries: Mapping[str, torch.Tensor]
    local: Mapping[str, torch.Tensor]  # this rank's part of each
    obsolete: Iterable[str]  # the keys of another form of a slot


class StateMaker:
    """Completes the states of many parameters, while their groups' settings stay as they are."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, state.FirstState] = {}

    def _first(self, param: torch.Tensor, pipeline: Pipeline, whole: torch.Size) -> state.FirstState:
        key = id(pipeline), state.FirstState.key(param, whole)
        return self._firsts.get(key) or self._firsts.setdefault(key, state.FirstState(param, pipeline, whole))

    def start(self, param: torch.Tensor, pipeline: Pipeline) -> Completed:
        """`complete`, for a plain parameter without state."""
        entries = self._first(param, pipeline, shape := param.shape).completed(param, {}, shape)
        return Completed(param, entries, entries, ())

    def complete(self, name: str, param: torch.Tensor, old: Mapping[str, Any] | None, pipeline: Pipeline) -> Completed:
        table, part, whole = pipeline.table, shards.local(param), param.shape
        given, kept = {key: value for key, value in old.items() if key in table.entries} if old else {}, {}
        if given:
            local = sharded_state.to_local(name, param, given, table)
            state.check(name, part, local, pipeline, whole)
            kept = state.kept(part, local, pipeline, whole)
        entries = self._first(part, pipeline, whole).completed(part, kept, whole)
        obsolete = given.keys() - entries.keys() if given else ()
        if part is param:
            return Completed(param, entries, entries, obsolete)
        sharded = sharded_state.from_local(param, entries, table)
        return Completed(param, sharded, sharded_state.to_local(name, param, sharded, table), obsolete)
