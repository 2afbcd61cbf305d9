"""Shows an optimizer's averaged weights to whatever evaluates or saves a model, and keeps the others for a resume."""

import contextlib
import weakref
from collections.abc import Container, Iterator
from typing import Any

import torch

from steepest.averaging.interpolated import MODE
from steepest.checkpoint.averages import BY_NAME
from steepest.checkpoint.matching import unwrapped
from steepest.formats.entries import EMA_STEPS, MOVED, TRAINING_WEIGHTS
from steepest.optim.optimizer import Optimizer

_STARTED = (EMA_STEPS, MOVED, "lr_max", "weight_sum")  # while keys that end so are 0, an average is the weights
_live: "weakref.WeakSet[Averages]" = weakref.WeakSet()


class Averages:
    def __init__(self, model: torch.nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._hooks = [model.register_load_state_dict_post_hook(_after_load)]
        _live.add(self)

    @property
    def _params(self) -> dict[str, torch.Tensor]:
        """Sharding replaces them."""
        return {unwrapped(name): param for name, param in self._model.named_parameters()}

    def save_training_weights(self) -> None:
        """For a trainer that saves the model while the average is `shown`, and the optimizer when it is not."""
        self._hooks.append(self._optimizer.register_state_dict_post_hook(self._save_training_weights))

    def remove(self) -> None:
        _live.discard(self)
        for hook in self._hooks:
            hook.remove()

    def _has_average(self) -> bool:
        has_ema = any(group["ema_decay"] is not None for group in self._optimizer.param_groups)
        return has_ema or bool(self._optimizer._lines())

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        optimizer = self._optimizer
        if optimizer._stepper.averaging or not self._has_average():
            yield
            return
        was_training = any(group.get(MODE, True) for group, _ in optimizer._lines())
        with optimizer._averages_shown():
            try:
                yield
            finally:
                if was_training:  # the trainer calls eval() too
                    optimizer.train()

    def restart(self, unchanged: Container[str] = ()) -> None:
        """For weights that have been replaced, and have nothing to do with the old average."""
        self._optimizer._stepper.forget_resumed()
        for name, param in self._params.items():
            state = self._optimizer.state.get(param, {}) if name not in unchanged else {}
            state.pop(TRAINING_WEIGHTS, None)
            for key in [key for key in state if key.endswith(_STARTED)]:
                state[key].zero_()

    def _save_training_weights(self, _: object, saved: dict[str, Any]) -> None:
        states = self._optimizer.state
        if states and self._has_average():
            stepped = {name: param for name, param in self._params.items() if param in states}
            saved[BY_NAME] = {name: states[x].get(TRAINING_WEIGHTS, x).detach() for name, x in stepped.items()}


def _after_load(model: torch.nn.Module, keys: Any) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    for averages in _live:
        if averages._model is model and not averages._optimizer._stepper.averaging:
            averages.restart(set(map(unwrapped, keys.missing_keys)))
