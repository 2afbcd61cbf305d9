"""The L2 norm of many tensors, in a step or apart from one."""

import functools
from collections.abc import Mapping, Sequence

import torch

from steepest.backends import torch as torch_backend
from steepest.backends.program import reader
from steepest.engine import routing
from steepest.engine.batches import Row
from steepest.engine.clipping import Clipping, GradStats
from steepest.engine.findings import Findings
from steepest.engine.fused import Launchers
from steepest.engine.meetings import Peers
from steepest.engine.operands import Operands
from steepest.engine.procedure import LAST, Pass, Procedure
from steepest.graph import Level


@functools.cache
def _reader(dtype: torch.dtype) -> Procedure:
    """For a launcher that is asked for its norm and nothing else."""
    return Procedure(reader(dtype).columns, (Pass(LAST, Level.ELEMENT, reader(dtype)),), torch.float32)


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
    clipping: Clipping, launchers: Launchers, apart: Mapping[int, Operands], peers: Peers | None, stats: GradStats
) -> tuple[GradStats, dict[int, torch.Tensor]]:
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
        norms = peers.wholes(Findings(clipping, stats, launchers.measured(), norms).scaled_norms())
        launchers.set_norms(norms)
    return stats, norms
