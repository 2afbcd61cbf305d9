"""The averages of the parameters that a step leaves out. The kernels have taken care of the others."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from steepest import internals
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.distributed import shards
from steepest.formats import average
from steepest.formats.entries import EMA, EMA_ROWS, EMA_SHARE, EMA_STEPS, EMA_TIME
from steepest.internals import sharding
from steepest.runtime.actions import Actions
from steepest.runtime.group_inputs import GroupInputs, Members
from steepest.runtime.statistics import GradStatistics
from steepest.state import forms
from steepest.tensors.devices import moved
from steepest.tensors.layout import as_real

State = dict[str, Any]
_SCALARS = (EMA_STEPS, EMA_SHARE, EMA_TIME)


class _Left(NamedTuple):
    group: int
    number: int  # among all the parameters
    param: torch.Tensor
    has_gradient: bool


class Resting:
    """Keeps every average in step with the optimizer, whichever parameters have gradients."""

    def __init__(self) -> None:
        self._averaged: list[bool] = []  # by group
        self._seen: object = None  # what changes when an average may be new

    def before_step(self, settings: Sequence[Settings], members: Members, states: dict[Any, State]) -> None:
        """An average that is switched off stops at the weights of its last step."""
        if (averaged := [group.table.averaged for group in settings]) == self._averaged:
            return
        for _, _, param in _each(members, [not each for each in averaged]) if states else ():
            if EMA_SHARE in (own := states.get(param, {})):
                with torch.no_grad():
                    average.catch_up(own if EMA_ROWS in own else _local(own), sharding.local(param))
        self._averaged, self._seen = averaged, None

    @torch.no_grad()
    def after_step(
        self, actions: Actions, members: Members, states: dict[Any, State], inputs: GroupInputs, early: Container[int]
    ) -> None:
        """`early` has the indices of the parameters that took their step in the backward pass."""
        grads, indices, clipping = inputs.grads, inputs.indices, inputs.settings[0].clipping
        may_rest = clipping.by_tensor and clipping.may_skip  # with a gradient too
        is_last = inputs.only is None  # until then, one without a gradient may still get it
        if may_rest or (is_last and any(grad is None for grad in grads)):
            left = {
                param: _Left(group, index, param, grads[index] is not None)
                for group, index, param in _each(members, self._averaged, indices)
                if (is_last if grads[index] is None else may_rest)
                and _has_average(param, states)
                and index not in early
            }
            _count(inputs.settings, actions.skips() if left else None, left.values(), states)
        self._seen = None if inputs.has_new_average else self._seen
        if is_last and (seen := (members, len(states))) != self._seen:
            self._agree(inputs.settings, members, states)
            self._seen = seen

    def _agree(self, settings: Sequence[Settings], members: Members, states: dict[Any, State]) -> None:
        """An average that starts late, as that of a thawed layer, joins the warm-up where the others are."""
        found = [(group, states.get(param, {})) for group, _, param in _each(members, self._averaged)]
        if not (found := [(group, own) for group, own in found if EMA_STEPS in own]):
            return
        device = found[0][1][EMA_STEPS].device
        counts = torch.stack([moved(own[EMA_STEPS], device) for _, own in found]).abs()
        is_late, most = counts < counts.max(), counts.max()
        for index in is_late.nonzero().flatten().tolist() if is_late.is_cpu else range(len(found)):
            group, own = found[index]
            pipeline, steps = settings[group].pipeline, own[EMA_STEPS]
            count = moved(most, steps.device)
            share = average.share_at(count, pipeline.ema_decay, pipeline.ema_warmup)
            average.set_share(own, torch.where(steps.abs() < count, share, own[EMA_SHARE]))
            steps.copy_(torch.where(steps > 0, count, -count))


def _each(members: Members, chosen: Sequence[bool], indices: range | None = None) -> Iterator[tuple[int, int, Any]]:
    """The parameters of the chosen groups, each after its group's index and its own."""
    for index in indices or range(len(members.params)):
        if chosen[group := members.group(index)]:
            yield group, index, members.params[index]


def _has_average(param: torch.Tensor, states: dict[Any, State]) -> bool:
    """Or needs one. A parameter that has been frozen from the start is its own average, which spares a copy."""
    if torch.nn.parameter.is_lazy(param):
        return False
    return (param.requires_grad and param.numel() > 0) or EMA in states.get(param, ())


def _count(
    settings: Sequence[Settings], skips: GradStatistics | None, left: Collection[_Left], states: dict[Any, State]
) -> None:
    """The step counts for these, unless it was skipped as a whole, or they have taken it."""
    alike = defaultdict(list)
    for each in left:
        own = _started(each.param, states[each.param], settings[each.group].pipeline)
        alike[each.group, each.has_gradient, own[EMA].dtype, own[EMA_STEPS].device, EMA_TIME in own].append(each)
    for (group, has_gradient, *_), rows in alike.items():
        counts = None
        if skips:
            counts = ~skips.skips_all().expand(len(rows))
            counts = counts & skips.skipped([each.number for each in rows]) if has_gradient else counts
            if counts.is_cpu:
                rows, counts = list(itertools.compress(rows, counts.tolist())), None
        if rows:
            _take_in(settings[group].pipeline, {each.param: states[each.param] for each in rows}, counts)


def _started(param: torch.Tensor, own: State, pipeline: Pipeline) -> State:
    if EMA not in own:
        own.update(forms.first_average(sharding.local(param), pipeline))
        own[EMA] = shards.like(param, own[EMA])
        if pipeline.lazy and param.ndim and not shards.is_sharded(param):  # perhaps a table that is yet to be used
            average.start_rows(own)
    return own


def _local(own: State) -> State:
    return own | {EMA: sharding.local(own[EMA])}


def _take_in(pipeline: Pipeline, states: dict[torch.Tensor, State], counts: torch.Tensor | None) -> None:
    """As a kernel would. `counts` says for each whether this step does, where only a GPU knows."""
    scalars = {key: [own[key] for own in states.values()] for key in _SCALARS if key in next(iter(states.values()))}
    old = {key: torch.stack(values) for key, values in scalars.items()}
    new, shares = pipeline.counted(old), torch.where(old[EMA_STEPS] > 0, old[EMA_SHARE], 1)
    if counts is not None:
        counts = counts.to(shares.device)
        new, shares = {key: torch.where(counts, new[key], old[key]) for key in old}, shares * counts
    averages = [as_real(sharding.local(own[EMA])) for own in states.values()]
    shares = shares.to(averages[0].dtype)
    rows = zip(states.items(), averages, shares.tolist() if shares.is_cpu else shares.unbind(), strict=True)
    # A table that has started catches up by rows.
    work = [(x, as_real(sharding.local(p)), s) for (p, own), x, s in rows if EMA_ROWS not in own or own[EMA_STEPS] <= 0]
    if alike := [each for each in work if each[0].dtype == each[1].dtype]:
        internals.foreach_lerp_(*zip(*alike, strict=True))
    for target, weights, share in (each for each in work if each[0].dtype != each[1].dtype):
        target.lerp_(weights.to(target.dtype), share)
    for key, values in scalars.items():
        internals.foreach_copy_(values, torch.as_tensor(new[key], dtype=old[key].dtype).expand(len(values)).unbind())
