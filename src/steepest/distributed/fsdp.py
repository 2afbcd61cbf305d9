"""What an optimizer, which is given only parameters, must know of the FSDP modules around them."""

import gc
import sys
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.distributed import shards
from steepest.rules import Rule
from steepest.settings import options
from steepest.settings.options import Group

_MATRIX = (96, 96)
_wrappers = WeakIdKeyDictionary()  # from each flattened parameter that has been asked about to a weak reference


def is_flattened(param: torch.Tensor) -> bool:
    """Whether it is FSDP1's."""
    return getattr(param, "_fsdp_flattened", False)


def _wrapper(param: torch.Tensor) -> Any:
    """That of a flattened parameter. FSDP1 keeps no list of them, and a parameter does not lead to its own."""
    if param not in _wrappers:
        _wrappers[param] = lambda: None
        cls = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        for each in gc.get_objects():
            if issubclass(type(each), cls) and (handle := vars(each).get("_handle")):
                for held in handle.flat_param, *(handle.flat_param._params or ()):
                    _wrappers[held] = weakref.ref(each)
    return _wrappers[param]()


def _is_shard(param: torch.Tensor) -> bool:
    return is_flattened(param) and ((wrapper := _wrapper(param)) is None or wrapper._handle.uses_sharded_strategy)


def norm_group(params: Collection[torch.Tensor]) -> Any:
    """The ranks that have the rest of these, if all are FSDP1's shards over one group."""
    if not all(map(_is_shard, params)):
        return None
    groups = {getattr(_wrapper(param), "process_group", None) for param in params}
    return groups.pop() if len(groups) == 1 else None


def check_has_norm(params: Iterable[torch.Tensor], has_ranks: bool) -> None:
    """For a sum over all the parameters."""
    if not has_ranks and any(map(_is_shard, params)):
        raise ValueError(
            "this optimizer has FSDP1's shards beside other parameters, or over several groups of ranks, and cannot "
            "tell over which to sum: pass norm_group=model.process_group"
        )


def check_group(rule: type[Rule], group: Group) -> None:
    if any(map(is_flattened, group["params"])):
        check_shapes(group["params"], options.pipeline_of(rule, group, options.clipping_of(rule, [group])))


def check_shapes(params: Iterable[torch.Tensor], pipeline: Pipeline) -> None:
    """Raise if the step needs whole tensors, and FSDP1 has put flat pieces in their place."""
    if not any(_is_shard(param) or getattr(param, "_is_flat_param", False) for param in params):
        return
    program = Settings(pipeline).outline(_MATRIX, torch.device("cpu"))
    has_own_sums = any(each.total is None for each in program.sums) or any(x.pass_.sizes for x in program.passes)
    if program.calls or program.asks_for_shape or has_own_sums or pipeline.clipping.by_tensor:
        what = "clip_by='tensor'" if pipeline.clipping.by_tensor else f"{type(pipeline.rule).__name__}, as it is set,"
        raise ValueError(
            f"{what} needs whole tensors, and FSDP1 gives an optimizer only flat pieces of them: shard the model with "
            "FSDP2's fully_shard"
        )


def reshard(params: Collection[torch.Tensor]) -> None:
    """Drop the gathered weights that a forward pass without a backward pass leaves, and that the next would use."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    if any(map(shards.is_sharded, params)):
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
    for wrapper in {_wrapper(param) for param in params if is_flattened(param)} - {None}:
        if wrapper._is_root is not None:  # else it has had no forward pass
            fsdp._runtime_utils._reshard(wrapper, wrapper._handle, True)
