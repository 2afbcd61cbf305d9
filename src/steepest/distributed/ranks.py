"""Sums over all ranks, such as the gradients' norm, in which each element counts once."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest.distributed import fsdp, shards
from steepest.internals import sharding
from steepest.tensors.devices import moved
from steepest.trace.graph import Level


def _pieces(param: Any) -> int:
    """How many different shards the parameter has."""
    return shards.Shard(param).pieces(Level.ELEMENT) if shards.is_sharded(param) else 1


class Ranks:
    """Sorts parameters into buckets, by their number of shards.

    A rank's squares, each times that number, have the whole sum for their mean over the mesh. So copies are averaged,
    plain tensors among them, and all ranks agree even on an inf that one of them has.

    It is made from all the parameters, with a gradient or not, so every rank makes the same calls.
    """

    def __init__(self, params: Sequence[Any], norm_group: Any) -> None:
        self._buckets = {pieces: bucket for bucket, pieces in enumerate(dict.fromkeys(map(_pieces, params)) or [1])}
        self.buckets = len(self._buckets)
        meshes = list(dict.fromkeys(param.device_mesh for param in filter(shards.is_sharded, params)))
        groups = [mesh.get_group(axis) for mesh in meshes for axis in range(mesh.ndim) if mesh.size(axis) > 1]
        by_members = {tuple(torch.distributed.get_process_group_ranks(group)): group for group in groups}
        self._groups = [*by_members.values(), *([] if norm_group is None else [norm_group])]
        self._members = math.prod(map(len, by_members))
        self.params = params
        # Offloaded shards are not where their group can reduce, and a rank of ZeroRedundancyOptimizer may have none.
        sharded = next(filter(shards.is_sharded, params), None)
        self.device = device_for(norm_group, params) if sharded is None else shards.device_of(sharded)

    @staticmethod
    def of(params: Sequence[torch.Tensor], norm_group: Any) -> "Ranks | None":
        """None where this process has all there is."""
        norm_group = fsdp.norm_group(params) if norm_group is None else norm_group
        return Ranks(params, norm_group) if norm_group is not None or shards.sharded_indices(params) else None

    def bucket(self, param: torch.Tensor) -> int:
        return self._buckets[_pieces(param)]

    def total(self, norms: Sequence[torch.Tensor]) -> torch.Tensor:
        """From this rank's norm for each bucket: an all-reduce of one number for each mesh dimension."""
        pairs = zip(norms, self._buckets, strict=True)
        total, *others = (moved(norm, self.device).square() * self.weight(pieces) for norm, pieces in pairs)
        total = sum(others, total)
        self.add_up(total)
        return total.sqrt()

    def shard(self, index: int) -> shards.Shard | None:
        return shards.Shard(self.params[index]) if shards.is_sharded(self.params[index]) else None

    def weight(self, pieces: int) -> float:
        """That which makes each of so many shards count once in a sum, however many ranks have it."""
        return pieces / self._members

    def add_up(self, values: torch.Tensor) -> None:
        for group in self._groups:
            torch.distributed.all_reduce(values, group=group)


def whole_norms(
    params: Sequence[Any], norms: Mapping[int, torch.Tensor], among: range | None = None
) -> dict[int, torch.Tensor]:
    """By index, the norm of each whole gradient, from that of this rank's part. All are `among` those indices."""
    wholes = dict(norms)
    for groups, indices in by_cuts(params, among).items():
        device = shards.device_of(params[indices[0]])
        squares = torch.stack([moved(norms.get(index, torch.zeros(())), device) for index in indices]).square()
        for group in groups:
            torch.distributed.all_reduce(squares, group=group)
        wholes |= {index: norm for index, norm in zip(indices, squares.sqrt(), strict=True) if index in norms}
    return wholes


def by_cuts(params: Sequence[Any], among: range | None = None) -> dict[tuple[Any, ...], list[int]]:
    """The sharded ones, by the groups that cut them: with a gradient or not, so that all ranks make the same calls."""
    found = defaultdict(list)
    for index in among or range(len(params)):
        if shards.is_sharded(params[index]):
            found[tuple(shards.Shard(params[index]).groups().values())].append(index)
    return found


def device_for(group: Any, tensors: Sequence[torch.Tensor]) -> torch.device:
    """That of the first of these which the group can send. Else its accelerator, if it has one."""
    types = sharding.device_types(group)
    if found := next((tensor.device for tensor in tensors if tensor.device.type in types), None):
        return found
    if accelerators := [x for x in types if x != "cpu" and ("cpu" not in types or getattr(torch, x).is_available())]:
        return group.bound_device_id or torch.device(accelerators[0])
    return torch.device("cpu")
