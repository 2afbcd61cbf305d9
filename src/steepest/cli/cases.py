"""The rows of the bench."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from steepest.optim.registry import OPTIMIZERS


@dataclass(frozen=True)
class Model:
    """A step sees only shapes, so a model is no more than those of a stack of transformer blocks."""

    name: str
    width: int
    depth: int
    rounds: int  # timed steps of each contender
    matrices_only: bool = False

    def shapes(self) -> list[tuple[int, ...]]:
        width = self.width
        matrices = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
        biases_and_norms = [] if self.matrices_only else [(rows,) for rows, _ in matrices] + [(width,)] * 4
        return [*matrices, *biases_and_norms] * self.depth


@dataclass(frozen=True)
class Case:
    label: str
    optimizer: str
    model: Model
    options: Mapping[str, Any] = field(default_factory=dict)  # torch's, max_grad_norm, ema_decay and state_dtype
    dtype: torch.dtype = torch.float32
    scheduled: bool = False  # the rate changes on every step
    active: float = 1.0  # the share of the tensors, drawn anew for each step, that has a gradient


_CLIPPED = {"max_grad_norm": 1.0}
_AVERAGED = _CLIPPED | {"ema_decay": 0.99}
_INT8: dict[str, Any] = {"state_dtype": "int8"}
_USUAL = {"SGD": {"momentum": 0.9}}


def for_device(device: torch.device) -> list[Case]:
    # The large model's step must not fit in a cache, and on an accelerator must outlast its launch.
    large = Model("large", 768, 3, rounds=5) if device.type == "cpu" else Model("large", 768, 8, rounds=20)
    small = Model("small", 32, 4, rounds=200)
    # torch's Muon takes only matrices, and multiplies them in bfloat16, which most CPUs emulate slowly.
    matrices = Model("matrix", 128 if device.type == "cpu" else 768, 1, large.rounds, matrices_only=True)
    # The gradients are dense.
    names = [name for name in OPTIMIZERS if hasattr(torch.optim, name) and name != "SparseAdam"]
    return [
        *(Case(name, name, matrices if name == "Muon" else large, _USUAL.get(name, {})) for name in names),
        Case("AdamW, clipped", "AdamW", large, _CLIPPED),
        Case("AdamW, clipped, EMA", "AdamW", large, _AVERAGED),
        Case("AdamW, bfloat16", "AdamW", large, dtype=torch.bfloat16),
        Case("AdamW, int8 state", "AdamW", large, _INT8),
        Case("AdamW, int4 state", "AdamW", large, {"state_dtype": "int4"}),
        Case("AdamW, bfloat16, int8 state, clipped, EMA", "AdamW", large, _INT8 | _AVERAGED, torch.bfloat16),
        Case("AdamW, clipped, small", "AdamW", small, _CLIPPED),
        Case("AdamW, clipped, small, scheduled", "AdamW", small, _CLIPPED, scheduled=True),
        Case("AdamW, clipped, small, changing gradients", "AdamW", small, _CLIPPED, active=0.5),
    ]
