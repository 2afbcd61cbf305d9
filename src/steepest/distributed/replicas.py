"""The checks of `replica_group`: a rank takes updates from the others, which must be stepping what it steps."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from steepest import internals
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.distributed import shards
from steepest.distributed.ranks import device_for
from steepest.rules import Rule
from steepest.tensors.devices import moved

_DISAGREE = (
    "the ranks of replica_group must have the same gradients, as after DDP's all-reduce, and these do not: "
    "leave it out for ZeroRedundancyOptimizer, or wherever a rank steps by its own gradients"
)


def check_has_work(replica_group: Any, pipelines: Mapping[torch.Tensor, Pipeline], rule: type[Rule]) -> None:
    if not isinstance(replica_group, torch.distributed.ProcessGroup):
        raise TypeError(f"replica_group must be a process group, such as dist.group.WORLD; got {replica_group!r}")
    for param in (param for param in pipelines if not shards.is_sharded(param)):
        if torch.nn.parameter.is_lazy(param) or Settings(pipelines[param]).outline(param.shape, param.device).calls:
            return
    raise ValueError(
        f"replica_group shares out work on whole matrices, and {rule.__name__} has none on plain tensors here: "
        "leave it out. Sharded parameters are shared out without it"
    )


def check_agreement(replica_group: Any, params: Sequence[torch.Tensor]) -> None:
    """On which parameters have gradients, and on the largest value of one. A GPU checks without being waited for."""
    grads = {index: p.grad for index, p in enumerate(params) if p.grad is not None and not shards.is_sharded(p)}
    device = device_for(replica_group, params)
    samples = (grad for grad in grads.values() if grad.ndim > 1 and grad.numel() and grad.layout == torch.strided)
    largest = next(samples, torch.zeros(1, device=device)).detach().real.amax().nan_to_num()
    which = torch.full((), zlib.crc32(np.array([*grads]).tobytes()), dtype=torch.float64, device=device)
    own = torch.stack([which, moved(largest, device).double()])
    bounds = torch.stack([own, -own])
    torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, replica_group)
    internals.assert_async((bounds[0] == -bounds[1]).all(), _DISAGREE)
