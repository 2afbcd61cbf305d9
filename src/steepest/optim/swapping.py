"""Puts an average into the model for a while. Meanwhile the state has the training weights, so a checkpoint has too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from steepest.engine.entries import TRAINING_WEIGHTS
from steepest.optim import fsdp, shards

Shown = Callable[[torch.Tensor], torch.Tensor]
"""From this rank's part of a parameter's training weights to what the model is to hold."""


def training_weights(param: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
    """This rank's part, wherever they are."""
    found: torch.Tensor = shards.local(state.get(TRAINING_WEIGHTS, param)).detach()
    return found


@torch.no_grad()
def show(params: Sequence[torch.Tensor], states: dict[Any, Any], shown: Mapping[torch.Tensor, Shown]) -> None:
    """The parameters that `shown` lacks get their training weights back. After an interrupt, call it again."""
    fsdp.reshard(params)
    for param in shown:  # all of them before the first write, since they may share memory
        if TRAINING_WEIGHTS not in states.get(param, ()):
            states[param][TRAINING_WEIGHTS] = shards.like(param, shards.local(param).clone())
    torch.clear_autocast_cache()
    for param in params:
        if TRAINING_WEIGHTS in (state := states.get(param, {})):
            weights = training_weights(param, state)
            shards.local(param).copy_(shown[param](weights) if param in shown else weights)
            if param not in shown:
                states.pop(param) if len(state) == 1 else state.pop(TRAINING_WEIGHTS)


def assign(values: Mapping[torch.Tensor, torch.Tensor]) -> None:
    fsdp.reshard(values)
    torch.clear_autocast_cache()
    for param, value in values.items():
        shards.local(param).detach().copy_(shards.local(value))


class Resumed:
    """The training weights of a checkpoint whose model has the average. That may be loaded after the optimizer.

    Args:
        averages: What the model held when it was saved.
    """

    def __init__(self, weights: Mapping[torch.Tensor, torch.Tensor], averages: Mapping[torch.Tensor, Shown]) -> None:
        self._weights, self._averages = weights, averages
        assign(weights)
        self._hook = register_module_forward_pre_hook(lambda *_: self.finish())  # only a model knows of its loading

    def finish(self) -> None:
        """Before the weights are first used."""
        self._hook.remove()
        self.check()

    def check(self) -> None:
        """Put them back if the model has been given the average since."""
        for param, whole in self._weights.items():
            found, weights = shards.local(param).detach(), shards.local(whole)
            is_changed = found.shape == weights.shape and not torch.equal(found, weights := weights.to(found))
            if is_changed and torch.equal(found, self._averages[param](weights).to(found)):
                assign(self._weights)
                return
