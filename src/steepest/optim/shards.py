"""Sharded parameters: each rank steps the local part of a `DTensor`, whose state is sharded alike."""

import contextlib
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from steepest.engine import layout, storage
from steepest.engine.pipeline import CODES, SCALES, Pipeline
from steepest.graph import BLOCK, Level

_local, _placements = attrgetter("_local_tensor"), attrgetter("_spec.placements")


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and without it there is no DTensor
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def local_grad(param: Any) -> Any:
    """This rank's part of the gradient, reduced first if it is partial. `param.grad` stays as it is."""
    grad = param.grad
    if not (is_sharded(param) and is_sharded(grad)):
        return grad
    if grad.placements != param.placements:
        with torch.no_grad():
            grad = grad.redistribute(placements=param.placements)
    part = grad._local_tensor
    return part.wait() if hasattr(part, "wait") else part


class LocalGrads(dict[torch.Tensor, Any]):
    """Each parameter's `local_grad`, found once in a step: it may take a collective, which all ranks must match."""

    def __missing__(self, param: torch.Tensor) -> Any:
        return self.setdefault(param, local_grad(param))


class Shard(NamedTuple):
    """A sharded parameter's layout, for the stages of a rule that need whole tensors."""

    param: Any

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.param.shape)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        param = self.param
        sharded = DTensor.from_local(
            part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
        )
        return sharded.full_tensor()

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return _cut(whole, self.param.device_mesh, self.param.placements)


class Sharded:
    """The `DTensor`s of a plan. What every step asks of them takes no Python call for each."""

    def __init__(self, tensors: Sequence[Any], params: Sequence[Any]) -> None:
        self._tensors, self._params = list(dict.fromkeys(tensors)), params
        self._written = list(filter(is_sharded, params))
        self._shards = list(map(_local, self._tensors))
        self._placements = list(map(_placements, self._written))

    def unmoved(self) -> bool:
        return all(map(is_, map(_local, self._tensors), self._shards))

    def grads(self, grads: Sequence[Any], local_grads: LocalGrads) -> list[Any]:
        """The `local_grad` of each parameter, given its gradient."""
        with contextlib.suppress(AttributeError):  # from a gradient that is plain or missing
            if list(map(_placements, grads)) == self._placements:
                parts = list(map(_local, grads))
                if set(map(type, parts)) == {torch.Tensor}:  # none awaits a collective
                    return parts
        return list(map(local_grads.__getitem__, self._params))

    def about_to_write(self) -> None:
        """A `DTensor` has a version counter of its own, beside that of its shard."""
        torch.autograd.graph.increment_version(self._written)


def check(name: str, param: Any, grad: Any) -> None:
    if is_sharded(param) != is_sharded(grad):
        raise TypeError(f"of {name} and its gradient, one is a DTensor and the other is not")
    if is_sharded(param):
        layout.check_pair(name, param, "gradient", grad)
        if param.device_mesh != grad.device_mesh:
            raise ValueError(f"{name} is on {param.device_mesh}, but its gradient is on {grad.device_mesh}")
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"{name} is a partial sum ({param.placements}): redistribute it first")


