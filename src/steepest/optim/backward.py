"""Stepping each parameter as soon as its gradient is ready."""

import functools
from types import TracebackType

import torch
from torch.utils.hooks import RemovableHandle

from steepest.optim import options
from steepest.optim.optimizer import Optimizer
from steepest.optim.options import Group
from steepest.optim.stepper import Stepper, named_params


def _check(optimizer: Optimizer, group: Group) -> None:
    if options.gate_of([group]).needs_norm:
        raise ValueError(
            "step_in_backward cannot honour max_grad_norm or skip_nonfinite: they need every gradient "
            "before the first update"
        )
    if group["differentiable"]:
        raise ValueError("step_in_backward cannot honour differentiable=True: autograd cannot record a step inside it")
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        raise ValueError("step_in_backward cannot honour fused=True: a GradScaler speaks only after the backward pass")


class _Alone:
    """Steps one parameter, as a group of its own that follows the real one."""

    def __init__(self, optimizer: Optimizer, name: str, index: int, place: int) -> None:
        self.optimizer, self.name, self.index = optimizer, name, index
        self.stepper = Stepper(optimizer._stepper.rule, optimizer._stepper.backend, only=(name, place))
        self.group: Group = {}
        self.gradients = 0  # since the last step()

    def step(self, param: torch.Tensor) -> None:
        self.group.update(self.optimizer.param_groups[self.index], params=[param])
        _check(self.optimizer, self.group)
        self.stepper.averaging = self.optimizer._stepper.averaging
        self.stepper.step([self.group], {param: self.optimizer.state[param]}, None, None)


class Handle:
    """Ends `step_in_backward`, by `remove()` or at the end of a `with` block."""

    def __init__(self, optimizer: Optimizer, hooks: list[RemovableHandle]) -> None:
        self._stepper, self._hooks = optimizer._stepper, hooks
        self._stepper.in_backward = True

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
            self._stepper.in_backward = False

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.remove()


def step_in_backward(opt: Optimizer, accumulation_steps: int = 1) -> Handle:
    """Update each parameter as soon as its gradient is ready, and free the gradient.

    The loop still calls `opt.step()` after every `accumulation_steps` backward passes. That steps the parameters
    that had a gradient in only some of them.

    Do not use a `GradScaler`: it unscales and looks for overflow after the backward pass, when the weights have
    already been updated with scaled gradients. Clipping by `clip_grad_norm_` comes too late as well.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"step_in_backward takes a steepest optimizer, got {type(opt).__name__}")
    if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be a whole number, 1 or more, got {accumulation_steps!r}")
    if opt._stepper.in_backward:
        raise RuntimeError("this optimizer already steps in backward: remove() the first handle")
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise RuntimeError("step_in_backward would update the weights before the ranks have averaged their gradients")
    for group in opt.param_groups:
        _check(opt, group)

    def on_gradient(alone: _Alone, param: torch.Tensor) -> None:
        alone.gradients += 1
        if alone.gradients > accumulation_steps:
            raise RuntimeError(
                f"{alone.name} has been updated, and now got a further gradient: call step() after every "
                f"{accumulation_steps} backward passes, and checkpoint shared weights with use_reentrant=False"
            )
        if alone.gradients == accumulation_steps:
            alone.step(param)
            param.grad = None

    def after_step(*_: object) -> None:
        for param, alone in each.items():
            alone.gradients, param.grad = 0, None

    named = enumerate(named_params(opt.param_groups))
    each = {param: _Alone(opt, name, index, place) for place, (name, index, param) in named if param.requires_grad}
    hooks = [param.register_post_accumulate_grad_hook(functools.partial(on_gradient, each[param])) for param in each]
    return Handle(opt, [*hooks, opt.register_step_post_hook(after_step)])
