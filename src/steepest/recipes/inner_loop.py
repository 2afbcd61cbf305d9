"""The inner loop of meta-learning: many copies of one model, each fitted to its own task.

Only the forward pass and the rule run under `vmap`. Gradients come from ordinary autograd: the tasks share no copy,
so the gradient of their summed losses is each task's own. A model that `vmap` refuses needs only a loop in its place.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call

from steepest import functional
from steepest.internals import pytree
from steepest.recipes.exact import exact_gradients
from steepest.rules import Rule
from steepest.tensors.devices import without_autocast

Tensors: TypeAlias = dict[str, Tensor]
Batch: TypeAlias = tuple[Any, Any]
"""Inputs and targets: tensors, or pytrees of them, whose first dimension is the task."""


class Copies(NamedTuple):
    """What each task has of its own. The first dimension is the task."""

    params: Tensors
    buffers: Tensors


class InnerLoop:
    """Fits copies of `model`, which is never written to.

    Args:
        names: The parameters to adapt, while they are not frozen. All tasks share the others.
        rule: `None` is plain gradient descent at `lr`.
        learned_lrs: For each name a learning rate in place of `lr`, or empty.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        names: list[str],
        rule: Rule | None,
        lr: float,
        learned_lrs: Tensors,
    ) -> None:
        self.model, self.loss_fn, self.names = model, loss_fn, names
        self.rule, self.lr, self.learned_lrs = rule, lr, learned_lrs
        self._use_vmap = True

    def start(self) -> Tensors:
        """The model's own parameters that every task starts from."""
        own: Tensors = dict(self.model.named_parameters())
        if params := {name: own[name] for name in self.names if own[name].requires_grad}:
            return params
        raise ValueError(f"there is nothing to adapt, because these parameters are all frozen: {self.names}")

    def fit(self, support: Batch, steps: int, second_order: bool) -> Copies:
        """The copies after `steps` steps. In first order, their Jacobian to the start is the identity."""
        tasks = len(pytree.tree_leaves(support)[0])
        start = Copies(self.start(), dict(self.model.named_buffers()))
        params, buffers = pytree.tree_map(lambda tensor: tensor.expand(tasks, *tensor.shape), start)
        state = None if self.rule is None else torch.vmap(functools.partial(functional.init, self.rule))(params)
        for _ in range(steps):
            losses, buffers = self.losses(Copies(params, buffers), support)
            with without_autocast(losses.device):
                inputs = list(params.values())
                found = torch.autograd.grad(losses.sum(), inputs, create_graph=second_order, allow_unused=True)
            grads = {name: grad for name, grad in zip(params, found, strict=True) if grad is not None}
            with torch.set_grad_enabled(second_order):
                stepped, state = self._update(params, grads, state)
            for name in grads:
                old = params[name]
                new = stepped[name] if second_order else stepped[name] + (old - old.detach())
                params[name] = old + self.learned_lrs[name] / self.lr * (new - old) if self.learned_lrs else new
        return Copies(params, buffers)

    def losses(self, copies: Copies, batch: Batch) -> tuple[Tensor, Tensors]:
        """Each task's loss, and its buffers after the forward pass."""
        no_checkpointing = torch.autograd.graph.disable_saved_tensors_hooks(
            "MetaOptimizer cannot run with activation checkpointing or other hooks on saved tensors: turn them off. "
            "A checkpoint would recompute with the model's own weights, and not the adapted ones"
        )
        with no_checkpointing, exact_gradients():
            if not self._use_vmap or len(pytree.tree_leaves(batch)[0]) == 1:
                return self._task_by_task(copies, batch)
            rewind = random_state(pytree.tree_leaves(copies)[0].device)
            try:
                together: tuple[Tensor, Tensors] = torch.vmap(self._loss, randomness="different")(copies, batch)
                return together
            except Exception as error:
                reason = str(error).partition("\n")[0]
            rewind()
            result = self._task_by_task(copies, batch)  # if the fault is not vmap's, this raises it
        self._use_vmap = False
        message = f"steepest: vmap cannot run {type(self.model).__name__} or its loss, so it runs task by task"
        warnings.warn(f"{message}, which is slower. vmap said: {reason}", stacklevel=2)
        return result

    def forward(self, own: Copies, *args: Any, **kwargs: Any) -> tuple[Any, Tensors]:
        """The output of one task's copy, and its new buffers."""
        tensors = own.params | {name: buffer.clone() for name, buffer in own.buffers.items()}
        placed = {place: tensors[name] for place, name in _places(self.model).items() if name in tensors}
        output = functional_call(self.model, placed, args, kwargs, tie_weights=False)
        return output, {name: placed[name].detach() for name in own.buffers}

    def _loss(self, own: Copies, batch: Batch) -> tuple[Tensor, Tensors]:
        inputs, targets = batch
        output, buffers = self.forward(own, inputs)
        loss = self.loss_fn(output, targets)
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a 0-d tensor for one task, got {found}")
        return loss, buffers

    def _task_by_task(self, copies: Copies, batch: Batch) -> tuple[Tensor, Tensors]:
        tasks = range(len(pytree.tree_leaves(batch)[0]))
        losses, buffers = zip(*(self._loss(*one_task((copies, batch), task)) for task in tasks), strict=True)
        return torch.stack(losses), {name: torch.stack([own[name] for own in buffers]) for name in copies.buffers}

    def _update(self, params: Tensors, grads: Tensors, state: Any) -> tuple[Tensors, Any]:
        """One step of every task. A parameter that is missing from `grads` is left alone."""
        if (rule := self.rule) is None:
            return {name: params[name].add(grad, alpha=-self.lr) for name, grad in grads.items()}, None

        def update(params: Tensors, grads: Tensors, state: functional.State) -> tuple[Tensors, functional.State]:
            padded = {name: grads.get(name) for name in params}
            return functional.update(rule, params, padded, state, differentiable=True)

        stepped, state = torch.vmap(update)(params, grads, state)
        return {name: stepped[name] for name in grads}, state


def _places(model: nn.Module) -> dict[str, str]:
    """For each attribute that holds a parameter or a buffer, that tensor's first name.

    torch's `tie_weights` visits a module once for each of its names, and then leaves our tensors in the model.
    """
    first_names: dict[Tensor, str] = {}
    return {
        place: first_names.setdefault(tensor, place)
        for prefix, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for place, tensor in members(prefix, recurse=False, remove_duplicate=False)
    }


def one_task(nest: Any, task: int) -> Any:
    return pytree.tree_map(lambda tensor: tensor[task], nest)


def random_state(device: torch.device) -> Callable[[], None]:
    """A function that puts the global generators of the CPU and of `device` back as they are now."""
    module = torch.get_device_module(device)
    on_cpu, on_device = torch.get_rng_state(), None if device.type == "cpu" else module.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            module.set_rng_state(on_device, device)

    return rewind
