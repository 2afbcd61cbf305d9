"""Has one rank call a parameter's whole functions: the arguments go to that owner, and the results come back."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steepest import internals
from steepest.binding import whole_calls
from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Batch, in_a_call
from steepest.compiler.operands import Axis
from steepest.compiler.program import WholeCall
from steepest.distributed import transfers
from steepest.distributed.ranks import device_for
from steepest.trace.graph import AXES, Level

_SHARE = 1 << 24  # the elements that a rank owns in a round, unless one parameter has more


class Owned(NamedTuple):
    """One parameter."""

    batch: Batch
    axes: Sequence[Axis]
    owner: tuple[int, ...]  # its rank on each axis
    like: Tensor  # has the dtype and the device in which its values travel


def deal(
    batches: Sequence[Batch], spread: Callable[[int], tuple[Sequence[Axis], torch.device | None]]
) -> Iterator[list[Owned]]:
    """Rounds of parameters that travel together. The largest go first, each to the rank that has least so far.

    Every rank must have gradients for the same parameters: it then deals them out as the others do.

    Args:
        spread: From a parameter's index to the axes over which it lies, and the device on which they communicate,
            if that is not its own.
    """
    alike: dict[Hashable, list[tuple[int, Owned]]] = defaultdict(list)
    for batch in [batch for batch in batches if batch.program.calls]:
        (axes, device), program, geometry = spread(batch.indices[0]), batch.program, batch.geometry
        if axes := [axis for axis in axes if axis.dim in (None, *AXES) or not program.is_matrixwise]:
            has_numbers = any(each.buffer.level is Level.TENSOR for call in program.calls for each in call.results)
            like = torch.empty(0, dtype=torch.float64 if has_numbers else program.dtype, device=device or batch.device)
            like = like if device else like.to(device_for(axes[0].group, [like]))
            key = like.dtype, like.device, *[(axis.group, axis.dim is None) for axis in axes]
            size = math.prod(geometry.whole) + sum(dict(geometry.opaque).values())
            alike[key].append((size, Owned(batch, axes, (), like)))
    for members in alike.values():
        ranks = list(itertools.product(*(range(axis.group.size()) for axis in members[0][1].axes)))
        found, loads = list[Owned](), dict.fromkeys(ranks, 0)
        for size, member in sorted(members, key=lambda member: -member[0]):
            if (least := min(loads.values())) and least + size > _SHARE:
                yield found
                found, loads = [], dict.fromkeys(ranks, 0)
            found.append(member._replace(owner=min(ranks, key=loads.__getitem__)))
            loads[found[-1].owner] += size
        yield found


def serve(calls: Sequence[tuple[Owned, WholeCall]], inputs: Inputs) -> None:
    """Give each of a round's parameters the results of its call."""
    errands = [_Errand(*each, inputs) for each in calls]
    _serve(errands, 0, calls[0][0].like)
    _raise_failures(errands)
    for errand in errands:
        whole_calls.keep(dict(zip(errand.results, errand.values, strict=True)), errand.batch, inputs)
        errand.values = []


class _Errand:
    """One call for one parameter. `values` are this rank's parts of the arguments, and later of the results."""

    def __init__(self, owned: Owned, call: WholeCall, inputs: Inputs) -> None:
        (self.batch, self.axes, self.owner, _), self.call, self.inputs = owned, call, inputs
        self.error: Exception | None = None  # on its owner
        self.has_failed = torch.zeros((), device="meta")  # 1 or 0, which travels with the results
        self.arguments = [buffer for buffer in call.loaded if buffer.level not in (Level.TENSOR, Level.OPAQUE)]
        self.results = [result for result in call.results if not result.is_for_a_call]
        self.shapes = [self.batch.geometry.shape]  # of the part that a rank has before each axis, and after the last
        for axis in self.axes:
            self.shapes.append(_resized(self.shapes[-1], axis, sum(axis.lengths)))
        values = self.batch.values(inputs)
        take = values.pop if call is self.batch.program.calls[-1] else values.__getitem__
        self.values = [take(buffer.name) for buffer in self.arguments]
        if any(
            axis.dim is None and axis.group.rank() != rank for axis, rank in zip(self.axes, self.owner, strict=True)
        ):
            self.values = []  # the owner has its own copy

    def result_shapes(self, depth: int) -> list[tuple[int, ...]]:
        state = self.inputs.tensors(self.batch.indices[0])
        return [whole_calls.shape_of(result, state, self.shapes[depth]) for result in self.results]

    def tensors(self, device: torch.device) -> dict[str, Tensor]:
        """All that the call reads, on its owner. Shards may be offloaded."""
        tensors = whole_calls.given(self.batch, self.inputs)
        tensors |= {buffer.name: value for buffer, value in zip(self.arguments, self.values, strict=True)}
        return tensors | {name: x.to(device) for name, x in tensors.items() if isinstance(x, Tensor)}


def _raise_failures(errands: Sequence[_Errand]) -> None:
    """On every rank. A GPU checks without being waited for."""
    for errand in errands:
        if errand.error:
            raise errand.error
    message = f"{errands[0].call.whole.function.__name__} has raised an exception on the rank that owns a parameter"
    internals.assert_async(torch.stack([errand.has_failed for errand in errands]).sum() == 0, message)


