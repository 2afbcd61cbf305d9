"""What the caller of a plan hands it for one step."""

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from steepest.binding.operands import Operands
from steepest.compiler.tracing import Settings


class Tensors:
    """The tensors of one step as the caller holds them, and those that a watch has accepted."""

    def __init__(self, params: list[Any], grads: list[Any], owners: list[Any], states: list[Any]) -> None:
        self.params, self.grads = params, grads  # by row. A gradient may be None
        self.owners, self.states = owners, states  # each state after its parameter, in any order
        self.accepted_params: list[torch.Tensor] = []
        self.accepted_state: list[torch.Tensor] = []  # alive until the step ends, whatever another thread does

    def state_indices(self, rows: Iterable[int]) -> list[int]:
        if self.owners is self.params:
            return list(rows)
        indices = dict(zip(map(id, self.owners), itertools.count()))
        return [indices[id(self.params[row])] for row in rows]

    def lists(self) -> tuple[list[Any], ...]:
        return self.params, self.grads, self.owners, self.states, self.accepted_state, self.accepted_params


class Inputs(Tensors, abc.ABC):
    """The tensors of one step, from a caller that can also check them."""

    @abc.abstractmethod
    def checked(self, index: int) -> Operands:
        """A parameter that has a gradient, with its state made complete. It raises if they do not fit."""

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """Of the parameter, for messages."""

    def seed(self, index: int) -> int:
        """Of the parameter's rounding noise."""
        return index

    @abc.abstractmethod
    def shared(self, names: Sequence[str], settings: Settings, device: torch.device) -> dict[str, torch.Tensor]:
        """The one tensor of each of these shared slots. Where there is none yet, `settings` has its first value."""

    @abc.abstractmethod
    def state(self, index: int) -> dict[str, Any]:
        """The caller's own dict, of which `states` may have a copy."""

    def without_state(self, indices: list[int]) -> list[int]:
        """Those of these parameters that are plain tensors, and are still to get their first state."""
        return []

    def start(self, indices: Iterable[int]) -> None:
        """Make the first state of such parameters, which are known to fit."""
        raise NotImplementedError

    def commit(self) -> None:
        """Keep the state that has been made, and show it in `owners` and `states`."""
