"""Stepping each parameter as soon as its gradient is ready."""

import itertools
from collections import Counter
from types import TracebackType

import torch
from torch.utils.hooks import RemovableHandle

from steepest import internals
from steepest.compiler.tracing import Settings
from steepest.optim.optimizer import Optimizer
from steepest.runtime.shared_slots import coupling_problem
from steepest.settings.groups import clipping_of, named_params, pipeline_of
from steepest.settings.options import Group


def _check(optimizer: Optimizer, group: Group) -> None:
    clipping = clipping_of(optimizer._stepper.algorithm.rule, [group])
    if clipping.needs_norm and not clipping.by_tensor:
        raise ValueError(
            "step_in_backward cannot honour max_grad_norm or skip_nonfinite, nor skip_above: they need every gradient "
            "before the first update. With clip_by='tensor' they judge each gradient by itself, which it can"
        )
    if group["differentiable"]:
        raise ValueError("step_in_backward cannot honour differentiable=True: autograd cannot record a step inside it")
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        raise ValueError("step_in_backward cannot honour fused=True: a GradScaler speaks only after the backward pass")


class Handle:
    """Ends `step_in_backward`, by `remove()` or at the end of a `with` block."""

    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        self._optimizer, self._accumulation_steps = optimizer, accumulation_steps
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._backward_pass: int | None = None  # the one for which the next two were read
        self._members = dict(zip(map(id, optimizer._params()), itertools.count()))  # from an id to an index
        self._groups: list[Group] | None = None  # as they are stepped
        self._gradients: Counter[torch.Tensor] = Counter()  # since the last step()
        self._follow_groups()
        self._step_hook: RemovableHandle | None = optimizer.register_step_post_hook(self._after_step)
        optimizer._stepper.in_backward = True

    def remove(self) -> None:
        if self._step_hook is not None:
            for hook in (self._step_hook, *self._hooks.values()):
                hook.remove()
            self._step_hook, self._optimizer._stepper.in_backward = None, False

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.remove()

    def _follow_groups(self) -> None:
        """Hook the parameters that were added or thawed since the last time."""
        for param in self._optimizer._params():
            if param.requires_grad and param not in self._hooks and not torch.nn.parameter.is_lazy(param):
                self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    @internals.outside_dynamo
    def _on_gradient(self, param: torch.Tensor) -> None:
        if (backward_pass := internals.backward_pass_id()) != self._backward_pass:
            old, self._members = self._members, dict(zip(map(id, self._optimizer._params()), itertools.count()))
            self._backward_pass, self._groups = backward_pass, None
            if old.get(id(param)) != self._members.get(id(param)):  # others may have been put before it
                self._follow_groups()
        if id(param) not in self._members:  # it has left the optimizer
            return
        self._gradients[param] += 1
        if self._gradients[param] > self._accumulation_steps:
            name = next(name for name, _, each in named_params(self._optimizer.param_groups) if each is param)
            raise RuntimeError(
                f"{name} has been updated, and now got a further gradient: call step() after every "
                f"{self._accumulation_steps} backward passes, and checkpoint shared weights with use_reentrant=False"
            )
        if self._gradients[param] == self._accumulation_steps:
            self._step(param)
            param.grad = None

    def _step(self, param: torch.Tensor) -> None:
        optimizer = self._optimizer
        with optimizer._stepper.lock:
            if self._groups is None:
                for group in optimizer._groups():
                    _check(optimizer, group)
                optimizer._check_mode(optimizer.param_groups)
                self._groups = list(optimizer._as_stepped(optimizer.param_groups))
            optimizer._stepper.step(self._groups, optimizer.state, only=param)

    def _after_step(self, *_: object) -> None:
        """The loop need not call `zero_grad`, so no gradient that `step()` has used may stay."""
        self._follow_groups()
        self._gradients.clear()
        self._backward_pass = None
        for param in self._optimizer._params():
            param.grad = None


def step_in_backward(opt: Optimizer, accumulation_steps: int = 1) -> Handle:
    """Update each parameter as soon as its gradient is ready, and free the gradient.

    The loop still calls `opt.step()` after every `accumulation_steps` backward passes. That steps the parameters
    that had a gradient in only some of them, and those that have just been added or unfrozen.

    Do not use a `GradScaler`: it unscales and looks for overflow after the backward pass, when the weights have
    already been updated with scaled gradients. Clipping by `clip_grad_norm_` comes too late as well: give the
    optimizer `max_grad_norm` and `clip_by="tensor"`.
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
    for group in opt._groups():
        _check(opt, group)
        settings = Settings(pipeline_of(opt._stepper.algorithm, group))
        trained = [param for param in group["params"] if param.requires_grad and not torch.nn.parameter.is_lazy(param)]
        if any(settings.outline(param.shape, param.device).is_coupled for param in trained):
            raise ValueError(coupling_problem(settings.pipeline.rule))
    return Handle(opt, accumulation_steps)
