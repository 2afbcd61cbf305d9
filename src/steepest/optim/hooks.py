"""The hooks by which an optimizer learns of each gradient as it arrives."""

import functools
import itertools
import weakref
from collections.abc import Callable
from operator import is_
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from steepest import internals
from steepest.formats.entries import STEP
from steepest.gradients import holding
from steepest.internals import backward, sharding
from steepest.settings.groups import grad_dtype_of
from steepest.trace.graph import Value


class Listener(Protocol):
    """What `step_in_backward` is to the hooks."""

    def begin(self) -> None:
        """A backward pass has brought its first gradient."""

    def take(self, param: torch.Tensor) -> None:
        """Its gradient has arrived."""

    def restart(self, has_stepped: bool) -> None:
        """After `step()` or `zero_grad()`."""

    def check_has_grads(self, params: list[torch.Tensor], caller: str) -> None:
        """Raise if it has used the gradient of any."""


class Hooks:
    """They quantize each gradient that asks for it, and then tell the listener. They keep no optimizer alive."""

    def __init__(self, optimizer: Any) -> None:
        self.listener: Listener | None = None
        self._optimizer = weakref.ref(optimizer)
        self._params: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}  # by the parameters' ids, as are the next
        self._handles: dict[int, RemovableHandle] = {}
        self._quantizes: list[bool] = []
        self._pass: int | None = None  # the one for which the groups were read
        weakref.finalize(self, _remove, self._handles)
        self.follow()

    def follow(self) -> None:
        """Hook the parameters that have joined or thawed. With `grad_dtype`, frozen ones too, which may thaw."""
        self._read()
        if len(self._handles) < len(self._indices):
            hook = functools.partial(_on_gradient, weakref.ref(self))
            for param, quantizes in zip(self._params, self._quantizes, strict=True):
                if id(param) in self._handles or torch.nn.parameter.is_lazy(param):
                    continue
                is_wanted = (self.listener and param.requires_grad) or (quantizes and holding.matters(param))
                if is_wanted and _can_get_gradient(param):
                    self._handles[id(param)] = _registered(param, hook)

    def _read(self) -> None:
        optimizer: Any = self._optimizer()
        self._pass, self._quantizes, params = None, [], []
        for group in optimizer.param_groups if optimizer else ():
            params += group["params"]
            self._quantizes += [bool(grad_dtype_of(optimizer._stepper.algorithm.rule, group))] * len(group["params"])
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            self._params, self._indices = params, dict(zip(map(id, params), itertools.count()))
            for key in self._handles.keys() - self._indices.keys():
                self._handles.pop(key).remove()

    def remove_if_idle(self) -> None:
        self.follow()
        if not (self.listener or any(self._quantizes)) and (optimizer := self._optimizer()):
            _remove(self._handles)
            optimizer._stepper.hooks = None

    def restart(self, has_stepped: bool) -> None:
        self.follow()
        if self.listener:
            self.listener.restart(has_stepped)

    def on_gradient(self, param: torch.Tensor) -> None:
        if (backward_pass := backward.pass_id()) != self._pass:
            old = self._indices.get(id(param))
            self._read()
            if old != self._indices.get(id(param)):  # others have been put before it
                self.follow()
            if self.listener:
                self.listener.begin()
            self._pass = backward_pass
        if (index := self._indices.get(id(param))) is None:  # it has left the optimizer
            return
        if self._quantizes[index] and (optimizer := self._optimizer()):
            holding.quantize(param, optimizer._stepper.backend, functools.partial(_clock, weakref.ref(self), index))
        if self.listener:
            self.listener.take(param)


def _clock(alive: Callable[[], Hooks | None], index: int) -> tuple[int, Value]:
    if (hooks := alive()) is None or (optimizer := hooks._optimizer()) is None or index >= len(hooks._params):
        return index, 0
    return index, sharding.local(optimizer.state.get(hooks._params[index], {}).get(STEP, 0))


def _on_gradient(alive: Callable[[], Hooks | None], param: torch.Tensor) -> None:
    if hooks := alive():
        if torch.compiler.is_dynamo_compiling() or internals.dynamo_callback() is not None:  # as in `step()`
            _outside_graph(hooks, param)
        else:
            hooks.on_gradient(param)


_outside_graph = internals.outside_dynamo(Hooks.on_gradient)


def _can_get_gradient(param: torch.Tensor) -> bool:
    is_float = param.is_floating_point() or param.is_complex()
    return is_float and param.is_leaf and not param.is_inference()


def _registered(param: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """torch refuses a frozen parameter."""
    was_trained = param.requires_grad
    handle: RemovableHandle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(was_trained)
    return handle


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
