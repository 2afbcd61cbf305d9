"""`Optimizer.last_step`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from steepest.backends.torch.norms import total_norm
from steepest.distributed.ranks import whole_norms
from steepest.runtime.statistics import GradStatistics


@dataclass(frozen=True)
class StepReport:
    """What a step found. Each value is a 0-d tensor, so a GPU waits only if it is read."""

    grad_norm: torch.Tensor | None
    """The L2 norm of all gradients, unscaled and before clipping. `None` if no option needed it."""
    clipped: torch.Tensor
    """Whether `max_grad_norm` shortened the gradients; with `clip_by="tensor"`, any of them."""
    skipped: torch.Tensor
    """Whether the step changed nothing, because of `skip_nonfinite`, `skip_above` or a loss scaler.

    With `clip_by="tensor"`: whether it left any parameter out for such a reason.
    """

    __slots__ = ("__dict__", "_norms")  # apart from the fields, so that a copy or a log of those has no parameter

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def grad_norms(self) -> dict[torch.Tensor, torch.Tensor] | None:
        """From each parameter that had a gradient to that one's norm. `None` when `grad_norm` is, and in a copy.

        With `DTensor` parameters, every rank must read it.
        """
        if callable(norms := getattr(self, "_norms", None)):
            object.__setattr__(self, "_norms", norms := norms())
        return norms


def report_of(steps: Sequence[GradStatistics], params: Sequence[Any]) -> StepReport:
    """From the statistics of each part of a step. Only `step_in_backward` makes several."""
    if not steps:
        return StepReport(None, torch.tensor(False), torch.tensor(False))
    first, *others = decisions = [statistics.decision() for statistics in steps]
    norm, clipped, skipped = first.grad_norm, first.clipped, first.skipped
    if others:
        clipped, skipped = (
            torch.stack([getattr(each, flag).to(clipped.device) for each in decisions]).any()
            for flag in ("clipped", "skipped")
        )
        norms = [each.grad_norm for each in decisions if each.grad_norm is not None]
        norm = total_norm(norms) if norms else None
    report = StepReport(norm, clipped, skipped)
    if norm is not None:
        object.__setattr__(report, "_norms", functools.partial(_by_parameter, steps, params))
    return report


def _by_parameter(steps: Sequence[GradStatistics], params: Sequence[Any]) -> dict[torch.Tensor, torch.Tensor]:
    norms = {index: norm for statistics in steps for index, norm in statistics.norms().items()}
    norms = norms if steps[0].clipping.by_tensor else whole_norms(params, norms)
    return {params[index]: norms[index] for index in sorted(norms)}
