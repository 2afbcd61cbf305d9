"""Puts an average into the model for a while. Meanwhile the state has the training weights, so a checkpoint has too."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from steepest.distributed import shards
from steepest.formats.entries import TRAINING_WEIGHTS
from steepest.internals import sharding
from steepest.tensors import layout

Shown = Callable[[torch.Tensor], torch.Tensor]
"""From this rank's part of a parameter's training weights to what the model is to hold."""


def training_weights(param: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
    """This rank's part, wherever they are."""
    found: torch.Tensor = sharding.local(state.get(TRAINING_WEIGHTS, param)).detach()
    return found


@torch.no_grad()
def show(params: Sequence[torch.Tensor], states: dict[Any, Any], shown: Mapping[torch.Tensor, Shown]) -> None:
    """The parameters that `shown` lacks get their training weights back. After an interrupt, call it again."""
    sharding.reshard(params)
    for param in shown:  # all of them before the first write, since they may share memory
        if TRAINING_WEIGHTS not in states.get(param, ()):
            states[param][TRAINING_WEIGHTS] = shards.like(param, sharding.local(param).clone())
    torch.clear_autocast_cache()
    for param in params:
        if TRAINING_WEIGHTS in (state := states.get(param, {})):
            weights = training_weights(param, state)
            sharding.local(param).copy_(shown[param](weights) if param in shown else weights)
            if param not in shown:
                states.pop(param) if len(state) == 1 else state.pop(TRAINING_WEIGHTS)


def assign(values: Mapping[torch.Tensor, torch.Tensor]) -> None:
    sharding.reshard(values)
    torch.clear_autocast_cache()
    for param, value in values.items():
        sharding.local(param).detach().copy_(sharding.local(value))


def copies_of_frozen(
    params: Iterable[torch.Tensor], shown: Container[torch.Tensor]
) -> dict[torch.Tensor, torch.Tensor]:
    """Of those that are not `shown`, to undo an edit. They may be most of a model, so the copies are on the CPU."""
    parts = {x: sharding.local(x) for x in params if x not in shown and not torch.nn.parameter.is_lazy(x)}
    return {param: part.detach().to("cpu", copy=True) for param, part in parts.items() if layout.is_plain(part)}


class Resumed:
    """Gives a model the training weights of a checkpoint in which it has the average, even if it loads that later.

    Args:
        averages: What the model held when it was saved.
    """

    def __init__(self, weights: Mapping[torch.Tensor, torch.Tensor], averages: Mapping[torch.Tensor, Shown]) -> None:
        self._weights, self._averages, self._hook = weights, averages, None
        if self._has_average():  # it has been loaded
            self._weights = {}
        else:  # and an optimizer does not learn when it is
            self._hook = register_module_forward_pre_hook(self._before_forward)
        assign(weights)

    def _has_average(self) -> bool:
        for param, whole in self._weights.items():
            found, weights = sharding.local(param).detach(), sharding.local(whole)
            is_changed = found.shape == weights.shape and not torch.equal(found, weights := weights.to(found))
            if is_changed and torch.equal(found, self._averages[param](weights).to(found)):
                return True
        return False

    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():  # an evaluation gets what its user has loaded
            self.cancel()
            self.check()

    def check(self) -> None:
        """Before the training weights are used."""
        if self._has_average():
            assign(self._weights)

    def cancel(self) -> None:
        if self._hook:
            self._hook.remove()
