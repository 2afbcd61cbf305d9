"""`torch.distributed.checkpoint` loads into tensors that are there. These are made to fit the checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from steepest.distributed import shards
from steepest.internals import sharding


class Outline(NamedTuple):
    """Of a saved tensor."""

    shape: torch.Size
    dtype: torch.dtype


def fitted(outline: Any, own: Mapping[str, Any], device: torch.device | None = None) -> Any:
    """One parameter's state, or a group, with a tensor for each `Outline`.

    They are those of its `own` state if all fit. New ones are sharded if that is, and on its device by default.
    """
    tensors = {key: x for key, x in own.items() if isinstance(x, torch.Tensor) and x.ndim}
    like = next(filter(shards.is_sharded, tensors.values()), next(iter(tensors.values()), torch.empty(0, device="cpu")))
    wanted = {key: x for key, x in outline.items() if isinstance(x, Outline) and x.shape}
    fits = all(key in tensors and Outline(tensors[key].shape, tensors[key].dtype) == x for key, x in wanted.items())

    def made(each: Any) -> Any:
        if isinstance(each, Outline):
            if each.shape and shards.is_sharded(like):
                return shards.empty_by_rows(like, *each)
            return torch.empty(each.shape, dtype=each.dtype, device=device or like.device)
        if isinstance(each, dict):
            return {key: made(x) for key, x in each.items()}
        return list(map(made, each)) if isinstance(each, list) else each

    return {key: tensors[key] if fits and key in wanted else made(x) for key, x in outline.items()}


def fit_to_whole(saved: dict[str, Any]) -> None:
    """With `full_state_dict`, `set_state_dict` copies a checkpoint into an optimizer's `saved` one: make that fit."""
    if (found := sharding.whole_checkpoint_being_loaded()) is None:
        return
    incoming, is_on_one_rank = found
    groups = incoming.get("param_groups", ())
    outlines = [[(_of(group), [_of(incoming["state"].get(key, {})) for key in group["params"]]) for group in groups]]
    if is_on_one_rank:
        torch.distributed.broadcast_object_list(outlines, src=0)
    if [len(states) for _, states in outlines[0]] != [len(group["params"]) for group in saved["param_groups"]]:
        return  # which the load then refuses
    old, saved["state"] = saved["state"], {}
    for group, (settings, states) in zip(saved["param_groups"], outlines[0], strict=True):
        keys = group["params"]
        group.clear()
        group.update(fitted(settings, {}), params=keys)
        saved["state"] |= {key: fitted(x, old.get(key, {})) for key, x in zip(keys, states, strict=True) if x}


def _of(value: Any) -> Any:
    """With None for all but tensors."""
    if isinstance(value, Mapping):
        return {key: _of(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_of, value))
    return Outline(value.shape, value.dtype) if isinstance(value, torch.Tensor) else None
