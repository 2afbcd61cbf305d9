"""One gradient norm over all ranks, in which each element counts once."""

from collections.abc import Sequence
from typing import Any

import torch

from steepest.backends.torch import moved
from steepest.optim import shards


def _spread(param: Any) -> Any:
    return (param.device_mesh, tuple(p.is_replicate() for p in param.placements)) if shards.is_sharded(param) else None


class Ranks:
    """Sorts parameters into kinds, by their mesh and the dimensions of it along which they are copies.

    It is made from all the parameters, with a gradient or not, so every rank makes the same calls.
    """

    def __init__(self, params: Sequence[torch.Tensor], norm_group: Any) -> None:
        self._kinds = {spread: kind for kind, spread in enumerate(dict.fromkeys([None, *map(_spread, params)]))}
        self.kinds = len(self._kinds)
        if params:
            self._device = shards.local(next(filter(shards.is_sharded, params), params[0])).device
        else:  # a rank of ZeroRedundancyOptimizer may have none
            self._device = torch.device("cuda" if "nccl" in torch.distributed.get_backend(norm_group) else "cpu")
        weights: dict[tuple[int, ...], tuple[Any, list[float]]] = {}
        for kind, (mesh, copies) in enumerate(list(self._kinds)[1:], 1):
            for axis in range(mesh.ndim):
                if (size := mesh.size(axis)) > 1:
                    group = mesh.get_group(axis)
                    members = tuple(torch.distributed.get_process_group_ranks(group))
                    # Copies are averaged, plain tensors among them, so that all agree even on an inf that one has.
                    _, row = weights.setdefault(members, (group, [1 / size] + [0.0] * (self.kinds - 1)))
                    row[kind] = 1 / size if copies[axis] else 1.0
        rounds = [*weights.values(), *([] if norm_group is None else [(norm_group, [1.0] * self.kinds)])]
        self._rounds = [(group, moved(torch.tensor(row, dtype=torch.float64), self._device)) for group, row in rounds]

    @staticmethod
    def of(params: Sequence[torch.Tensor], norm_group: Any) -> "Ranks | None":
        """None where this process has all there is."""
        return Ranks(params, norm_group) if norm_group is not None or any(map(shards.is_sharded, params)) else None

    def kind(self, param: torch.Tensor) -> int:
        return self._kinds[_spread(param)]

    def total(self, norms: Sequence[torch.Tensor]) -> torch.Tensor:
        """From this rank's norm for each kind: one small all-reduce for each mesh dimension."""
        squares = torch.stack([moved(norm, self._device) for norm in norms]).square()
        for group, weights in self._rounds:
            summed = squares * weights
            torch.distributed.all_reduce(summed, group=group)
            squares = torch.where(weights > 0, summed, squares)
        return squares.sum().sqrt()
