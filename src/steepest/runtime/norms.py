"""The L2 norm of many tensors, in a step or apart from one."""

import functools
from collections.abc import Mapping, Sequence

import torch

from steepest.backends.torch import norms as torch_backend
from steepest.binding.kernels import Launchers
from steepest.binding.operands import Operands
from steepest.binding.scratch import Row
from steepest.compiler.clipping import Clipping, GradSummary
from steepest.compiler.program import LAST, OldPass, Program
from steepest.distributed.all_reduce import Peers
from steepest.runtime import routing
from steepest.runtime.statistics import GradStatistics
from steepest.trace.graph import Level
from steepest.trace.passes import reader


@functools.cache
def _reader(dtype: torch.dtype) -> Program:
    """For a launcher that is asked for its norm and nothing else."""
    return Program(reader(dtype).buffers, (OldPass(LAST, Level.ELEMENT, reader(dtype)),), torch.float32)


def norm(tensors: Sequence[torch.Tensor], backend: str) -> torch.Tensor:
    """Of all the elements of `tensors`, on the kernels where they can read them."""
    unfused, fused = [], []
    for tensor in tensors:
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        operands = Operands("a parameter", tensor, tensor, {})
        route = routing.route(operands, "torch" if capturing else backend)
        if route.backend == "torch":
            unfused.append(tensor)
        else:
            fused.append((operands, Row.of(operands, route.backend, _reader(tensor.dtype.to_real()))))
    launchers = Launchers.ready(fused, [])
    launchers.measure()
    return torch_backend.norm([*unfused, *(part for _, part in launchers.norms())])


def share_norms(
    clipping: Clipping, launchers: Launchers, apart: Mapping[int, Operands], peers: Peers | None, stats: GradSummary
) -> tuple[GradSummary, dict[int, torch.Tensor]]:
    """Give the launchers, which have measured their own, the statistics of all gradients.

    Returns those, and the norms of the gradients that no launcher has whole.
    """
    grads = {index: each.grad for index, each in apart.items() if clipping.needs_norm}
    norms = dict(zip(grads, torch_backend.tensor_norms(list(grads.values())), strict=True))
    if clipping.needs_norm and (launchers.count != 1 or apart or peers):
        parts: list[list[torch.Tensor]] = [[] for _ in range(peers.buckets if peers else 1)]
        for bucket, part in (*launchers.norms(), *[(apart[index].bucket, own) for index, own in norms.items()]):
            parts[bucket].append(part)
        by_bucket = list(map(torch_backend.total_norm, parts))
        stats = stats._replace(norm=peers.total(by_bucket) if peers else by_bucket[0])
    launchers.share(stats, clipping.loss_scaled)
    if peers and clipping.by_tensor:
        norms = peers.wholes(GradStatistics(clipping, stats, launchers.measured(), norms).scaled_norms())
        launchers.set_norms(norms)
    return stats, norms