def _resized(shape: tuple[int, ...], axis: Axis, length: int) -> tuple[int, ...]:
    return tuple([length if dim == axis.dim else own for dim, own in enumerate(shape, -len(shape))])


def _serve(errands: Sequence[_Errand], depth: int, like: Tensor) -> None:
    """Take them from their arguments to their results, along the axes from `depth` on."""
    if not errands or depth == len(errands[0].axes):
        _compute(errands, like)
        return
    axis = errands[0].axes[depth]
    own = [errand for errand in errands if errand.owner[depth] == axis.group.rank()]
    if axis.dim is not None:
        _collect(errands, own, depth, like)
    _serve(own, depth + 1, like)
    _hand_back(errands, own, depth, like)


def _collect(errands: Sequence[_Errand], own: Sequence[_Errand], depth: int, like: Tensor) -> None:
    group = errands[0].axes[depth].group
    outgoing: list[list[Tensor]] = [[] for _ in range(group.size())]
    incoming: list[list[tuple[int, ...]]] = [[] for _ in outgoing]
    for errand in errands:
        axis, owner = errand.axes[depth], errand.owner[depth]
        for (_, _, level, _), value in zip(errand.arguments, errand.values, strict=True):
            if axis.cuts(level):
                outgoing[owner].append(value)
                for shapes, length in zip(incoming, axis.lengths, strict=True) if owner == group.rank() else ():
                    shapes.append(level.shape(_resized(errand.shapes[depth], axis, length)))
        if owner != group.rank():
            errand.values = []
    received = transfers.all_to_all(outgoing, incoming, group, like)
    for errand in own:
        axis = errand.axes[depth]
        for position, (_, dtype, level, _) in enumerate(errand.arguments):
            if axis.cuts(level):
                errand.values[position] = axis.joined([next(each).to(like.device, dtype) for each in received])


def _compute(errands: Sequence[_Errand], like: Tensor) -> None:
    alike = defaultdict(list)
    for errand in errands:
        alike[id(errand.call), errand.batch.group, errand.shapes[-1], errand.batch.geometry.whole].append(errand)
    for (_, _, shape, _), members in alike.items():
        count = in_a_call(math.prod(shape), like.device) if members[0].batch.program.is_batchable else 1
        for start in range(0, len(members), count):
            _call(members[start : start + count], like)


def _call(errands: Sequence[_Errand], like: Tensor) -> None:
    first, lead = errands[0], (len(errands),) if len(errands) > 1 else ()
    each, error = [errand.tensors(like.device) for errand in errands], None
    tensors = {x.name: torch.stack([own[x.name] for own in each]) for x in first.arguments} if lead else each[0]
    try:
        found = whole_calls.results(first.call, first.batch, first.inputs, tensors, lead, first.shapes[-1], like.device)
    except Exception as raised:  # the other ranks are waiting for results
        zeros = zip(first.results, first.result_shapes(-1), strict=True)
        error, found = raised, {result: like.new_zeros(lead + shape) for result, shape in zeros}
    for position, errand in enumerate(errands):
        errand.error, errand.has_failed = error, like.new_full((), error is not None)
        errand.values = [found[result][position] if lead else found[result] for result in errand.results]
        whole_calls.keep({x: value for x, value in found.items() if x.is_for_a_call}, errand.batch, errand.inputs)


def _hand_back(errands: Sequence[_Errand], own: Sequence[_Errand], depth: int, like: Tensor) -> None:
    """Each rank gets its part of the results that the axis cuts, and a copy of the others."""
    group = errands[0].axes[depth].group
    # The flag goes one of the ways that the results go, so that it costs no further collective.
    are_cut = {each: [each.axes[depth].cuts(result.buffer.level) for result in each.results] for each in errands}
    are_cut = {errand: [*flags, all(flags)] for errand, flags in are_cut.items()}
    wholes: list[Tensor] = []
    parts: list[list[Tensor]] = [[] for _ in range(group.size())]
    for errand in own:
        for value, is_cut in zip([*errand.values, errand.has_failed], are_cut[errand], strict=True):
            if is_cut:
                pieces = errand.axes[depth].parts(value) if value.ndim else [value] * len(parts)
                for sent, part in zip(parts, pieces, strict=True):
                    sent.append(part)
            else:
                wholes.append(value)
    incoming: dict[bool, list[list[tuple[int, ...]]]] = {is_cut: [[] for _ in parts] for is_cut in (False, True)}
    for errand in errands:
        for shape, is_cut in zip([*errand.result_shapes(depth), ()], are_cut[errand], strict=True):
            incoming[is_cut][errand.owner[depth]].append(shape)
    received = {False: transfers.all_gather(wholes, incoming[False], group, like)}
    if any(incoming[True]):
        received[True] = transfers.all_to_all(parts, incoming[True], group, like)
    for errand in errands:
        *errand.values, errand.has_failed = (next(received[is_cut][errand.owner[depth]]) for is_cut in are_cut[errand])
