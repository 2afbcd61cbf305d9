"""Reads the average of `ema_decay`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from steepest.averaging import swapping
from steepest.distributed import shards
from steepest.formats import average
from steepest.formats.entries import EMA
from steepest.internals import sharding

States: TypeAlias = Mapping[torch.Tensor, Mapping[str, Any]]


def of(state: Mapping[str, Any], weights: torch.Tensor) -> torch.Tensor:
    """This rank's part, beside that of the training weights. Without an average they stand for it."""
    return average.current({**state, EMA: sharding.local(state[EMA])}, weights) if EMA in state else weights


@torch.no_grad()
def state_dict(model: torch.nn.Module, states: States) -> dict[str, Any]:
    """`states` are those of the parameters that have an average."""
    entries = model.state_dict(keep_vars=True)
    names = {param: name for name, param in model.named_parameters() if param in states}
    if states and not names:
        raise ValueError(f"this {type(model).__name__} has none of the parameters that the optimizer averages")
    shown = set(map(id, entries.values()))
    for name in (name for param, name in names.items() if id(param) not in shown):
        raise ValueError(f"the model's state_dict() changes or leaves out {name!r}: call it inside ema_weights()")
    averages: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay one tensor
    for param in names:
        weights = swapping.training_weights(param, states[param])
        averages[param] = shards.like(param, of(states[param], weights).to(param.dtype))
    for key, value in entries.items():
        if isinstance(value, torch.Tensor):
            entries[key] = averages[value] if value in averages else value.detach()
    return entries
