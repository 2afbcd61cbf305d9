"""The step of a rule that needs whole tensors: a pass that prepares, tensor operations, and a pass that stores."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from steepest.backends import torch as torch_backend
from steepest.engine import eager, layout
from steepest.engine.autocast import without_autocast
from steepest.engine.clipping import GradStats
from steepest.engine.entries import STEP
from steepest.engine.fused import Launchers, Row
from steepest.engine.operands import Operands
from steepest.engine.pipeline import FACTOR, GIVEN, PREPARED, Pipeline, arithmetic_dtype
from steepest.engine.tracing import Settings
from steepest.graph import widest_float
from steepest.interrupts import on_interrupt
from steepest.rules.staged import StagedRule, Tensors, Whole

_BATCH = {"cpu": 1 << 21}  # elements at a time: what stays in the cache, and elsewhere what bounds the temporaries
_LARGEST_BATCH = 1 << 25
_HUGE = 1 << 22  # bytes


def _shape(operands: Operands) -> tuple[int, ...]:
    return tuple(operands.shard.shape if operands.shard else operands.param.shape)


def is_staged(pipeline: Pipeline, operands: Operands) -> bool:
    rule = pipeline.rule
    return isinstance(rule, StagedRule) and rule._is_staged(_shape(operands))


def batches(params: Mapping[int, Operands]) -> list[list[int]]:
    """The keys of `params`, in runs of one group, dtype and device. Within a run, equal shapes are neighbours."""
    alike = defaultdict(list)
    for key in sorted(params, key=lambda key: _shape(params[key])):
        alike[params[key].group, params[key].param.dtype, params[key].param.device].append(key)
    runs: list[list[int]] = []
    for (_, _, device), keys in alike.items():
        free = -1
        for key in keys:
            size = math.prod(_shape(params[key]))
            if size > free:
                runs.append([])
                free = _BATCH.get(device.type, _LARGEST_BATCH)
            runs[-1].append(key)
            free -= size
    return runs


def _with(operands: Operands, rule: StagedRule, extra: Tensors) -> Operands:
    """`operands` for an elementwise pass: with `extra`, and without its shaped slots."""
    return operands._replace(
        state={**{key: operands.state[key] for key in operands.state if key not in rule._SHAPED}, **extra}
    )


def _scratch(operands: Operands, rule: StagedRule, make: Callable[..., torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        PREPARED + name: make(operands.param, dtype=arithmetic_dtype(operands.param.dtype)) for name in rule._PREPARES
    }


def _empty_like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks Linux for huge pages, and torch does not: faulting small ones in costs more than filling them."""
    if param.is_cpu and layout.is_plain(param) and param.is_contiguous() and param.nbytes >= _HUGE:
        return torch.from_numpy(np.empty(param.shape, f"f{dtype.itemsize}"))
    return torch.empty_like(param, dtype=dtype)


def _across(
    pipeline: Pipeline, batch: Sequence[Operands], prepared: Sequence[Tensors], stats: GradStats
) -> list[tuple[Operands, Tensors]]:
    """Each parameter with what its last pass reads, and its new shaped slots."""
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    wholes, device, dtype = [], batch[0].param.device, arithmetic_dtype(batch[0].param.dtype)
    for operands, found in zip(batch, prepared, strict=True):
        values = {name: found[PREPARED + name] for name in rule._PREPARES}
        if rule._READS_PARAM:
            values["param"] = operands.param.to(dtype)
        if operands.shard:
            values = {name: operands.shard.gather(value) for name, value in values.items()}
        shaped = {key: operands.state[key].to(dtype) for key in rule._SHAPED if key in operands.state}
        wholes.append(Whole({**values, **shaped}, operands.state[STEP].reshape(()).to(widest_float(device)) + 1))
    skip = pipeline.clipping.decide(stats.on(device)).skipped if pipeline.clipping.may_skip else None
    results: list[tuple[Operands, Tensors]] = []
    by_shape = itertools.groupby(wholes, key=lambda whole: whole.values[rule._PREPARES[0]].shape)
    with without_autocast(device):
        news = [new for _, alike in by_shape for new in rule._across(list(alike))]
    for operands, new in zip(batch, news, strict=True):
        given, shaped = {}, {}
        for name, value in new.items():
            if name in rule._SHAPED:
                shaped[name] = value if skip is None else torch.where(skip, operands.state[name], value)
            elif GIVEN + name == FACTOR:
                given[FACTOR] = value.to(widest_float(device), copy=True)
            else:
                given[GIVEN + name] = operands.shard.cut(value) if operands.shard else value
        results.append((_with(operands, rule, given), shaped))
    return results


def step(pipeline: Pipeline, operands: Operands, stats: GradStats) -> dict[str, torch.Tensor]:
    """The new parameter and state, by tensor operations alone."""
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    prepared = eager.step(pipeline, _with(operands, rule, _scratch(operands, rule, torch.zeros_like)), stats)
    ((last, shaped),) = _across(pipeline, [operands], [prepared], stats)
    return {**eager.step(pipeline, last, stats), **shaped}


def _one_pass(settings: Settings, batch: Sequence[Operands], backends: Sequence[str], stats: GradStats) -> None:
    fused = []
    for operands, backend in zip(batch, backends, strict=True):
        program = settings.program(operands)  # for the torch back end too, so that a faulty rule fails alike everywhere
        if backend == "torch":
            eager.step_(settings, operands, stats)
        else:
            fused.append((operands, Row.of(operands, backend, program)))
    if fused:
        launchers = Launchers.ready(fused, settings.numbers)
        launchers.share(stats, settings.pipeline.clipping.loss_scaled)
        launchers.run()


def step_(settings: Settings, batch: Sequence[Operands], backends: Sequence[str], stats: GradStats) -> None:
    """Step one batch in place, each parameter's elementwise passes on its own back end."""
    pipeline, run = settings.pipeline, functools.partial(_one_pass, settings, backends=backends, stats=stats)
    rule = pipeline.rule
    assert isinstance(rule, StagedRule)
    # A skipped pass writes nothing, and a decomposition may refuse whatever happened to lie there.
    scratches = [
        _scratch(operands, rule, torch.zeros_like if pipeline.clipping.may_skip else _empty_like) for operands in batch
    ]
    run([_with(operands, rule, scratch) for operands, scratch in zip(batch, scratches, strict=True)])
    results = _across(pipeline, batch, scratches, stats)
    lasts = [
        last._replace(state={key: _laid_out(key, value, last) for key, value in last.state.items()})
        for last, _ in results
    ]
    pending = [
        (operands.state, shaped, operands.state[STEP].clone())
        for operands, (_, shaped) in zip(batch, results, strict=True)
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


def _laid_out(key: str, tensor: torch.Tensor, operands: Operands) -> torch.Tensor:
    param = operands.param
    if key == FACTOR or not key.startswith(GIVEN) or not layout.is_dense(param) or layout.same_order(param, tensor):
        return tensor
    return layout.copy_like(param, tensor)
