"""What FSDP1's flat shards allow."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.internals.sharding import fsdp1_wrapper, is_flat_piece, is_fsdp1_shard

_MATRIX = (96, 96)


def norm_group(params: Collection[torch.Tensor]) -> Any:
    """The ranks that have the rest of these, if all are FSDP1's shards over one group."""
    if not all(map(is_fsdp1_shard, params)):
        return None
    groups = {getattr(fsdp1_wrapper(param), "process_group", None) for param in params}
    return groups.pop() if len(groups) == 1 else None


def check_has_norm(params: Iterable[torch.Tensor], has_ranks: bool) -> None:
    """For a sum over all the parameters."""
    if not has_ranks and any(map(is_fsdp1_shard, params)):
        raise ValueError(
            "this optimizer has FSDP1's shards beside other parameters, or over several groups of ranks, and cannot "
            "tell over which to sum: pass norm_group=model.process_group"
        )


def check_shapes(params: Iterable[torch.Tensor], pipeline: Pipeline) -> None:
    """Raise if the step needs whole tensors, and FSDP1 has put flat pieces in their place."""
    if not any(map(is_flat_piece, params)):
        return
    if pipeline.track_norms:
        raise ValueError("track_norms measures whole tensors, and FSDP1 has flat pieces: use FSDP2's fully_shard")
    program = Settings(pipeline).outline(_MATRIX, torch.device("cpu"))
    has_own_sums = any(each.total is None for each in program.sums) or any(x.sizes for x in program.passes)
    if program.calls or program.asks_for_shape or program.has_positions or has_own_sums or pipeline.clipping.by_tensor:
        what = "clip_by='tensor'" if pipeline.clipping.by_tensor else f"{type(pipeline.rule).__name__}, as it is set,"
        raise ValueError(
            f"{what} needs whole tensors, and FSDP1 gives an optimizer only flat pieces of them: shard the model with "
            "FSDP2's fully_shard"
        )
