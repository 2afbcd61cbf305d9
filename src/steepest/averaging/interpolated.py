"""Weights to evaluate that lie on the line from the training weights to a slot, as Schedule-Free's average does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from steepest.formats.entries import MOVED
from steepest.internals import sharding
from steepest.rules import Rule
from steepest.trace.graph import Value

MODE = "train_mode"
"""The key of a group that has such a slot: false while the model holds the weights to evaluate."""


class Line(NamedTuple):
    slot: str
    until: str  # while this entry is 0, the slot stands for the weights themselves
    share: Value

    @staticmethod
    def of(rule: Rule) -> "Line | None":
        slots = [(name, slot) for name, slot in rule.slots().items() if slot.evaluated_at is not None]
        return next((Line(name, slot.until or MOVED, slot.evaluated_at) for name, slot in slots), None)

    def evaluated(self, state: Mapping[str, Any], weights: torch.Tensor) -> torch.Tensor:
        """From this rank's part of the training weights."""
        return self._along(float(self.share), state, weights)

    def trained(self, state: Mapping[str, Any], weights: torch.Tensor) -> torch.Tensor:
        """The reverse, to within a rounding."""
        if (share := float(self.share)) == 1:
            raise ValueError("the checkpoint was saved in eval mode, and lacks the training weights")
        return self._along(share / (share - 1), state, weights)

    def _along(self, share: float, state: Mapping[str, Any], weights: torch.Tensor) -> torch.Tensor:
        end = sharding.local(state[self.slot])
        wide = torch.promote_types(end.dtype, torch.promote_types(weights.dtype, torch.float32))
        return torch.where(state[self.until] > 0, weights.to(wide).lerp(end.to(weights.device, wide), share), weights)
