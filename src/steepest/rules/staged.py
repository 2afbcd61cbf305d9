"""Rules that need whole tensors. This kind is private."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from steepest import ops
from steepest.graph import TraceError, Value
from steepest.rules.base import Rule, Slots

Tensors = Mapping[str, torch.Tensor]
Shape = tuple[int, ...]
STAGES_RAN = "<stages ran>"
"""A key of the `state` that the engine hands to a staged rule's `update`, and that another rule's state lacks."""


class Whole(NamedTuple):
    """One parameter, put together again if it was sharded."""

    values: Tensors  # what `prepare` gave, and the shaped slots
    step: torch.Tensor


@dataclass(frozen=True)
class StagedRule(Rule):
    """A step in three stages: `prepare` on the kernels, `across` on whole tensors, and `update` on the kernels.

    Only the last stores anything. It finds the results of `across` in its `state`, beside the slots.
    """

    _PREPARES: ClassVar[tuple[str, ...]]
    _SHAPED: ClassVar[tuple[str, ...]] = ()  # slots that have a shape of their own, and start at 0
    _READS_PARAM: ClassVar[bool] = False  # whether `across` wants "param" too

    def _is_staged(self, shape: Shape) -> bool:
        """If not, `update` alone makes the step."""
        return True

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        """Those of the shaped slots that a parameter of `shape` has."""
        return {}

    def _method(self, shape: Shape) -> str:
        return "whole tensors"

    def _needs_finite_squares(self) -> bool:
        return True

    def _require_stages(self, state: Slots) -> None:
        if STAGES_RAN not in state:
            name = type(self).__name__
            raise TraceError(
                f"{name}.update cannot be called by another rule: {name} needs whole tensors, and a rule of your own "
                f"is elementwise. Subclass rules.{name}, or give it parameters of its own"
            )

    @abc.abstractmethod
    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        """A value for each name in `_PREPARES`, element by element."""

    @abc.abstractmethod
    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        """For parameters of one shape: their new shaped slots, and what `update` needs.

        That is a number named "factor", or tensors of the parameter's shape under other names.
        """


def norm(tensor: torch.Tensor) -> torch.Tensor:
    """The L2 norm, by rows: on a CPU, torch's float32 norm of a large tensor is off by up to percents."""
    if torch.is_grad_enabled():
        return ops.sqrt(tensor.square().sum())  # type: ignore[no-any-return]
    rows = torch.linalg.vector_norm(tensor, dim=-1) if tensor.ndim > 1 else tensor
    return rows.square().sum().sqrt()
