"""The step of a rule that needs whole tensors: a pass that prepares, tensor operations, and a pass that stores."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from steepest.backends import torch as torch_backend
from steepest.engine import eager, layout
from steepest.engine.autocast import without_autocast
from steepest.engine.pipeline import FACTOR, GIVEN, PREPARED, STEP, Pipeline, Signals, arithmetic_dtype
from steepest.engine.routing import Item
from steepest.graph import widest_float
from steepest.interrupts import on_interrupt
from steepest.rules.staged import StagedRule, Tensors, Whole

_BATCH = {"cpu": 1 << 21}  # elements at a time: what stays in the cache, and elsewhere what bounds the temporaries
_LARGEST_BATCH = 1 << 25
_HUGE = 1 << 22  # bytes


def _shape(item: Item) -> tuple[int, ...]:
    return tuple(item.shard.shape if item.shard else item.param.shape)


def is_staged(pipeline: Pipeline, item: Item) -> bool:
    rule = pipeline.rule
    return isinstance(rule, StagedRule) and rule._is_staged(_shape(item))


def batches(items: Mapping[int, Item]) -> list[list[int]]:
    """The keys of `items`, in runs of one group, dtype and device. Within a run, equal shapes are neighbours."""
    alike = defaultdict(list)
    for key in sorted(items, key=lambda key: _shape(items[key])):
        alike[items[key].group, items[key].param.dtype, items[key].param.device].append(key)
    runs: list[list[int]] = []
    for (_, _, device), keys in alike.items():
        room = -1
        for key in keys:
            size = math.prod(_shape(items[key]))
            if size > room:
                runs.append([])
                room = _BATCH.get(device.type, _LARGEST_BATCH)
            runs[-1].append(key)
            room -= size
    return runs


def _with(item: Item, rule: StagedRule, extra: Tensors) -> Item:
    """`item` for an elementwise pass: with `extra`, and without its shaped slots."""
    return item._replace(state={**{key: item.state[key] for key in item.state if key not in rule._SHAPED}, **extra})


def _room(item: Item, rule: StagedRule, make: Callable[..., torch.Tensor]) -> dict[str, torch.Tensor]:
    return {PREPARED + name: make(item.param, dtype=arithmetic_dtype(item.param.dtype)) for name in rule._PREPARES}


def _empty_like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks Linux for huge pages, and torch does not: faulting small ones in costs more than filling them."""
    if param.is_cpu and layout.is_plain(param) and param.is_contiguous() and param.nbytes >= _HUGE:
        return torch.from_numpy(np.empty(param.shape, f"f{dtype.itemsize}"))
    return torch.empty_like(param, dtype=dtype)


def _across(
    pipeline: Pipeline, items: Sequence[Item], prepared: Sequence[Tensors], signals: Signals
) -> list[tuple[Item, Tensors]]:
    """Each item with what its last pass reads, and its new shaped slots."""
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    wholes, device, dtype = [], items[0].param.device, arithmetic_dtype(items[0].param.dtype)
    for item, found in zip(items, prepared, strict=True):
        values = {name: found[PREPARED + name] for name in rule._PREPARES}
        if rule._READS_PARAM:
            values["param"] = item.param.to(dtype)
        if item.shard:
            values = {name: item.shard.gather(value) for name, value in values.items()}
        shaped = {key: item.state[key].to(dtype) for key in rule._SHAPED if key in item.state}
        wholes.append(Whole({**values, **shaped}, item.state[STEP].reshape(()).to(widest_float(device)) + 1))
    skip = pipeline.gate.verdict(eager.signals_on(device, signals)).skipped if pipeline.gate.may_skip else None
    results: list[tuple[Item, Tensors]] = []
    by_shape = itertools.groupby(wholes, key=lambda whole: whole.values[rule._PREPARES[0]].shape)
    with without_autocast(device):
        news = [new for _, alike in by_shape for new in rule._across(list(alike))]
    for item, new in zip(items, news, strict=True):
        given, shaped = {}, {}
        for name, value in new.items():
            if name in rule._SHAPED:
                shaped[name] = value if skip is None else torch.where(skip, item.state[name], value)
            elif GIVEN + name == FACTOR:
                given[FACTOR] = value.to(widest_float(device), copy=True)
            else:
                given[GIVEN + name] = item.shard.cut(value) if item.shard else value
        results.append((_with(item, rule, given), shaped))
    return results


def step(pipeline: Pipeline, item: Item, grad: torch.Tensor, signals: Signals) -> dict[str, torch.Tensor]:
    """The new parameter and state, by tensor operations alone."""
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    prepared = eager.step(pipeline, _with(item, rule, _room(item, rule, torch.zeros_like)), grad, signals)
    ((last, shaped),) = _across(pipeline, [item], [prepared], signals)
    return {**eager.step(pipeline, last, grad, signals), **shaped}


def step_(pipeline: Pipeline, items: Sequence[Item], signals: Signals, run: Callable[[Sequence[Item]], None]) -> None:
    """Step one batch in place. `run` makes an elementwise pass over the items that it is given."""
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    # A skipped pass writes nothing, and a decomposition may refuse whatever happened to lie there.
    rooms = [_room(item, rule, torch.zeros_like if pipeline.gate.may_skip else _empty_like) for item in items]
    run([_with(item, rule, room) for item, room in zip(items, rooms, strict=True)])
    results = _across(pipeline, items, rooms, signals)
    lasts = [
        last._replace(state={key: _laid_out(key, value, last) for key, value in last.state.items()})
        for last, _ in results
    ]
    pending = [
        (item.state, shaped, item.state[STEP].clone())
        for item, (_, shaped) in zip(items, results, strict=True)
        if shaped
    ]

    def store_where_stepped() -> None:
        for state, shaped, count in pending:
            if state[STEP] != count:
                torch_backend.store(state, shaped)

    with on_interrupt(store_where_stepped):
        run(lasts)
        for state, shaped, _ in pending:
            torch_backend.store(state, shaped)


def _laid_out(key: str, tensor: torch.Tensor, item: Item) -> torch.Tensor:
    param = item.param
    if key == FACTOR or not key.startswith(GIVEN) or not layout.is_dense(param) or layout.same_order(param, tensor):
        return tensor
    return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)
