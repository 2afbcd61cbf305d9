"""What an optimizer, which is given only parameters, must know of the FSDP modules around them."""

import gc
import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch

from steepest.optim import shards


def is_flattened(param: torch.Tensor) -> bool:
    """Whether it is FSDP1's: a flat piece of a tensor, or of several."""
    return getattr(param, "_fsdp_flattened", False)


def reshard(params: Collection[torch.Tensor]) -> None:
    """Drop the gathered weights that a forward pass without a backward pass leaves, and that the next would use."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    if any(map(shards.is_sharded, params)):
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
    for wrapper in _wrappers(params):
        if wrapper._handle._training_state.name == "IDLE" and wrapper._is_root is not None:
            fsdp._runtime_utils._reshard(wrapper, wrapper._handle, True)


def _wrappers(params: Iterable[torch.Tensor]) -> list[Any]:
    """FSDP1's that hold these. It keeps no list of them, and a parameter does not lead to its own."""
    if not (wanted := set(filter(is_flattened, params))):
        return []
    cls = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    found = [each for each in gc.get_objects() if issubclass(type(each), cls) and getattr(each, "_handle", None)]
    return [each for each in found if not wanted.isdisjoint(_held_by(each._handle.flat_param))]


def _held_by(flat: Any) -> list[torch.Tensor]:
    return [flat, *(flat._params or ())]
