"""What the last step found out about the gradients. Nothing is computed from it until somebody asks."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from steepest.binding.launcher import Norms
from steepest.compiler.clipping import Clipping, Decision, GradSummary
from steepest.tensors.devices import moved


class GradStatistics(NamedTuple):
    """In tensors of its own, which later steps leave alone."""

    clipping: Clipping
    stats: GradSummary
    measured: Sequence[Norms]  # by each launcher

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
        return {index: norm for norms in self.measured for index, norm in norms().items()}

    def norms(self) -> dict[int, torch.Tensor]:
        """By index, the unscaled norm of this rank's part of each gradient; of the whole, if that was judged."""
        norms = self.scaled_norms()
        if self.clipping.loss_scaled:
            norms = {index: norm / moved(self.stats.loss_scale, norm.device) for index, norm in norms.items()}
        return dict(sorted(norms.items()))
