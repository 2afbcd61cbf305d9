"""Sharded parameters: each rank steps the local part of a `DTensor`."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from steepest.compiler.operands import Axis
from steepest.internals.sharding import joined, local, split
from steepest.tensors import layout
from steepest.trace.graph import AXES, Level


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and without it there is no DTensor
    return module is not None and isinstance(tensor, module.DTensor)


def sharded_indices(params: Sequence[object]) -> dict[int, None]:
    """In order, since every rank must make the same collective calls."""
    if {*map(type, params)} <= {*layout.PLAIN_TYPES}:
        return {}
    return dict.fromkeys(index for index, param in enumerate(params) if is_sharded(param))


def local_grad(param: Any, grad: Any) -> Any:
    """This rank's part of the gradient, reduced first if it is partial. `grad` stays as it is."""
    if not (is_sharded(param) and is_sharded(grad)):
        return grad
    if grad.placements != param.placements:
        with torch.no_grad():
            grad = grad.redistribute(placements=param.placements)
    part = local(grad)
    return part.wait() if hasattr(part, "wait") else part


def cut(tensor: Any, mesh: Any, placements: Any) -> torch.Tensor:
    """This rank's part of a whole tensor, or of one that is sharded in any way."""
    from torch.distributed.tensor import distribute_tensor

    if is_sharded(tensor) and (tensor.device_mesh, tuple(tensor.placements)) != (mesh, tuple(placements)):
        tensor = tensor.full_tensor()
    if not is_sharded(tensor):
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    part: torch.Tensor = local(tensor)
    return part


def placements_at(param: Any, level: Level) -> tuple[Any, ...]:
    """Of its values of `level`. Where a cut dimension has been reduced, the ranks have copies."""
    from torch.distributed.tensor import Replicate

    def is_kept(placement: Any) -> bool:
        return not hasattr(placement, "dim") or bool(level & AXES.get(placement.dim % param.ndim - param.ndim, 1))

    return tuple(placement if is_kept(placement) else Replicate() for placement in param.placements)


def like(param: Any, part: torch.Tensor) -> Any:
    """The reverse of `local`, for other values of the parameter."""
    return joined(param, part, param.shape, param.stride(), param.placements) if is_sharded(param) else part


class Shard(NamedTuple):
    """A sharded parameter's layout, as a plan asks for it."""

    param: Any

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.param.shape)

    def pieces(self, level: Level) -> int:
        cuts = zip(self.param.device_mesh.shape, placements_at(self.param, level), strict=True)
        return math.prod(size for size, placement in cuts if not placement.is_replicate())

    def groups(self) -> dict[tuple[int, ...], Any]:
        mesh, placements = self.param.device_mesh, self.param.placements
        axes = [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1 and not placements[axis].is_replicate()]
        cuts = map(mesh.get_group, axes)
        return {tuple(torch.distributed.get_process_group_ranks(group)): group for group in cuts}

    def axes(self) -> list[Axis]:
        mesh, shape = self.param.device_mesh, list(self.shape)
        copies, cuts = [], list[Axis]()
        for index, placement in enumerate(self.param.placements):
            if mesh.size(index) == 1:
                continue
            if placement.is_replicate():
                copies.append(Axis(mesh.get_group(index)))
                continue
            dim = placement.dim % len(shape) - len(shape)
            parts = self._parts(positions := torch.arange(shape[dim], device="cpu"), index)
            order, lengths = torch.cat(parts), tuple(map(len, parts))
            cuts.append(Axis(mesh.get_group(index), dim, lengths, None if torch.equal(order, positions) else order))
            shape[dim] = lengths[mesh.get_local_rank(index)]
        return copies + cuts[::-1]

    def positions(self) -> tuple[Sequence[int], ...]:
        mesh, held = self.param.device_mesh, [torch.arange(length, device="cpu") for length in self.shape]
        for index, placement in enumerate(self.param.placements):
            if not placement.is_replicate():
                held[placement.dim] = self._parts(held[placement.dim], index)[mesh.get_local_rank(index)]
        lists = [each.tolist() for each in held]
        return tuple([range(x[0], x[-1] + 1) if x and x[-1] - x[0] < len(x) else tuple(x) or range(0) for x in lists])

    def _parts(self, positions: torch.Tensor, index: int) -> list[torch.Tensor]:
        """What each rank along that dimension of the mesh gets of these, which lie along the one that it cuts."""
        placement, shape = self.param.placements[index], [1] * self.param.ndim
        shape[placement.dim] = len(positions)
        return [part.flatten() for part in split(positions.view(shape), placement, self.param.device_mesh.size(index))]

    def cut(self, whole: torch.Tensor, level: Level) -> torch.Tensor:
        return cut(whole, self.param.device_mesh, placements_at(self.param, level))


def check(name: str, param: Any, grad: Any) -> None:
    if is_sharded(param) != is_sharded(grad):
        raise TypeError(f"of {name} and its gradient, one is a DTensor and the other is not")
    if is_sharded(param):
        layout.check_pair(name, param, "gradient", grad)
        if param.device_mesh != grad.device_mesh:
            raise ValueError(f"{name} is on {param.device_mesh}, but its gradient is on {grad.device_mesh}")
        check_placements(name, param)


def check_placements(name: str, param: Any) -> None:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{name} is a partial sum ({param.placements}): redistribute it first")
