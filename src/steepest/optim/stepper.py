"""Turns an optimizer's groups and state into a plan, and keeps that plan true from step to step."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import torch

from steepest.engine import fields, routing, state
from steepest.engine.pipeline import Settings
from steepest.engine.plan import Plan
from steepest.engine.routing import Item
from steepest.graph import Value
from steepest.optim import options
from steepest.optim.options import Group
from steepest.optim.watch import Watch, same_objects
from steepest.rules import Rule


@dataclass(frozen=True)
class StepReport:
    """What a step found. Each is a 0-d tensor, so a GPU waits only if it is read."""

    grad_norm: torch.Tensor | None
    """Unscaled and before clipping; `None` if no option needed it."""
    clipped: torch.Tensor
    skipped: torch.Tensor


def named_params(groups: Sequence[Group]) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Each parameter, after its name for messages and its group's index."""
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for place, param in enumerate(group["params"]):
            name = f"parameter {names[place]!r}" if place < len(names) else f"parameter {place} of group {index}"
            yield name, index, param


class Stepper:
    """All that an optimizer changes outside its groups and state. Wrappers that copy attributes then share it."""

    def __init__(self, rule: type[Rule], backend: str) -> None:
        self.rule, self.backend = rule, backend
        self.averaging = False  # inside ema_weights()
        self._read = itemgetter("differentiable", *[*fields.names(rule), *options.DEFAULTS])
        self._values: list[object] = []
        self._settings: list[Settings] = []
        self._differentiable = False
        self._warned: set[str] = set()
        self._watch: Watch | None = None
        self.plan: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.rule, self.backend)

    def step(self, groups: list[Group], states: dict[Any, Any], loss_scale: Value, found_inf: Value) -> None:
        if self.averaging:
            raise RuntimeError("step() was called inside ema_weights(), where the model holds the average")
        self._read_groups(groups, loss_scale is not None or found_inf is not None)
        grads = self._watch.grads(groups, states) if self._watch else None
        if grads is None or self.plan is None:
            self._watch = None
            with torch.set_grad_enabled(self._differentiable):
                self.plan, grads = self._prepare(groups, states)
            self._watch = Watch(self.plan, grads, groups, states)
        self.plan.run(grads, 1.0 if loss_scale is None else loss_scale, 0.0 if found_inf is None else found_inf)

    def _read_groups(self, groups: list[Group], loss_scaled: bool) -> None:
        values = [loss_scaled, *chain.from_iterable(map(self._read, groups))]
        if same_objects(values, self._values):
            return
        old, new = self._settings, options.settings_of(self.rule, groups, loss_scaled)
        differentiable = any(group["differentiable"] for group in groups)
        if self.plan and self._watch and _same_structures(old, new):
            self.plan.adopt(new)
        else:
            self._watch = None
        self._settings, self._differentiable = new, differentiable
        self._values = values if all(map(_is_fixed, values)) else []

    def _prepare(self, groups: list[Group], states: dict[Any, Any]) -> tuple[Plan, list[torch.Tensor]]:
        """Check everything first: `states` is written only once nothing can fail."""
        items, grads = [], []
        made: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        for place, (name, index, param) in enumerate(named_params(groups)):
            if (grad := param.grad) is not None:
                pipeline, entries = self._settings[index].pipeline, states.get(param, {})
                routing.check(name, param, grad, pipeline.rule)
                state.check(name, param, entries, pipeline)
                if param not in made:
                    made[param] = state.complete(param, entries, pipeline)
                items.append(Item(name, index, place, param, made[param]))
                grads.append(grad)
        if self._differentiable:
            routes = [routing.DIFFERENTIABLE] * len(items)
        else:
            routes = routing.route_all(items, grads, self.backend)
        plan = Plan(items, grads, routes, self._settings)
        for message in routing.surprises(items, routes, self._warned):
            warnings.warn(message, stacklevel=2)
        for item in items:
            entries = states[item.param]
            for key in entries.keys() & state.known_keys(self._settings[item.group].pipeline) - item.state.keys():
                del entries[key]  # another form of a slot
            entries.update(item.state)
        return plan, grads

    def report(self) -> StepReport:
        if self.plan is None:
            return StepReport(None, torch.tensor(False), torch.tensor(False))
        signals = self.plan.signals()
        verdict = self.plan.gate.verdict(signals)
        no = torch.zeros_like(signals.norm, dtype=torch.bool)
        clipped, skipped = (no if flag is None else flag for flag in (verdict.clipped, verdict.skipped))
        return StepReport(verdict.grad_norm, clipped, skipped)


def _same_structures(old: Sequence[Settings], new: Sequence[Settings]) -> bool:
    return [group.structure for group in old] == [group.structure for group in new]


def _is_fixed(value: object) -> bool:
    """Whether the same object is sure to mean the same next time. A list or a tensor can change in place."""
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return value is None or isinstance(value, float | int | str | torch.dtype)
