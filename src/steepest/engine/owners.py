"""Has one rank call a parameter's whole functions: the arguments go to that owner, and the results come back."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steepest.engine import batches, transfers, whole_calls
from steepest.engine.operands import Axis
from steepest.engine.procedure import Call, Turn
from steepest.engine.tasks import Task
from steepest.engine.whole_calls import Party
from steepest.graph import AXES, Level

_SHARE = 1 << 24  # the elements that a rank owns in a round, unless one parameter has more


class _Route(NamedTuple):
    """Of one parameter."""

    row: int  # its index in the plan
    axes: Sequence[Axis]
    owner: tuple[int, ...]  # its rank on each axis


class _Round(NamedTuple):
    """Parameters that travel together, along axes of the same groups."""

    routes: list[_Route]
    like: Tensor  # has the dtype and the device of the buffers


class Owners:
    """Every rank must have gradients for the same parameters: it then deals them out as the others do.

    Args:
        spread: From a parameter's index to the axes over which it lies, and the device on which they communicate,
            if that is not its own.
    """

    def __init__(self, spread: Callable[[int], tuple[Sequence[Axis], torch.device | None]]) -> None:
        self._spread = spread
        self._dealt_for: list[int] = []
        self._rounds: list[_Round] = []

    def serve(self, tasks: Sequence[Task], until: Turn) -> None:
        """Advance those tasks whose whole functions need other ranks. Each has a single row."""
        calling = {task.indices[0]: task for task in tasks if task.procedure.calls}
        if list(calling) != self._dealt_for:
            self._rounds, self._dealt_for = list(self._deal(calling)), list(calling)
        for routes, like in self._rounds:
            while jobs := [job for route in routes if (job := _Job.next_of(calling[route.row], route, until))]:
                _serve(jobs, 0, like)
                _raise_failures(jobs)
                for job in jobs:
                    job.finish()

    def _deal(self, tasks: dict[int, Task]) -> Iterator[_Round]:
        """The largest first, each to the rank that has least so far."""
        alike: dict[Hashable, list[tuple[int, int, Sequence[Axis]]]] = defaultdict(list)
        likes = {}
        for index, task in tasks.items():
            (axes, device), procedure = self._spread(index), task.procedure
            if axes := [axis for axis in axes if axis.dim in (None, *AXES) or not procedure.is_matrixwise]:
                has_numbers = any(
                    each.column.level is Level.TENSOR for call in procedure.calls for each in call.results
                )
                like = torch.empty(
                    0, dtype=torch.float64 if has_numbers else procedure.dtype, device=device or task.device
                )
                key: Hashable = (like.dtype, like.device, *[(axis.group, axis.dim is None) for axis in axes])
                geometry = task.parties[0].geometry
                alike[key].append((math.prod(geometry.whole) + sum(dict(geometry.opaque).values()), index, axes))
                likes[key] = like
        for key, members in alike.items():
            ranks = list(itertools.product(*(range(axis.group.size()) for axis in members[0][2])))
            routes, loads = list[_Route](), dict.fromkeys(ranks, 0)
            for size, index, axes in sorted(members, key=lambda member: -member[0]):
                if (least := min(loads.values())) and least + size > _SHARE:
                    yield _Round(routes, likes[key])
                    routes, loads = [], dict.fromkeys(ranks, 0)
                owner = min(ranks, key=loads.__getitem__)
                loads[owner] += size
                routes.append(_Route(index, axes, owner))
            yield _Round(routes, likes[key])


class _Job:
    """One call for one parameter. `values` are this rank's parts of the arguments, and later of the results."""

    def __init__(self, task: Task, call: Call, route: _Route) -> None:
        self.task, self.call, self.route, self.party = task, call, route, task.parties[0]
        self.error: Exception | None = None  # on its owner
        self.has_failed = torch.zeros((), device="meta")  # 1 or 0, which travels with the results
        self.arguments = [
            column for column in whole_calls.loaded(call) if column.level not in (Level.TENSOR, Level.OPAQUE)
        ]
        self.results = [result for result in call.results if not result.is_for_a_call]
        self.shapes = [self.party.geometry.shape]  # of the part that a rank has before each axis, and after the last
        for axis in route.axes:
            self.shapes.append(_resized(self.shapes[-1], axis, sum(axis.lengths)))
        take = self.party.tensors.pop if call is task.procedure.calls[-1] else self.party.tensors.__getitem__
        self.values = [take(column.name) for column in self.arguments]
        if any(axis.dim is None and axis.group.rank() != rank for axis, rank in zip(*route[1:], strict=True)):
            self.values = []  # the owner has its own copy

    @staticmethod
    def next_of(task: Task, route: _Route, until: Turn) -> "_Job | None":
        call = task.reach_call(until)
        return _Job(task, call, route) if call else None

    def finish(self) -> None:
        for result, value in zip(self.results, self.values, strict=True):
            whole_calls.keep(result, value, self.party, self.task.device)
        self.values = []
        self.task.leave_call()


def _raise_failures(jobs: Sequence[_Job]) -> None:
    """On every rank. A GPU checks without being waited for."""
    for job in jobs:
        if job.error:
            raise job.error
    message = f"{jobs[0].call.whole.function.__name__} has raised an exception on the rank that owns a parameter"
    torch._assert_async(torch.stack([job.has_failed for job in jobs]).sum() == 0, message)


