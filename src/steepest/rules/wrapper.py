"""What a wrapper is, and what it sees of the rule within it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steepest.rules.base import Rule, Slot, Slots, Update, WrapperError, direction_of, has_direction, paired, rate_of
from steepest.trace.graph import Value


class Inner:
    """The rule within a wrapper, at one step of one parameter. Its slots are carried for the wrapper.

    Attributes:
        rule: It has the fields, those of the wrappers further in too.
        state: Its slots, as the latest call has left them. That is what is stored.
    """

    def __init__(self, wrapper: "Wrapper", rule: Rule, grad: Value, state: Slots, step: Value) -> None:
        self.rule: Any = rule
        self.state = self._old = state
        self._wrapper, self._grad, self._step = wrapper, grad, step

    def update(self, param: Value, grad: Value) -> Value:
        """The new weights."""
        result = self.rule.update(param, grad, dict(self._old), self._step)
        (new, self.state), self._grad = paired(result, f"{type(self.rule).__name__}.update"), grad
        return new

    def direction(self, param: Value, grad: Value) -> Value:
        """What the rule subtracts for each unit of `lr`, without decoupled decay."""
        if not has_direction(type(self.rule)):
            raise self.refusal("defines no direction, but only an update")
        (direction, self.state), self._grad = direction_of(self.rule, param, grad, dict(self._old), self._step), grad
        return direction

    def decayed(self, param: Value) -> Value:
        """The weights after the rule's decoupled decay. Where it has none, that is `param` itself."""
        return self.rule.decayed(param, self._grad, dict(self._old), self._step)

    def refusal(self, reason: str) -> Exception:
        """The error to raise where the wrapper cannot work over this rule. It comes when the optimizer is built."""
        return WrapperError(f"{type(self._wrapper).__name__} cannot wrap {type(self.rule).__name__}, which {reason}")


@dataclass(frozen=True)
class Wrapper:
    """Changes the step of any rule. Like a rule, it is a frozen dataclass that defines `update` or `direction`.

    Its name is that of its class in snake case. That is the prefix of its fields in a group, and of its slots.
    """

    def slots(self) -> Mapping[str, Slot]:
        """Its own state for one parameter, as in `Rule.slots`."""
        return {}

    def update(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        """Return the new parameter, and the new value of each of its own slots."""
        direction, new = paired(self.direction(inner, param, grad, state, step), f"{type(self).__name__}.direction")
        return self.decayed(inner, param, direction) - rate_of(inner.rule) * direction, new

    def direction(self, inner: Inner, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        """Return what a step subtracts for each unit of the rule's `lr`, and its own new slots."""
        raise NotImplementedError(f"{type(self).__name__} has no direction")

    def decayed(self, inner: Inner, param: Value, direction: Value) -> Value:
        """The parameter from which `lr` times its `direction` is subtracted."""
        return inner.decayed(param)
