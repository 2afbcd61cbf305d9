"""What the last step found out about the gradients. Nothing is computed from it until somebody asks."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.backends.torch.norms import moved
from steepest.compiler.clipping import Clipping, Decision, GradSummary


class Measured(NamedTuple):
    """One launcher's pass for the norm."""

    squares: torch.Tensor  # summed over each chunk
    chunks: np.ndarray  # how many each row has
    has_gradient: np.ndarray
    indices: np.ndarray | slice  # of its rows in the plan

    def norms(self) -> dict[int, torch.Tensor]:
        lengths = torch.from_numpy(self.chunks).to(self.squares.device, non_blocking=True)
        norms = torch.segment_reduce(self.squares, "sum", lengths=lengths, unsafe=True).sqrt()
        rows = zip(np.r_[self.indices].tolist(), norms.unbind(), self.has_gradient, strict=True)
        return {index: norm for index, norm, has_gradient in rows if has_gradient}


class GradStatistics(NamedTuple):
    """In tensors of its own, which later steps leave alone."""

    clipping: Clipping
    stats: GradSummary
    measured: Sequence[Measured]
    known: Mapping[int, torch.Tensor]  # the norms of the rows that no launcher has, or has only a part of

    def decision(self) -> Decision:
        """Its `clipped` and `skipped` are never None. Where each gradient is judged by itself, they tell of any."""
        decision, no = self.clipping.decide(self.stats), torch.zeros_like(self.stats.norm, dtype=torch.bool)
        flags = decision._asdict()
        if self.clipping.by_tensor:
            norms = [moved(norm, no.device) for norm in self.scaled_norms().values()] or [self.stats.norm * 0]
            flags = self.clipping.decide(self.stats._replace(norm=torch.stack(norms)))._asdict()
        return decision._replace(**{x: no if flags[x] is None else flags[x].any() for x in ("clipped", "skipped")})

    def skips_all(self) -> torch.Tensor:
        """Whether the step is skipped as a whole."""
        skipped: torch.Tensor = self.stats.found_inf != 0 if self.clipping.by_tensor else self.decision().skipped
        return skipped

    def skipped(self, indices: Collection[int]) -> torch.Tensor:
        """Whether each of these, which have gradients, is left as it is."""
        stats = self.stats
        if self.clipping.by_tensor:
            norms = self.scaled_norms()
            stats = stats._replace(norm=torch.stack([moved(norms[index], stats.norm.device) for index in indices]))
        flags: torch.Tensor = self.clipping.decide(stats).skipped
        return flags.expand(len(indices))

    def scaled_norms(self) -> dict[int, torch.Tensor]:
        norms = dict(self.known)
        for each in self.measured:
            norms = each.norms() | norms
        return norms

    def norms(self) -> dict[int, torch.Tensor]:
        """By index, the unscaled norm of this rank's part of each gradient; of the whole, if that was judged."""
        norms = self.scaled_norms()
        if self.clipping.loss_scaled:
            norms = {index: norm / moved(self.stats.loss_scale, norm.device) for index, norm in norms.items()}
        return dict(sorted(norms.items()))
