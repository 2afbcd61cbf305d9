"""Has one rank call a parameter's whole functions: the arguments go to that owner, and the results come back."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steepest.binding import scratch, whole_calls
from steepest.binding.operands import Axis
from steepest.binding.tasks import Task
from steepest.binding.whole_calls import Party
from steepest.compiler.program import Stage, WholeCall
from steepest.distributed import transfers
from steepest.trace.graph import AXES, Level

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

    def serve(self, tasks: Sequence[Task], until: Stage) -> None:
        """Advance those tasks whose whole functions need other ranks. Each has a single row."""
        calling = {task.indices[0]: task for task in tasks if task.program.calls}
        if list(calling) != self._dealt_for:
            self._rounds, self._dealt_for = list(self._deal(calling)), list(calling)
        for routes, like in self._rounds:
            while errands := [
                errand for route in routes if (errand := _Errand.next_of(calling[route.row], route, until))
            ]:
                _serve(errands, 0, like)
                _raise_failures(errands)
                for errand in errands:
                    errand.finish()

    def _deal(self, tasks: dict[int, Task]) -> Iterator[_Round]:
        """The largest first, each to the rank that has least so far."""
        alike: dict[Hashable, list[tuple[int, int, Sequence[Axis]]]] = defaultdict(list)
        likes = {}
        for index, task in tasks.items():
            (axes, device), program = self._spread(index), task.program
            if axes := [axis for axis in axes if axis.dim in (None, *AXES) or not program.is_matrixwise]:
                has_numbers = any(each.buffer.level is Level.TENSOR for call in program.calls for each in call.results)
                like = torch.empty(
                    0, dtype=torch.float64 if has_numbers else program.dtype, device=device or task.device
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


class _Errand:
    """One call for one parameter. `values` are this rank's parts of the arguments, and later of the results."""

    def __init__(self, task: Task, call: WholeCall, route: _Route) -> None:
        self.task, self.call, self.route, self.party = task, call, route, task.parties[0]
        self.error: Exception | None = None  # on its owner
        self.has_failed = torch.zeros((), device="meta")  # 1 or 0, which travels with the results
        self.arguments = [
            buffer for buffer in whole_calls.loaded(call) if buffer.level not in (Level.TENSOR, Level.OPAQUE)
        ]
        self.results = [result for result in call.results if not result.is_for_a_call]
        self.shapes = [self.party.geometry.shape]  # of the part that a rank has before each axis, and after the last
        for axis in route.axes:
            self.shapes.append(_resized(self.shapes[-1], axis, sum(axis.lengths)))
        take = self.party.tensors.pop if call is task.program.calls[-1] else self.party.tensors.__getitem__
        self.values = [take(buffer.name) for buffer in self.arguments]
        if any(axis.dim is None and axis.group.rank() != rank for axis, rank in zip(*route[1:], strict=True)):
            self.values = []  # the owner has its own copy

    @staticmethod
    def next_of(task: Task, route: _Route, until: Stage) -> "_Errand | None":
        call = task.reach_call(until)
        return _Errand(task, call, route) if call else None

    def finish(self) -> None:
        for result, value in zip(self.results, self.values, strict=True):
            whole_calls.keep(result, value, self.party, self.task.device)
        self.values = []
        self.task.leave_call()


def _raise_failures(errands: Sequence[_Errand]) -> None:
    """On every rank. A GPU checks without being waited for."""
    for errand in errands:
        if errand.error:
            raise errand.error
    message = f"{errands[0].call.whole.function.__name__} has raised an exception on the rank that owns a parameter"
    torch._assert_async(torch.stack([errand.has_failed for errand in errands]).sum() == 0, message)


def _resized(shape: tuple[int, ...], axis: Axis, length: int) -> tuple[int, ...]:
    return tuple([length if dim == axis.dim else own for dim, own in enumerate(shape, -len(shape))])


def _serve(errands: Sequence[_Errand], depth: int, like: Tensor) -> None:
    """Take the jobs from their arguments to their results, along the axes from `depth` on."""
    if not errands or depth == len(errands[0].route.axes):
        _compute(errands, like)
        return
    axis = errands[0].route.axes[depth]
    own = [errand for errand in errands if errand.route.owner[depth] == axis.group.rank()]
    if axis.dim is not None:
        _collect(errands, own, depth, like)
    _serve(own, depth + 1, like)
    _hand_back(errands, own, depth, like)


