"""Sharded parameters: each rank steps the local part of a `DTensor`."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from steepest.compiler.operands import Axis
from steepest.internals.sharding import joined, local, of_fsdp2, split
from steepest.tensors import layout
from steepest.trace.graph import AXES, Level

Parts = list[torch.Tensor]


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


def whole(value: Any) -> Any:
    """Of a sharded tensor, on its own device. Offloaded shards travel by their mesh's."""
    if not is_sharded(value):
        return value
    device = local(value).device
    moved = value if device.type == value.device_mesh.device_type else like(value, local(value).to(device_of(value)))
    return moved.full_tensor().to(device)


def device_of(param: Any) -> torch.device:
    """On which its shards are exchanged."""
    own: torch.device = local(param).device
    return own if own.type == param.device_mesh.device_type else torch.device(param.device_mesh.device_type)


def cut(tensor: Any, mesh: Any, placements: Any) -> torch.Tensor:
    """This rank's part of a whole tensor, or of one that is sharded in any way."""
    if is_sharded(tensor) and (tensor.device_mesh, tuple(tensor.placements)) == (mesh, tuple(placements)):
        part: torch.Tensor = local(tensor)
        return part
    found: torch.Tensor = whole(tensor)
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            found = split(found, placement, mesh.size(axis))[mesh.get_local_rank(axis)]
    return found


def empty_by_rows(other: Any, shape: torch.Size, dtype: torch.dtype) -> Any:
    """On the mesh and device of `other`, and cut along the first dimension over the first axis that cuts that one."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, placements, rows = other.device_mesh, list[Any]([Replicate()] * other.device_mesh.ndim), range(shape[0])
    for axis in [axis for axis, placement in enumerate(other.placements) if not placement.is_replicate()][:1]:
        placements[axis], rows = Shard(0), chunk(rows, mesh.size(axis), mesh.get_local_rank(axis))
    part = local(other).new_empty((len(rows), *shape[1:]), dtype=dtype)
    return joined(other, part, shape, layout.dense_strides(shape, range(len(shape))), placements)


def chunk(positions: range, count: int, index: int) -> range:
    """As `torch.chunk` cuts."""
    length = -(-len(positions) // count)
    return positions[index * length : (index + 1) * length]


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
        mesh, copies, cuts = self.param.device_mesh, [], list[Axis]()
        for index, held, parts in self._cuts():
            if mesh.size(index) > 1:
                order, dim = torch.searchsorted(held, torch.cat(parts)), self.param.placements[index].dim
                is_in_order = torch.equal(torch.cat(parts), held)
                dim = dim % self.param.ndim - self.param.ndim
                cuts.append(Axis(mesh.get_group(index), dim, tuple(map(len, parts)), None if is_in_order else order))
        for index, placement in enumerate(self.param.placements):
            if placement.is_replicate() and mesh.size(index) > 1:
                copies.append(Axis(mesh.get_group(index)))
        return copies + cuts[::-1]

    def positions(self) -> tuple[Sequence[int], ...]:
        found: list[Sequence[int]] = [range(length) for length in self.shape]
        for index, _, parts in self._cuts():
            x = parts[self.param.device_mesh.get_local_rank(index)].tolist()
            own = range(x[0], x[-1] + 1) if x and x[-1] - x[0] < len(x) else tuple(x) or range(0)
            found[self.param.placements[index].dim] = own
        return tuple(found)

    def _cuts(self) -> Iterator[tuple[int, torch.Tensor, Parts]]:
        """For each dimension of the mesh that cuts: its index, the positions that it cuts, and each rank's part."""
        mesh, held = self.param.device_mesh, [torch.arange(length, device="cpu") for length in self.shape]
        strides: dict[int, int] = {}  # by dimension, for how many later parts an earlier cut has left a piece of each
        for index, placement in enumerate(self.param.placements):
            if placement.is_replicate():
                continue
            dim, ranks, shape = placement.dim % self.param.ndim, mesh.size(index), [1] * self.param.ndim
            shape[dim] = len(positions := held[dim])
            parts = [part.flatten() for part in split(positions.view(shape), placement, ranks)]
            if strides.get(dim) == ranks:
                # FSDP2 cuts each part of tensor parallelism by itself, so they may differ from torch's even cut.
                owners = positions // max(1, -(-self.shape[dim] // ranks))
                parts = self._likelier([positions[owners == rank] for rank in range(ranks)], parts, index, dim)
            strides[dim], held[dim] = getattr(placement, "split_factor", 0), parts[mesh.get_local_rank(index)]
            yield index, positions, parts

    def _likelier(self, of_fsdp: Parts, even: Parts, index: int, dim: int) -> Parts:
        rank, length = self.param.device_mesh.get_local_rank(index), local(self.param).shape[dim]
        if len(of_fsdp[rank]) != len(even[rank]):
            return of_fsdp if length == len(of_fsdp[rank]) else even
        return even if [*map(len, of_fsdp)] == [*map(len, even)] or id(self.param) not in of_fsdp2() else of_fsdp

    def cut(self, values: Any, level: Level) -> torch.Tensor:
        """They may be whole, or sharded in any way."""
        mesh, placements = self.param.device_mesh, placements_at(self.param, level)
        is_alike = is_sharded(values) and (values.device_mesh, tuple(values.placements)) == (mesh, placements)
        part: torch.Tensor = local(values) if is_alike else whole(values)
        for dim, own in enumerate(() if is_alike else self.positions(), -self.param.ndim):
            if level & AXES.get(dim, 1) and isinstance(own, range):
                part = part.narrow(dim, own.start, len(own))
            elif level & AXES.get(dim, 1):
                part = part.index_select(dim, torch.tensor(own, device=part.device))
        return part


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
