"""The state of a sharded parameter, which is sharded alike; and codes that were made under another sharding."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest.distributed import shards
from steepest.distributed.shards import is_sharded, whole
from steepest.formats import quantizing
from steepest.formats.entries import Entry, Form, Table
from steepest.internals.sharding import joined, lie_alike, local
from steepest.tensors import layout
from steepest.trace.graph import Level

_CUT_ALIKE = (Level.ELEMENT, Level.ROW, Level.COLUMN)


def shards_of(param: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a guard: the tensors behind the entries. One that is cut in another way than `param` stays a `DTensor`."""
    if not is_sharded(param):
        return state
    shape = param.shape
    return {
        key: local(x) if lie_alike(param, x) or getattr(x, "shape", shape) != shape else x for key, x in state.items()
    }


def to_local(name: str, param: Any, state: Mapping[str, Any], table: Table) -> Mapping[str, Any]:
    """This rank's part of each entry. A whole tensor, as from a checkpoint of one process, is cut to fit."""
    entries = {}
    for key, value in _without_foreign_blocks(name, param, state, table).items():
        entry = table.entries[key]
        if entry.every > 1 and param.ndim and isinstance(value, torch.Tensor) and _is_foreign(param, entry, value):
            has_all = value.shape == param.shape and param.numel() > 1  # which its check refuses
            entries[key] = value if has_all else _own_samples(name, param, entry, whole(value))
            continue
        level = table.entries[key].level if is_sharded(param) and isinstance(value, torch.Tensor) else None
        if level is not None and entry.span:
            row = shards.cut(value, param.device_mesh, _flat_layout(param, entry)[1])
            value = row.view(-1)[: entry.length(local(param).numel())].view(entry.shape(local(param).shape))
        elif level in _CUT_ALIKE:
            value = shards.Shard(param).cut(value, level) if value.shape == level.shape(param.shape) else value
        else:
            value = whole(value)
        entries[key] = value
    return entries


def from_local(param: Any, entries: Mapping[str, torch.Tensor], table: Table) -> dict[str, torch.Tensor]:
    """The reverse of `to_local`. Scalars and opaque slots stay plain tensors, the same on every rank."""
    if not is_sharded(param):
        return dict(entries)
    state = dict(entries)
    for key, value in entries.items():
        level = table.entries[key].level
        if table.entries[key].span:
            shape, placements = _flat_layout(param, table.entries[key])
            value = torch.nn.functional.pad(value.flatten(), (0, shape[-1] - value.numel())).view(
                *[1] * (len(shape) - 1), -1
            )
            if table.entries[key].level is Level.BLOCK and len(shape) > param.ndim + 1:
                value[..., -1] = _cut_twice(param)
            state[key] = joined(param, value, shape, layout.dense_strides(shape, range(len(shape))), placements)
        elif level in _CUT_ALIKE:
            size, order = level.shape(param.shape), layout.memory_order(param)
            stride = param.stride() if level is Level.ELEMENT else layout.dense_strides(size, order)
            state[key] = joined(param, value, size, stride, shards.placements_at(param, level))
    return state


