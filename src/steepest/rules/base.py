"""What a rule is."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import torch

from steepest.trace.graph import Value

Slots: TypeAlias = Mapping[str, Value]
Update: TypeAlias = tuple[Value, Slots]
Shape: TypeAlias = tuple[int, ...]
OPTIONAL = "steepest.optional"
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
T = TypeVar("T")


def optional(default: T) -> T:
    """A keyword of a released rule that is a key of a group only where it differs from its default.

    `torch.distributed.checkpoint` refuses a checkpoint that lacks one of the loader's keys.
    """
    return field(default=default, kw_only=True, metadata={OPTIONAL: True})


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One entry of a parameter's state.

    Args:
        init: Its first value: a number, or a function of the parameter.
        scalar: One number for the whole parameter, instead of one for each element.
        holds: What compact state must know of its values: `"signed"`; `"positive"`, never negative and perhaps
            divided by; `"squared"`, the same but under a square root; `"exact"`, never to be compact.
            `None`: found from how `update` uses it.
        reduced: -1 or -2: it has the shape of a reduction over that dimension.
        shared: One number for the whole optimizer.
        shape: From the parameter's shape to its own. Only `ops.whole` functions can compute with it.
        when: From the parameter's shape to whether it has this slot. If not, `state` lacks the name.
    """

    init: float | torch.Tensor | Callable[[torch.Tensor], Value] = 0.0
    scalar: bool = False
    holds: Literal["signed", "positive", "squared", "exact"] | None = None
    reduced: Literal[-1, -2] | None = None
    shared: bool = False
    shape: Callable[[Shape], Shape] | None = None
    when: Callable[[Shape], bool] | None = None
    _narrowest: ClassVar[torch.dtype] = INT4

    def __post_init__(self) -> None:
        if self.holds not in (None, "signed", "positive", "squared", "exact"):
            raise ValueError(f"holds must be 'signed', 'positive', 'squared' or 'exact', got {self.holds!r}")
        if self.reduced not in (None, -1, -2):
            raise ValueError(f"reduced must be -1, -2 or None, got {self.reduced!r}")
        forms = [name for name in ("scalar", "reduced", "shared", "shape") if getattr(self, name)]
        if len(forms) > 1 and forms != ["scalar", "shared"]:
            raise ValueError(f"a slot has one shape, so it cannot take both {forms[0]} and {forms[1]}")
        if callable(self.init) and forms and forms != ["scalar"]:
            raise ValueError(f"init of a slot with {forms[-1]} cannot be a function: test step == 1 in update()")
        if self.shared and self.when:
            raise ValueError("a shared slot belongs to no parameter, so it cannot take when")


@dataclass(frozen=True)
class Rule(abc.ABC):
    """An update rule: a frozen dataclass of hyperparameters, with the arithmetic for one parameter.

    Fields that hold numbers, also inside tuples, are inputs of the kernel and may change on every step.
    Any other field selects a kernel.
    """

    def slots(self) -> Mapping[str, Slot]:
        """The state of one parameter, by name. Here the fields are plain values, and may be tested."""
        return {}

    @abc.abstractmethod
    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        """Return the new parameter and the new value of every slot. `step` counts from 1."""

    @classmethod
    def _from_torch(cls, group: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The settings that a group saved by torch's class of this name stands for; None if it is not this rule's."""
        return group

    def _moves_weights(self) -> Value:
        """Whether a step does, which one at rate 0 does not. It may be traced."""
        return getattr(self, "lr", 1) != 0

    def _check_shapes(self, shapes: Iterable[Shape]) -> None:  # noqa: B027
        """Raise for a parameter that it cannot take, when the group is made."""

    def _method(self, shape: Shape) -> str:
        """For `explain()`: how a parameter of `shape` is stepped, if the rule has more than one way."""
        return ""

    def _needs_count(self) -> bool:
        """Whether a checkpoint without a count of steps is incomplete."""
        return True

    def _takes_sparse(self) -> bool:
        """Whether a sparse gradient is accepted without `lazy`."""
        return False

    def _rests_without_gradient(self) -> bool:
        """Whether an element with a zero gradient stays as it is, so that a sparse step may leave it out."""
        return False

    def _is_lazy(self) -> bool:
        """Whether it is, whatever the option says."""
        return False

    def _can_be_lazy(self) -> bool:
        """Whether it still does its job if the rows without a gradient are left out."""
        return True

    def _divisors(self) -> Mapping[str, str]:
        """For each momentum that a step divides by another slot, or by its root, that slot. Checkpoints rely on it."""
        return {}

    def _copies_of_weights(self) -> list[tuple[str, str]]:
        """The slots that `update` sets to the weights at first, each with a scalar entry that is 0 while it does."""
        return []
