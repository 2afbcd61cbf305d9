"""Steps leaves in place, on plans that are kept from call to call."""

import functools
import threading
from collections.abc import Hashable, Sequence

import torch

from steepest.binding.inputs import Inputs
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.functional.state import Leaf, Shared, operands
from steepest.interrupts import on_interrupt
from steepest.runtime import plan

_KEPT = 16  # plans for each thread. They hold no tensor, so one serves any pytree of the same shapes
_warned: set[str] = set()


class _Plans(threading.local):
    def __init__(self) -> None:
        self.by_use: dict[Hashable, plan.Plan] = {}  # the most recently used last


_plans = _Plans()


class _Inputs(Inputs):
    def __init__(self, leaves: Sequence[Leaf], shared: Shared, settings: Settings) -> None:
        params = [leaf.param for leaf in leaves]
        super().__init__(params, [leaf.grad for leaf in leaves], params, [leaf.state for leaf in leaves], [settings])
        self._leaves, self._shared = leaves, shared

    def name(self, index: int) -> str:
        return self._leaves[index].path

    def checked(self, index: int) -> Operands:
        return operands(self._leaves[index]._replace(grad=self.grads[index]), index, self.settings[0].pipeline)

    def shared_slots(self, group: int, device: torch.device) -> Shared:
        return self._shared


def step_(pipeline: Pipeline, leaves: Sequence[Leaf], shared: Shared) -> None:
    inputs, plans = _Inputs(leaves, shared, settings := Settings(pipeline)), _plans.by_use
    # The ends tell most pytrees apart. Those that they do not take turns on one plan, which is then patched.
    ends = [(leaf.param.shape, leaf.param.dtype, leaf.param.device) for leaf in (*leaves[:1], *leaves[-1:])]
    key = settings.kernel_key, len(leaves), *ends
    if (kept := plans.pop(key, None)) is None:  # it is put back only after a whole step
        kept = plan.Plan("auto", _warned)
        kept.arrange([len(leaves)])
    kept.configure([settings], [settings.kernel_key])
    with on_interrupt(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled())):
        kept.step(inputs)
    # A differentiable update may have saved this state for its backward pass. The plan marks the parameters.
    torch.autograd.graph.increment_version(inputs.accepted_state)
    plans[key] = kept
    if len(plans) > _KEPT:
        del plans[next(iter(plans))]
