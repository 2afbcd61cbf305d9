"""Slots with a long memory.

A slot gathers the rounding noise of all the steps that it remembers, so a long memory needs more bits than
`state_dtype` may ask for. The limits here keep that noise near or under a tenth of the slot in 8 bits or more, and
under the noise of the gradients themselves in 4.
"""

from typing import Literal

import torch

from steepest.rules import checks
from steepest.rules.base import WIDTHS, Slot
from steepest.trace.graph import Value

# Made once, since a schedule of the decays asks for them on every step.
_MOMENTA = {
    divisor: [Slot(holds="signed", narrowest=width, divided_by=divisor) for width in WIDTHS]
    for divisor in (None, "exp_avg_sq", "exp_inf")
}
_MAGNITUDES = {
    "positive": [Slot(holds="positive", narrowest=width) for width in (torch.int8, torch.bfloat16)],
    "squared": [Slot(holds="squared", narrowest=width) for width in (None, torch.bfloat16)],
}
LONG_SQUARES = _MAGNITUDES["squared"][1]
"""For squares that are never forgotten, or whose noise feeds back."""


def is_above(decay: Value, limit: float) -> bool:
    """A decay that cannot be read for free, such as a tensor on a GPU, counts as an ordinary one."""
    if isinstance(decay, torch.Tensor):
        return not checks.unreadable(decay) and bool(decay > limit)
    return bool(decay > limit)


def momentum(decay: Value, divided_by: str | None = None, int8_limit: float = 0.98, is_mixed: bool = False) -> Slot:
    """For a moving average of signed values. Those mostly cancel, and the noise does not.

    One that `is_mixed`, by a rotation or an orthogonalisation, has its weak directions scaled up, and their noise too.
    """
    width = 1 + is_above(decay, int8_limit) + is_above(decay, 0.999) if is_above(decay, 0.95) else is_mixed
    return _MOMENTA[divided_by][int(width)]  # the Dynamo of torch 2.9 takes no bool as an index


def magnitude(decay: Value, holds: Literal["positive", "squared"] = "squared") -> Slot:
    """For a moving average of squares, or a `"positive"` maximum of sizes, which keeps its highest noise."""
    return _MAGNITUDES[holds][1 if is_above(decay, 0.999) else 0]