def _collect(errands: Sequence[_Errand], own: Sequence[_Errand], depth: int, like: Tensor) -> None:
    group = errands[0].route.axes[depth].group
    outgoing: list[list[Tensor]] = [[] for _ in range(group.size())]
    incoming: list[list[tuple[int, ...]]] = [[] for _ in outgoing]
    for errand in errands:
        axis, owner = errand.route.axes[depth], errand.route.owner[depth]
        for (_, _, level), value in zip(errand.arguments, errand.values, strict=True):
            if axis.cuts(level):
                outgoing[owner].append(value)
                for shapes, length in zip(incoming, axis.lengths, strict=True) if owner == group.rank() else ():
                    shapes.append(level.shape(_resized(errand.shapes[depth], axis, length)))
        if owner != group.rank():
            errand.values = []
    received = transfers.all_to_all(outgoing, incoming, group, like)
    for errand in own:
        axis = errand.route.axes[depth]
        for position, (_, dtype, level) in enumerate(errand.arguments):
            if axis.cuts(level):
                errand.values[position] = axis.joined([next(each).to(like.device, dtype) for each in received])


def _compute(errands: Sequence[_Errand], like: Tensor) -> None:
    alike, device = defaultdict(list), like.device
    for errand in errands:
        alike[id(errand.call), id(errand.task.hyperparameters), errand.shapes[-1], errand.party.geometry.whole].append(
            errand
        )
    for (_, _, shape, _), members in alike.items():
        count = scratch.at_a_time(shape, device)
        for batch in (members[start : start + count] for start in range(0, len(members), count)):
            call, hyperparameters = batch[0].call, batch[0].task.hyperparameters
            error = None
            try:
                found = whole_calls.results(
                    call, [_whole_party(errand, device) for errand in batch], hyperparameters, device
                )
            except Exception as raised:  # the other ranks are waiting for results
                shapes = [
                    () if x.is_for_a_call else whole_calls.shape_of(x, batch[0].party, shape) for x in call.results
                ]
                error, found = raised, [list(map(like.new_zeros, shapes))] * len(batch)
            for errand, values in zip(batch, found, strict=True):
                errand.error, errand.has_failed = error, like.new_full((), error is not None)
                by_result = dict(zip(call.results, values, strict=True))
                errand.values = [by_result.pop(result) for result in errand.results]
                errand.party.tensors.update({result.buffer.name: value for result, value in by_result.items()})


def _whole_party(errand: _Errand, device: torch.device) -> Party:
    tensors = errand.party.tensors | {buffer.name: x for buffer, x in zip(errand.arguments, errand.values, strict=True)}
    if errand.task.device != device:  # the shards are offloaded
        loaded = ((buffer.name, tensors[buffer.name]) for buffer in whole_calls.loaded(errand.call))
        tensors |= {name: value.to(device) for name, value in loaded if isinstance(value, Tensor)}
    return Party(tensors, errand.party.geometry._replace(shape=errand.shapes[-1]))


def _hand_back(errands: Sequence[_Errand], own: Sequence[_Errand], depth: int, like: Tensor) -> None:
    """Each rank gets its part of the results that the axis cuts, and a copy of the others."""
    group = errands[0].route.axes[depth].group
    # The flag goes one of the ways that the results go, so that it costs no further collective.
    are_cut = {
        errand: [errand.route.axes[depth].cuts(result.buffer.level) for result in errand.results] for errand in errands
    }
    are_cut = {errand: [*flags, all(flags)] for errand, flags in are_cut.items()}
    wholes: list[Tensor] = []
    parts: list[list[Tensor]] = [[] for _ in range(group.size())]
    for errand in own:
        for value, is_cut in zip([*errand.values, errand.has_failed], are_cut[errand], strict=True):
            if is_cut:
                pieces = errand.route.axes[depth].parts(value) if value.ndim else [value] * len(parts)
                for sent, part in zip(parts, pieces, strict=True):
                    sent.append(part)
            else:
                wholes.append(value)
    incoming: dict[bool, list[list[tuple[int, ...]]]] = {is_cut: [[] for _ in parts] for is_cut in (False, True)}
    for errand in errands:
        shapes = [whole_calls.shape_of(result, errand.party, errand.shapes[depth]) for result in errand.results]
        for shape, is_cut in zip([*shapes, ()], are_cut[errand], strict=True):
            incoming[is_cut][errand.route.owner[depth]].append(shape)
    received = {False: transfers.all_gather(wholes, incoming[False], group, like)}
    if any(incoming[True]):
        received[True] = transfers.all_to_all(parts, incoming[True], group, like)
    for errand in errands:
        *errand.values, errand.has_failed = (
            next(received[is_cut][errand.route.owner[depth]]) for is_cut in are_cut[errand]
        )