def _resized(shape: tuple[int, ...], axis: Axis, length: int) -> tuple[int, ...]:
    return tuple([length if dim == axis.dim else own for dim, own in enumerate(shape, -len(shape))])


def _serve(jobs: Sequence[_Job], depth: int, like: Tensor) -> None:
    """Take the jobs from their arguments to their results, along the axes from `depth` on."""
    if not jobs or depth == len(jobs[0].route.axes):
        _compute(jobs, like)
        return
    axis = jobs[0].route.axes[depth]
    own = [job for job in jobs if job.route.owner[depth] == axis.group.rank()]
    if axis.dim is not None:
        _collect(jobs, own, depth, like)
    _serve(own, depth + 1, like)
    _hand_back(jobs, own, depth, like)


def _collect(jobs: Sequence[_Job], own: Sequence[_Job], depth: int, like: Tensor) -> None:
    group = jobs[0].route.axes[depth].group
    outgoing: list[list[Tensor]] = [[] for _ in range(group.size())]
    incoming: list[list[tuple[int, ...]]] = [[] for _ in outgoing]
    for job in jobs:
        axis, owner = job.route.axes[depth], job.route.owner[depth]
        for (_, _, level), value in zip(job.arguments, job.values, strict=True):
            if axis.cuts(level):
                outgoing[owner].append(value)
                for shapes, length in zip(incoming, axis.lengths, strict=True) if owner == group.rank() else ():
                    shapes.append(level.shape(_resized(job.shapes[depth], axis, length)))
        if owner != group.rank():
            job.values = []
    received = transfers.all_to_all(outgoing, incoming, group, like)
    for job in own:
        axis = job.route.axes[depth]
        for position, (_, dtype, level) in enumerate(job.arguments):
            if axis.cuts(level):
                job.values[position] = axis.joined([next(each).to(like.device, dtype) for each in received])


def _compute(jobs: Sequence[_Job], like: Tensor) -> None:
    alike, device = defaultdict(list), like.device
    for job in jobs:
        alike[id(job.call), id(job.task.numbers), job.shapes[-1], job.party.geometry.whole].append(job)
    for (_, _, shape, _), members in alike.items():
        count = batches.at_a_time(shape, device)
        for batch in (members[start : start + count] for start in range(0, len(members), count)):
            call, numbers = batch[0].call, batch[0].task.numbers
            error = None
            try:
                found = whole_calls.results(call, [_whole_party(job, device) for job in batch], numbers, device)
            except Exception as raised:  # the other ranks are waiting for results
                shapes = [
                    () if x.is_for_a_call else whole_calls.shape_of(x, batch[0].party, shape) for x in call.results
                ]
                error, found = raised, [list(map(like.new_zeros, shapes))] * len(batch)
            for job, values in zip(batch, found, strict=True):
                job.error, job.has_failed = error, like.new_full((), error is not None)
                by_result = dict(zip(call.results, values, strict=True))
                job.values = [by_result.pop(result) for result in job.results]
                job.party.tensors.update({result.column.name: value for result, value in by_result.items()})


def _whole_party(job: _Job, device: torch.device) -> Party:
    tensors = job.party.tensors | {column.name: x for column, x in zip(job.arguments, job.values, strict=True)}
    if job.task.device != device:  # the shards are offloaded
        loaded = ((column.name, tensors[column.name]) for column in whole_calls.loaded(job.call))
        tensors |= {name: value.to(device) for name, value in loaded if isinstance(value, Tensor)}
    return Party(tensors, job.party.geometry._replace(shape=job.shapes[-1]))


def _hand_back(jobs: Sequence[_Job], own: Sequence[_Job], depth: int, like: Tensor) -> None:
    """Each rank gets its part of the results that the axis cuts, and a copy of the others."""
    group = jobs[0].route.axes[depth].group
    # The flag goes one of the ways that the results go, so that it costs no further collective.
    are_cut = {job: [job.route.axes[depth].cuts(result.column.level) for result in job.results] for job in jobs}
    are_cut = {job: [*flags, all(flags)] for job, flags in are_cut.items()}
    wholes: list[Tensor] = []
    parts: list[list[Tensor]] = [[] for _ in range(group.size())]
    for job in own:
        for value, is_cut in zip([*job.values, job.has_failed], are_cut[job], strict=True):
            if is_cut:
                pieces = job.route.axes[depth].parts(value) if value.ndim else [value] * len(parts)
                for sent, part in zip(parts, pieces, strict=True):
                    sent.append(part)
            else:
                wholes.append(value)
    incoming: dict[bool, list[list[tuple[int, ...]]]] = {is_cut: [[] for _ in parts] for is_cut in (False, True)}
    for job in jobs:
        shapes = [whole_calls.shape_of(result, job.party, job.shapes[depth]) for result in job.results]
        for shape, is_cut in zip([*shapes, ()], are_cut[job], strict=True):
            incoming[is_cut][job.route.owner[depth]].append(shape)
    received = {False: transfers.all_gather(wholes, incoming[False], group, like)}
    if any(incoming[True]):
        received[True] = transfers.all_to_all(parts, incoming[True], group, like)
    for job in jobs:
        *job.values, job.has_failed = (next(received[is_cut][job.route.owner[depth]]) for is_cut in are_cut[job])
