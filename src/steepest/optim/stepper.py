"""Turns an optimizer's groups and state into a plan, and keeps that plan true from step to step."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import torch

from steepest.engine import fields, routing, state
from steepest.engine.pipeline import Pipeline, Settings
from steepest.engine.plan import Plan
from steepest.engine.routing import Item
from steepest.graph import Value
from steepest.optim import options, shards
from steepest.optim.options import Group
from steepest.optim.ranks import Ranks
from steepest.optim.watch import Watch, same_objects
from steepest.rules import Rule


@dataclass(frozen=True)
class StepReport:
    """What a step found. Each is a 0-d tensor, so a GPU waits only if it is read."""

    grad_norm: torch.Tensor | None
    """Unscaled and before clipping; `None` if no option needed it."""
    clipped: torch.Tensor
    skipped: torch.Tensor


class MissingSetting(KeyError):
    """A group lacks a key, because it was assigned and not added. Nothing has been stepped."""


def named_params(groups: Sequence[Group]) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Each parameter, after its name for messages and its group's index."""
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for place, param in enumerate(group["params"]):
            name = f"parameter {names[place]!r}" if place < len(names) else f"parameter {place} of group {index}"
            yield name, index, param


class Stepper:
    """All that an optimizer changes outside its groups and state. Wrappers that copy attributes then share it."""

    def __init__(
        self, rule: type[Rule], backend: str, norm_group: Any = None, only: tuple[str, int] | None = None
    ) -> None:
        self.rule, self.backend, self.norm_group = rule, backend, norm_group
        self._only = only  # the name and place of a parameter that is stepped apart from the others
        self.in_backward = False
        self.averaging = False  # inside ema_weights()
        self._read = itemgetter("differentiable", *[*fields.names(rule), *options.DEFAULTS])
        self._values: list[object] = []
        self._settings: list[Settings] = []
        self._warned: set[str] = set()
        self._watch: Watch | None = None
        self._earlier: tuple[Plan, Watch] | None = None
        self.plan: Plan | None = None
        self.lock = threading.RLock()  # a plan's tables serve one step at a time
        _steppers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.rule, self.backend, self.norm_group)

    def __deepcopy__(self, _: object) -> "Stepper":
        return Stepper(self.rule, self.backend, self.norm_group)  # a process group cannot be copied

    def step(self, groups: list[Group], states: dict[Any, Any], loss_scale: Value, found_inf: Value) -> None:
        with self.lock:
            self._step(groups, states, loss_scale, found_inf)

    def _step(self, groups: list[Group], states: dict[Any, Any], loss_scale: Value, found_inf: Value) -> None:
        if self.averaging:
            raise RuntimeError("step() was called inside ema_weights(), where the model holds the average")
        for group in groups:
            if not group.get("train_mode", True):
                raise RuntimeError(
                    "step() was called in eval mode, where the model holds the average: call train() first"
                )
        if not groups:
            self.plan = self._watch = self._earlier = None
            return
        self._read_groups(groups, loss_scale is not None or found_inf is not None)
        local_grads = shards.LocalGrads()
        grads = self._watch.grads(groups, states, local_grads) if self._watch else None
        if grads is None or self.plan is None or self._watch is None:
            self.plan, self._watch, grads = self._other_plan(groups, states, local_grads)
        self._watch.about_to_write()
        self.plan.run(grads, 1.0 if loss_scale is None else loss_scale, 0.0 if found_inf is None else found_inf)

    def _other_plan(
        self, groups: list[Group], states: dict[Any, Any], local_grads: shards.LocalGrads
    ) -> tuple[Plan, Watch, list[torch.Tensor]]:
        """The plan before the last if it fits, as when two networks take turns; else a new one."""
        earlier, self._earlier = self._earlier, None
        if self.plan and self._watch and self._watch.has_same_tensors(groups, states):  # else it holds dead memory
            self._earlier = self.plan, self._watch
        self._watch = None
        if earlier and _same_structures(earlier[0].settings, self._settings):
            plan, watch = earlier
            if (grads := watch.grads(groups, states, local_grads)) is not None:
                plan.adopt(self._settings)
                return plan, watch, grads
        with torch.set_grad_enabled(self._differentiable):
            plan, owners, grads = self._prepare(groups, states, local_grads)
        return plan, Watch(plan, owners, grads, groups, states), grads

    @property
    def _differentiable(self) -> bool:
        return any(group.pipeline.differentiable for group in self._settings)

    def _read_groups(self, groups: list[Group], loss_scaled: bool) -> None:
        try:
            values = [loss_scaled, *chain.from_iterable(map(self._read, groups))]
        except KeyError as error:
            raise MissingSetting(*error.args) from None
        if same_objects(values, self._values):
            return
        old, new = self._settings, options.settings_of(self.rule, groups, loss_scaled)
        if self.plan and self._watch and _same_structures(old, new):
            self.plan.adopt(new)
        else:
            self._watch = None
        self._settings = new
        self._values = values if all(map(_is_fixed, values)) else []

    def _prepare(
        self, groups: list[Group], states: dict[Any, Any], local_grads: shards.LocalGrads
    ) -> tuple[Plan, list[torch.Tensor], list[torch.Tensor]]:
        """Check everything first: `states` is written only once nothing can fail."""
        items, owners, grads = [], [], []
        made: dict[torch.Tensor, tuple[dict[str, Any], Mapping[str, torch.Tensor]]] = {}
        ranks = self.ranks(groups)
        for place, (name, index, param) in enumerate(named_params(groups)):
            if (grad := param.grad) is not None:  # read once: another thread may set it
                name, place = self._only or (name, place)
                pipeline = self._settings[index].pipeline
                shards.check(name, param, grad)
                owners.append(param)
                grads.append(local_grads[param] if shards.is_sharded(param) else grad)
                routing.check(name, shards.local(param), grads[-1], pipeline.rule)
                if param not in made:
                    made[param] = completed(name, param, states.get(param, {}), pipeline)
                kind, shard = (
                    ranks.kind(param) if ranks else 0,
                    shards.Shard(param) if shards.is_sharded(param) else None,
                )
                items.append(Item(name, index, place, shards.local(param), made[param][1], kind, shard))
        if self._differentiable and ranks:
            raise ValueError("differentiable=True cannot follow a gradient through shards or across ranks")
        if self._differentiable:
            routes = [routing.DIFFERENTIABLE] * len(items)
        else:
            routes = routing.route_all(items, grads, self.backend)
        plan = Plan(items, grads, routes, self._settings, ranks)
        for message in routing.surprises(items, routes, self._warned):
            warnings.warn(message, stacklevel=2)
        for param, (entries, _) in made.items():
            for key in states[param].keys() - entries.keys():
                del states[param][key]  # another form of a slot
            states[param].update(entries)
        return plan, owners, grads

    def ranks(self, groups: Sequence[Group]) -> Ranks | None:
        return Ranks.of([param for group in groups for param in group["params"]], self.norm_group)

    def report(self) -> StepReport:
        if self.plan is None:
            return StepReport(None, torch.tensor(False), torch.tensor(False))
        signals = self.plan.signals()
        verdict = self.plan.gate.verdict(signals)
        no = torch.zeros_like(signals.norm, dtype=torch.bool)
        clipped, skipped = (no if flag is None else flag for flag in (verdict.clipped, verdict.skipped))
        return StepReport(verdict.grad_norm, clipped, skipped)


_steppers: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


def _after_fork() -> None:
    """A thread that held a lock does not exist in the child."""
    for stepper in _steppers:
        stepper.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def completed(
    name: str, param: torch.Tensor, old: Mapping[str, Any], pipeline: Pipeline
) -> tuple[dict[str, Any], Mapping[str, torch.Tensor]]:
    """A parameter's new state, and this rank's part of the entries that a step uses."""
    known = state.known_keys(pipeline)
    given = shards.local_state(name, param, {key: old[key] for key in known if key in old}, pipeline)
    state.check(name, shards.local(param), given, pipeline, param.shape)
    state.check_shared(name, shards.local(param), given, pipeline, param.shape)
    entries = shards.sharded_state(param, state.complete(shards.local(param), given, pipeline, param.shape), pipeline)
    others = {key: value for key, value in old.items() if key not in known}
    return entries | others, shards.local_state(name, param, entries, pipeline)


def _same_structures(old: Sequence[Settings], new: Sequence[Settings]) -> bool:
    return [group.structure for group in old] == [group.structure for group in new]


def _is_fixed(value: object) -> bool:
    """Whether the same object is sure to mean the same next time. A list or a tensor can change in place."""
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return value is None or isinstance(value, float | int | str | torch.dtype)
