"""What the last step found out about the gradients. Nothing is computed from it until somebody asks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from steepest.binding.launcher import Norms
from steepest.compiler.clipping import Clipping, Decision, GradSummary
from steepest.tensors.devices import moved
from steepest.trace.graph import Value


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
            norms = [self.stats.norm.new_zeros(1), *(moved(each.values, no.device) for each in self.measured)]
            flags = self.clipping.decide(self.stats._replace(norm=torch.cat(norms)))._asdict()
        return decision._replace(**{x: no if flags[x] is None else flags[x].any() for x in ("clipped", "skipped")})

    def on_host(self) -> "GradStatistics":
        """From a GPU, it arrives once the work that has been queued so far is done."""

        def copied(value: Value) -> Value:
            return value.to("cpu", non_blocking=value.is_cuda) if isinstance(value, torch.Tensor) else value

        limits = {name: copied(getattr(self.clipping, name)) for name in ("max_grad_norm", "skip_above")}
        measured = [each._replace(values=copied(each.values)) for each in self.measured]
        return GradStatistics(replace(self.clipping, **limits), GradSummary(*map(copied, self.stats)), measured)

    def flags(self) -> tuple[bool, bool]:
        """Whether it has clipped and skipped, as in `decision`. It waits for the device."""
        if self.clipping.by_tensor:
            decision = self.decision()
            return bool(decision.clipped), bool(decision.skipped)
        norm, scale, found_inf = [each.tolist() for each in self.stats]
        clipped, skipped = self.clipping.judge(norm / scale if scale else math.nan)
        return clipped and not found_inf, skipped or bool(found_inf)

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
        return {index: norm for norms in self.measured for index, norm in norms.by_index().items()}

    def norms(self) -> dict[int, torch.Tensor]:
        """By index, the unscaled norm of this rank's part of each gradient; of the whole, if that was judged."""
        norms = self.scaled_norms()
        if self.clipping.loss_scaled:
            norms = {index: norm / moved(self.stats.loss_scale, norm.device) for index, norm in norms.items()}
        return dict(sorted(norms.items()))
