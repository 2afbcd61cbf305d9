"""Sends lists of tensors between the ranks of a group, packed in buffers of the dtype and device of `like`."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor

Shapes = Sequence[Sequence[int]]


def all_to_all(
    outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Shapes], group: Any, like: Tensor
) -> list[Iterator[Tensor]]:
    """Both are by rank, and so is the result. This rank's own tensors are not copied."""
    own = group.rank()
    sent = [() if rank == own else tensors for rank, tensors in enumerate(outgoing)]
    expected = [() if rank == own else shapes for rank, shapes in enumerate(incoming)]
    sizes = [sum(map(math.prod, shapes)) for shapes in expected]
    received, sent_sizes = like.new_empty(sum(sizes)), [sum(map(Tensor.numel, tensors)) for tensors in sent]
    dist.all_to_all_single(received, _packed([*chain(*sent)], like), sizes, sent_sizes, group=group)
    found = list(map(_unpacked, received.split(sizes), expected))
    found[own] = iter(outgoing[own])
    return found


def all_gather(
    outgoing: Sequence[Tensor], incoming: Sequence[Shapes], group: Any, like: Tensor
) -> list[Iterator[Tensor]]:
    """By a broadcast from each rank, since their sizes differ."""
    found, waits = [], list[Any]()
    for rank, shapes in enumerate(incoming):
        buffer = _packed(outgoing, like) if rank == group.rank() else like.new_empty(sum(map(math.prod, shapes)))
        if len(buffer):
            waits.append(dist.broadcast(buffer, group=group, group_src=rank, async_op=True))
        found.append(_unpacked(buffer, shapes))
    for work in waits:
        work.wait()
    return found


def _packed(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    buffer = like.new_empty(sum(map(Tensor.numel, tensors)))
    for place, tensor in zip(_unpacked(buffer, [tensor.shape for tensor in tensors]), tensors, strict=True):
        place.copy_(tensor)
    return buffer


def _unpacked(buffer: Tensor, shapes: Shapes) -> Iterator[Tensor]:
    start = 0
    for shape in shapes:
        yield buffer[start : (start := start + math.prod(shape))].view(tuple(shape))
