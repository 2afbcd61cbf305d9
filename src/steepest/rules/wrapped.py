"""A rule within a wrapper is one rule with flat fields, so that nothing else need know of wrappers."""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from steepest.rules import fields
from steepest.rules.base import Rule, Shape, Slot, Slots, Update, WrapperError, has_direction, optional, paired
from steepest.rules.cautious import BY_KEYWORD
from steepest.rules.wrapper import Inner, Wrapper
from steepest.trace import graph
from steepest.trace.graph import Value

T = TypeVar("T")


def name_of(wrapper: type[Wrapper]) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", wrapper.__name__).lower()


def keys_of(wrapper: type[Wrapper]) -> list[str]:
    """Those of its fields in a group."""
    return [f"{name_of(wrapper)}_{name}" for name in fields.names(wrapper)]


def settings_of(wrapper: Wrapper) -> dict[str, Any]:
    return dict(zip(keys_of(type(wrapper)), fields.of(wrapper).values(), strict=True))


@dataclass(frozen=True)
class Wrapped(Rule):
    """What `wrap` returns: a rule with the fields and slots of another, and of one wrapper around that."""

    rule_class: ClassVar[type[Rule]]
    wrapper_class: ClassVar[type[Wrapper]]
    prefix: ClassVar[str]
    rule_fields: ClassVar[tuple[str, ...]]  # Dynamo cannot ask a class for these
    wrapper_fields: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        """It has the checks of its parts."""
        if torch.compiler.is_dynamo_compiling():  # which makes them by their constructors
            return
        dataclasses.replace(self._rule())
        try:
            dataclasses.replace(self._wrapper())
        except ValueError as error:
            is_of_field = str(error).startswith(self.wrapper_fields)
            raise ValueError(f"{self.prefix * is_of_field}{error}") from None
        for keyword, wrapper in BY_KEYWORD.items():
            if wrapper is self.wrapper_class and getattr(self, keyword, False):
                raise WrapperError(f"{wrapper.__name__} is given twice: {keyword}=True stands for it")

    @classmethod
    def of(cls, rule: Rule, *wrappers: Wrapper) -> Rule:
        """As `wrap`, but without trying whether the wrappers can work."""
        values = fields.of(rule) | {key: x for wrapper in wrappers for key, x in settings_of(wrapper).items()}
        return class_of(type(rule), map(type, wrappers))(**values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class has no name to be found by."""
        return Wrapped.of, (self._rule(), self._wrapper())

    def __copy__(self) -> "Wrapped":
        return fields.unchecked(type(self), fields.of(self))

    def _rule(self, **changes: Any) -> Rule:
        return _part(self.rule_class, {name: changes.get(name, getattr(self, name)) for name in self.rule_fields})

    def _wrapper(self) -> Wrapper:
        return _part(self.wrapper_class, {name: getattr(self, self.prefix + name) for name in self.wrapper_fields})

    def slots(self) -> dict[str, Slot]:
        slots, prefix = dict(self._rule().slots()), self.prefix
        for name in [name for name in slots if name.startswith(prefix)]:
            raise WrapperError(f"the slot {name!r} would pass for one of {self.wrapper_class.__name__}: rename that")
        for name, slot in self._wrapper().slots().items():
            others = {key: getattr(slot, key) for key in ("divided_by", "until")}
            others = {key: prefix + other for key, other in others.items() if other not in (None, "step")}
            slots[prefix + name] = dataclasses.replace(slot, **others) if others else slot
        if len([slot for slot in slots.values() if slot.evaluated_at is not None]) > 1:
            raise WrapperError(f"{type(self).__name__} would average twice, and have two sets of weights to evaluate")
        return slots

    def _called(self, method: str, param: Value, grad: Value, state: Slots, step: Value) -> tuple[Value, Slots, Inner]:
        wrapper, prefix = self._wrapper(), self.prefix
        # A wrapper compares and corrects gradients, so it must see the one that is descended.
        grad = -grad if getattr(self, "maximize", False) else grad
        own = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
        others = {name: x for name, x in state.items() if not name.startswith(prefix)}
        inner = Inner(wrapper, _spelled_out(self._rule(maximize=False)), grad, others, step)
        result = getattr(wrapper, method)(inner, param, grad, own, step)
        value, own = paired(result, f"{self.wrapper_class.__name__}.{method}")  # type: ignore[assignment]
        return value, {**inner.state, **{prefix + name: x for name, x in own.items()}}, inner

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        if self.wrapper_class.update is Wrapper.update:  # then an outer wrapper may have asked for the direction
            return super().update(param, grad, state, step)
        return self._called("update", param, grad, state, step)[:2]

    def check_shape(self, shape: Shape) -> None:
        self._rule().check_shape(shape)

    def describe(self, shape: Shape) -> str:
        return self._rule().describe(shape)


def _part(cls: type[T], values: Mapping[str, Any]) -> T:
    return cls(**values) if torch.compiler.is_dynamo_compiling() else fields.unchecked(cls, values)


class _Directed(Wrapped):
    """For a wrapper that has a direction."""

    def direction(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        return graph.once(Wrapped._called, self, "direction", param, grad, state, step)[:2]

    def decayed(self, param: Value, grad: Value, state: Slots, step: Value) -> Value:
        direction, _, inner = graph.once(Wrapped._called, self, "direction", param, grad, state, step)
        return self._wrapper().decayed(inner, param, direction)


def classes_of(cls: type[Rule]) -> tuple[type[Rule], list[type[Wrapper]]]:
    """The innermost rule's, and those of the wrappers from there outwards."""
    if not issubclass(cls, Wrapped):
        return cls, []
    rule, wrappers = classes_of(cls.rule_class)
    return rule, [*wrappers, cls.wrapper_class]


def parts_of(rule: Rule) -> tuple[Rule, list[Wrapper]]:
    """The reverse of `Wrapped.of`."""
    if not isinstance(rule, Wrapped):
        return rule, []
    inner, wrappers = parts_of(rule._rule())
    return inner, [*wrappers, rule._wrapper()]


@fields.cached
def _class_around(rule: type[Rule], wrapper: type[Wrapper]) -> type[Rule]:
    (_, others), name, keys = classes_of(rule), name_of(wrapper), keys_of(wrapper)
    if name in map(name_of, others):
        raise WrapperError(f"{wrapper.__name__} is given twice, and both would have the same fields and slots")
    for key in {*keys} & {*fields.names(rule)}:
        raise WrapperError(f"{rule.__name__} has a field {key!r}, and so would {wrapper.__name__}: rename that")
    members: dict[str, Any] = {"rule_class": rule, "wrapper_class": wrapper, "prefix": f"{name}_"}
    members |= {"sparse_gradients": rule.sparse_gradients, "__module__": "steepest"}
    members |= {"rule_fields": fields.names(rule), "wrapper_fields": fields.names(wrapper)}
    own = zip((*fields.names(rule), *keys), (*dataclasses.fields(rule), *dataclasses.fields(wrapper)), strict=True)
    flat = [(key, field.type, copy.copy(field)) for key, field in own]
    for _, _, field in flat:
        field.kw_only = True
    title, base = f"{wrapper.__name__}({rule.__name__})", _Directed if has_direction(wrapper) else Wrapped
    return dataclasses.make_dataclass(title, flat, bases=(base,), namespace=members, frozen=True)


def class_of(rule: type[Rule], wrappers: Iterable[type[Wrapper]]) -> type[Rule]:
    return functools.reduce(_class_around, wrappers, rule)


@dataclass(frozen=True, kw_only=True)
class CautiousKeywords(Rule):
    """For a rule with a direction, whose fields can ask for the two cautious wrappers."""

    caution: bool = optional(False)
    cautious_weight_decay: bool = optional(False)

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        if not (self.caution or self.cautious_weight_decay):
            return super().update(param, grad, state, step)
        directed = next(cls for cls in type(self).__mro__ if has_direction(cls))  # a subclass's update may call this
        return _spelled_out(fields.unchecked(directed, fields.of(self))).update(param, grad, state, step)


def _spelled_out(rule: Rule) -> Rule:
    """Within the wrappers that its keywords stand for."""
    if not (isinstance(rule, CautiousKeywords) and has_direction(type(rule))):
        return rule
    values: Mapping[str, Any] = fields.of(rule)
    cls = class_of(type(rule), [wrapper for keyword, wrapper in BY_KEYWORD.items() if values[keyword]])
    return fields.unchecked(cls, {**values, **dict.fromkeys(BY_KEYWORD, False)})