def _flat_layout(param: Any, entry: Entry) -> tuple[torch.Size, list[Any]]:
    """The shape and placements of a sharded slot's scales, or of its 4-bit codes: a padded row for each shard.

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
    return torch.Size([*leading, entry.length(math.prod(longest)) + spare]), placements


def _cut_twice(param: Any) -> int:
    """Which dimension is. The shape of the scales does not tell, so their last spare entry does."""
    dims = [placement.dim % param.ndim for placement in param.placements if hasattr(placement, "dim")]
    return int(max(dims, key=dims.count))


def _is_foreign(param: Any, entry: Entry, value: torch.Tensor) -> bool:
    """Whether an entry that has a span was made under another sharding."""
    return value.shape != _flat_layout(param, entry)[0] if is_sharded(param) else value.ndim > 1


def _own_samples(name: str, param: Any, entry: Entry, saved: torch.Tensor) -> torch.Tensor:
    """This rank's part of a slot with `every`. Shards of whole rows take the same samples as one process does."""
    counts, size = saved.shape[:-1] or (1,) * param.ndim, param.numel()
    rows, *others = shards.Shard(param).positions() if is_sharded(param) else [*map(range, param.shape)]
    is_by_rows = isinstance(rows, range) and [*map(len, others)] == [*param.shape[1:]]
    if not (is_by_rows and len(counts) == param.ndim and math.prod(counts[1:]) == 1):
        raise ValueError(
            f"the state {entry.key!r} of {name} has only some elements, and was saved under another sharding. Only "
            "shards of whole rows can be cut anew: resume under the old sharding"
        )
    width = math.prod(param.shape[1:])
    shard = -(-param.shape[0] // counts[0]) * width
    if not entry.length(shard) <= saved.shape[-1] <= entry.length(shard) + (saved.ndim > 1):
        found = tuple(saved.shape)
        raise ValueError(f"{name} has shape {tuple(param.shape)}, which its {entry.key!r} of {found} does not fit")
    ends = [entry.length(min(size, index * shard)) for index in range(counts[0] + 1)]
    parts = zip(saved.reshape(counts[0], -1), itertools.pairwise(ends), strict=True)
    every = torch.cat([part[: stop - start] for part, (start, stop) in parts])
    own = every[entry.length(rows[0] * width) : entry.length((rows[-1] + 1) * width)] if rows else every[:0]
    return torch.nn.functional.pad(own, (0, entry.length(len(rows) * width) - len(own)))


def _without_foreign_blocks(name: str, param: Any, state: Mapping[str, Any], table: Table) -> Mapping[str, Any]:
    """`state`, with the slots that were quantized under another sharding decoded."""
    for slot in sorted(table.slots, key=lambda slot: slot.divisor is not None):  # a divisor comes first
        form = table.found(slot, state)
        if not (form and form[0].codec and all(isinstance(state.get(entry.key), torch.Tensor) for entry in form)):
            continue
        if _is_foreign(param, form[1], state[form[1].key]):
            parts = [whole(state[entry.key]).to(local(param).device) for entry in form]
            value = _decoded(name, form, parts, param.shape)
            if (divisor := form[0].divisor) and divisor.name in state:
                value *= quantizing.unit(form, whole(state[divisor.name]).to(value.device))
            state = {key: state[key] for key in state.keys() - {entry.key for entry in form}} | {slot.name: value}
    return state


def _decoded(name: str, form: Form, parts: list[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    """A whole slot in float32, shard by shard as the shape of its scales spells them out."""
    scales, counts = parts[1], parts[1].shape[:-1] or (1,) * len(shape)
    twice = int(scales.flatten()[-1]) if len(counts) == len(shape) + 1 else len(shape)
    cuts = [counts[dim + (dim > twice) : dim + 1 + (dim >= twice)] for dim in range(len(shape))]
    longest = math.prod(-(-size // math.prod(own)) for size, own in zip(shape, cuts, strict=True))
    spare = scales.shape[-1] - form[1].length(longest)
    is_strided = spare == 2  # as FSDP2 is over tensor parallelism: the second cut was made first
    if sum(map(len, cuts)) != len(counts) or (scales.ndim > 1 and is_strided and twice == len(shape)):
        raise ValueError(
            f"the coded state of {name} was saved under another sharding, whose blocks cannot be found: it cut a "
            "dimension three times, or by strides alone. Resume under that, and save with state_dtype=torch.float32"
        )
    for entry, part in zip(form, parts, strict=True):
        has_rows = entry.span and scales.ndim > 1
        wanted = (*counts, entry.length(longest) + spare) if has_rows else entry.shape(shape)
        if part.shape != wanted or (has_rows and spare not in (1, 2)):
            found = tuple(part.shape)
            raise ValueError(f"{name} has shape {tuple(shape)}, which its {entry.key!r} of {found} does not fit")
    value = torch.empty(shape, dtype=torch.float32, device=parts[0].device)
    by_dim = [_slices(size, own, is_strided) for size, own in zip(shape, cuts, strict=True)]
    for shard, own in enumerate(itertools.product(*by_dim)):
        if size := value[own].numel():
            coded = [
                part.reshape(math.prod(counts), -1)[shard][: entry.length(size)] if entry.span else part[own]
                for entry, part in zip(form, parts, strict=True)
            ]
            value[own] = quantizing.decoded(form, coded, value[own].shape, torch.float32)
    return value


def _slices(size: int, counts: Sequence[int], is_strided: bool) -> list[slice]:
    """Of each shard of a dimension that is cut into so many parts, and each of those perhaps again."""
    found = []
    for indices in itertools.product(*map(range, counts)):
        own = range(size)
        for count, index in list(zip(counts, indices, strict=True))[:: -1 if is_strided else 1]:
            own = shards.chunk(own, count, index)
        found.append(slice(own.start, own.stop))
    return found