def _scales_layout(param: Any) -> tuple[torch.Size, list[Any]]:
    """The shape and placements of a sharded slot's 8-bit scales: a padded row for each shard.

    Blocks lie within a shard, so they mean nothing under another sharding. The leading dimensions spell the
    sharding out, so that a checkpoint of another one cannot have the same shape. Each row has a spare entry, or
    torch would broadcast slices of one process's scales into them; and one more for each cut that is strided.
    """
    from torch.distributed.tensor import Replicate, Shard

    mesh, leading, longest, spare = param.device_mesh, list[int](), [], 1
    placements: list[Any] = [Replicate()] * mesh.ndim
    for dim, size in enumerate(param.shape):
        cuts = [axis for axis, placement in enumerate(param.placements) if getattr(placement, "dim", None) == dim]
        for axis in cuts:
            placements[axis] = Shard(len(leading))
            leading.append(mesh.size(axis))
            size = -(-size // mesh.size(axis))
            spare += type(param.placements[axis]) is not Shard
        leading += [] if cuts else [1]
        longest.append(size)
    return torch.Size([*leading, -(-math.prod(longest) // BLOCK) + spare]), placements


def local_state(name: str, param: Any, state: Mapping[str, Any], pipeline: Pipeline) -> Mapping[str, Any]:
    """This rank's part of each entry. A whole tensor, as from a checkpoint of one process, is cut to fit."""
    entries = {}
    for key, value in _without_foreign_blocks(name, param, state, pipeline).items():
        if is_sharded(param) and key.endswith(SCALES) and isinstance(value, torch.Tensor):
            value = _cut(value, param.device_mesh, _scales_layout(param)[1]).view(-1)[: _blocks(local(param))]
        elif is_sharded(param) and pipeline.level(key) is Level.ELEMENT and isinstance(value, torch.Tensor):
            value = _cut(value, param.device_mesh, param.placements) if value.shape == param.shape else value
        else:
            value = _whole(value)
        entries[key] = value
    return entries


def _blocks(tensor: torch.Tensor) -> int:
    return -(-tensor.numel() // BLOCK)


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def _without_foreign_blocks(name: str, param: Any, state: Mapping[str, Any], pipeline: Pipeline) -> Mapping[str, Any]:
    """`state`, with the 8-bit slots that were coded under another sharding decoded."""
    for slot in pipeline.slots:
        keys = slot.name + CODES, slot.name + SCALES
        codes, scales = map(state.get, keys)
        if not (isinstance(codes, torch.Tensor) and isinstance(scales, torch.Tensor)):
            continue
        if scales.shape != _scales_layout(param)[0] if is_sharded(param) else scales.ndim > 1:
            value = _decoded(name, slot.holds, _whole(codes), _whole(scales))
            state = {key: state[key] for key in state if key not in keys} | {slot.name: value}
    return state


def _decoded(name: str, holds: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A whole slot in float32, shard by shard as the shape of `scales` spells them out."""
    if scales.ndim == 1:
        scales = scales.view(*[1] * codes.ndim, -1)
    if scales.ndim != codes.ndim + 1:
        raise ValueError(
            f"the 8-bit state of {name} was saved under another sharding, which cut one dimension twice, and its "
            "blocks cannot be cut anew. Resume under the old sharding, load the optimizer's state_dict() into one "
            "with state_dtype=torch.float32, and save that: it can be resharded"
        )
    value, counts = torch.empty_like(codes, dtype=torch.float32), scales.shape[:-1]
    lengths = [-(-size // count) for size, count in zip(codes.shape, counts, strict=True)]
    for shard in itertools.product(*map(range, counts)):
        part = tuple(slice(index * length, (index + 1) * length) for index, length in zip(shard, lengths, strict=True))
        if (blocks := _blocks(codes[part])) > scales.shape[-1]:
            raise ValueError(f"the 8-bit state of {name} has too few scales: {tuple(scales.shape)}")
        if blocks:
            decoded = storage.CODES[holds].decode(codes[part].reshape(-1).int(), scales[shard][:blocks])
            value[part] = decoded.view(codes[part].shape)
    return value


def _cut(tensor: Any, mesh: Any, placements: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    if is_sharded(tensor) and (tensor.device_mesh, tuple(tensor.placements)) != (mesh, tuple(placements)):
        tensor = tensor.full_tensor()
    if not is_sharded(tensor):
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    part: torch.Tensor = local(tensor)
    return part


def sharded_state(param: Any, entries: Mapping[str, torch.Tensor], pipeline: Pipeline) -> dict[str, torch.Tensor]:
    """The reverse of `local_state`. Scalars stay plain tensors, the same on every rank."""
    if not is_sharded(param):
        return dict(entries)
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    state = {}
    for key, value in entries.items():
        shape, stride, placements = param.shape, param.stride(), param.placements
        if pipeline.level(key) is Level.BLOCK:
            shape, placements = _scales_layout(param)
            stride = torch.empty(shape, device="meta").stride()
            value = torch.nn.functional.pad(value, (0, shape[-1] - len(value))).view(*[1] * (len(shape) - 1), -1)
        if pipeline.level(key) is not Level.TENSOR:
            # Not from_local, which would move the state of a shard that is offloaded to the mesh's device.
            spec = DTensorSpec(param.device_mesh, tuple(placements), TensorMeta(shape, stride, value.dtype))
            value = DTensor(value, spec, requires_grad=False)
        state[key] = value
    return state
