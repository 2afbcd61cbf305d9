"""An optimizer's step: reads its groups, and runs its plan on the tensors as they are now."""

import os
import threading
import weakref
from operator import is_
from typing import Any

import torch

from steepest.averaging.resting import Resting
from steepest.averaging.swapping import Resumed
from steepest.binding.operands import Axis, Route
from steepest.checkpoint.template import Template
from steepest.distributed.replicas import check_agreement
from steepest.optim.group_reader import GroupReader
from steepest.optim.inputs import GroupInputs, Members, StaleMembers
from steepest.optim.report import StepReport, report_of
from steepest.rules import Rule
from steepest.runtime.plan import Plan
from steepest.settings.options import Group
from steepest.trace.graph import Value

_steppers: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


class Stepper:
    """All that an optimizer changes outside its groups and state. Wrappers that copy attributes then share it."""

    def __init__(self, rule: type[Rule], backend: str, norm_group: Any = None, replica_group: Any = None) -> None:
        self.rule, self.backend, self.norm_group, self.replica_group = rule, backend, norm_group, replica_group
        self.in_backward = False
        self.averaging = False  # inside ema_weights()
        self.resumed: Resumed | None = None  # until the first step after a checkpoint that was saved there
        self.resting: Resting | None = Resting()  # None: no group had an average at the last step
        self.template = Template()
        self.lock = threading.RLock()  # a plan's tables serve one step at a time
        self.plan = Plan(backend, warned=set(), replicas=None if replica_group is None else Axis(replica_group))
        self._alone: tuple[str, int] | None = None
        self._last_params: list[Any] = []
        self._early: list[Stepper] = []  # those that took their share of the last step in the backward pass
        self._is_begun = False  # whether that step has yet to be completed by `step`
        self._reset()
        _steppers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.rule, self.backend, self.norm_group, self.replica_group)

    def __deepcopy__(self, _: object) -> "Stepper":
        return Stepper(self.rule, self.backend, self.norm_group, self.replica_group)  # a process group cannot be copied

    def forget_resumed(self) -> None:
        if self.resumed:
            self.resumed.cancel()
        self.resumed = None

    def for_one_parameter(self, name: str, seed: int) -> "Stepper":
        """Another stepper, for a group that holds just that parameter."""
        stepper = Stepper(self.rule, self.backend)
        stepper._alone, stepper.plan.warned = (name, seed), self.plan.warned
        return stepper

    def count_in(self, early: "Stepper") -> None:
        """Let the report of the step that is under way cover the one that `early` has just taken."""
        if not self._is_begun:
            self._early, self._is_begun = [], True
        self._early.append(early)

    def step(self, groups: list[Group], states: dict[Any, Any], loss_scale: Value, found_inf: Value) -> None:
        """The caller holds the lock."""
        if torch.is_inference_mode_enabled() and not any(p.is_inference() for each in groups for p in each["params"]):
            with torch.inference_mode(False), torch.no_grad():  # what it makes must serve later steps too
                return self.step(groups, states, loss_scale, found_inf)
        grad_mode = torch.is_grad_enabled()
        try:
            self._reader.read(groups, loss_scale is not None or found_inf is not None)
            members = self._current_members(groups)
            if self.replica_group is not None:
                check_agreement(self.replica_group, members.params)
            if self.resting or self.plan.is_averaged:
                resting = self.resting or Resting()
                resting.before_step(self.plan, members, states)
                self.resting = resting if self.plan.is_averaged else None
            inputs = GroupInputs(members, groups, states, self.plan.settings)
            self.plan.step(inputs, 1.0 if loss_scale is None else loss_scale, 0.0 if found_inf is None else found_inf)
            if self.resting:
                early = {each._last_params[0] for each in self._early} if self._is_begun else ()
                self.resting.after_step(self.plan, members, states, inputs, early)
            self._last_params = members.params
            if self._early:
                self._early, self._is_begun = self._early if self._is_begun else [], False
        except StaleMembers:
            self._reset()
            self.step(groups, states, loss_scale, found_inf)
        except BaseException:  # the plan may be half patched
            torch.set_grad_enabled(grad_mode)  # an interrupt can come between a `with` and its block
            self._reset()
            raise

    def _reset(self) -> None:
        self.plan.reset()
        self._reader = GroupReader(self.rule, self.plan)
        self._members: Members | None = None

    def _current_members(self, groups: list[Group]) -> Members:
        params, sizes, members = [], [], self._members
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
        if members is None or sizes != members.sizes or not all(map(is_, params, members.params)):
            members = self._members = Members(params, sizes, self.norm_group, self._alone)
            self.plan.arrange(sizes, members.ranks)
        return members

    def routes(self) -> dict[torch.Tensor, Route]:
        """How each parameter was served when it last had a gradient."""
        params = self._members.params if self._members else []
        return {param: route for index, param in enumerate(params) if (route := self.plan.route(index))}

    def report(self) -> StepReport:
        with self.lock:
            parts = sorted(self._early, key=lambda each: each._alone[1] if each._alone else 0)
            parts += [] if self._is_begun else [self]
            return report_of([(found, each._last_params) for each in parts if (found := each.plan.statistics())])


def _after_fork() -> None:
    """A thread that held a lock does not exist in the child, and may have left its plan half patched."""
    for stepper in _steppers:
        if stepper.lock.acquire(blocking=False):
            stepper.lock.release()
        else:
            stepper.lock = threading.RLock()
            stepper._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
