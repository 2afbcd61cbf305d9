"""Shared slots in an optimizer's state: every parameter's state holds the same tensor.

So each kind of checkpoint has them, and a parameter that gets no gradient for a while cannot hold an old value.
"""

import itertools
from collections.abc import Sequence
from operator import is_, methodcaller
from typing import Any

import torch

from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import STEP
from steepest.state import forms


def united(states: Sequence[Any], pipeline: Pipeline, device: torch.device) -> dict[str, torch.Tensor]:
    """The tensor of each shared slot, which all of `states` then hold."""
    slots = {}
    for name in pipeline.table.shared:
        found = states[0].get(name) if states else None
        if not all(map(is_, map(methodcaller("get", name), states), itertools.repeat(found))):
            holders = [own for own in states if own.get(name) is not None]
            # Loading or moving the state makes copies. After a partial load, some have not seen the run.
            found = max(holders, key=lambda own: float(own.get(STEP, 0)))[name]
        if not isinstance(found, torch.Tensor):
            first = forms.first_shared(name, pipeline, device)
            found = first if found is None else first.fill_(found)
        slots[name] = found
    for own in states:
        own.update(slots)
    return slots
