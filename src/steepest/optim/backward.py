"""Stepping each parameter as soon as its gradient is ready."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import is_
from types import TracebackType
from typing import Any

import torch

from steepest import internals
from steepest.compiler.tracing import Settings
from steepest.distributed.shards import is_sharded
from steepest.gradients.holding import release_buffer
from steepest.internals import backward, sharding, subclasses
from steepest.optim.hooks import Hooks
from steepest.optim.optimizer import Optimizer
from steepest.runtime.shared_slots import coupling_problem
from steepest.settings.groups import clipping_of, named_params, pipeline_of
from steepest.settings.options import Group
from steepest.tensors import layout

_LARGEST_BUNDLE = 1 << 17  # elements
_FEWEST_BUNDLES = 64
_live: "weakref.WeakSet[_InBackward]" = weakref.WeakSet()


def check(optimizer: Optimizer, ranks: bool = True) -> None:
    """Raise unless it can step in the backward pass. `ranks`: on these, without being sharded first."""
    _check_groups(optimizer)
    _check_ranks(optimizer._params() if ranks else ())
    for group in optimizer.param_groups:
        settings = Settings(pipeline_of(optimizer._stepper.algorithm, group))
        trained = [param for param in group["params"] if param.requires_grad and not torch.nn.parameter.is_lazy(param)]
        if any(settings.outline(param.shape, param.device).is_coupled for param in trained):
            raise ValueError(coupling_problem(settings.pipeline.rule))


def _check_groups(optimizer: Optimizer) -> None:
    groups = optimizer._groups()
    if clipping_of(optimizer._stepper.algorithm.rule, groups).needs_all:
        raise ValueError(
            "step_in_backward cannot honour max_grad_norm or skip_nonfinite, nor skip_above: they need every gradient "
            "before the first update. With clip_by='tensor' they judge each gradient by itself, which it can"
        )
    if any(group["differentiable"] for group in groups):
        raise ValueError("step_in_backward cannot honour differentiable=True: autograd cannot record a step inside it")
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        raise ValueError("step_in_backward cannot honour fused=True: a GradScaler speaks only after the backward pass")


def _check_ranks(params: Sequence[torch.Tensor]) -> None:
    dist = torch.distributed
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if has_ranks and not {id(param) for param in params if param.requires_grad} <= sharding.of_fsdp2():
        raise RuntimeError(
            "step_in_backward would update the weights before the ranks have averaged their gradients: "
            "shard all trained parameters with FSDP2's fully_shard, which averages first"
        )


def _bundles(params: Sequence[torch.Tensor]) -> list[range]:
    """For each index, the neighbours that are stepped with it. A step for each small tensor would be slow."""
    sizes = [0 if torch.nn.parameter.is_lazy(param) else param.numel() for param in params]
    limit, found, total = min(_LARGEST_BUNDLE, sum(sizes) // _FEWEST_BUNDLES), list[range](), 0
    for index, size in enumerate(sizes):
        if (total := total + size) > limit:
            found += [range(len(found), index)] * (index - len(found))
            total = size
    return found + [range(len(found), len(sizes))] * (len(sizes) - len(found))


def _is_a_part(tensor: torch.Tensor) -> bool:
    """Of a larger one. To autograd, a write to it may be a write to the other parts too."""
    return layout.is_plain(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes


class _InBackward:
    """Steps a bundle when all of its gradients are complete, and at the end of the pass whatever is."""

    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        self._params: list[torch.Tensor] = []  # in the order in which they are stepped
        self._indices: dict[int, int] = {}  # by their ids
        self._bundles: list[range] = []
        self._parts: set[int] = set()  # the indices that wait for the end of the pass
        self._groups: list[Group] = []  # as they are stepped in this pass
        self._arrivals: dict[int, tuple[Callable[[], Any], int, int]] = {}  # a gradient, its version, and the passes
        self._complete: set[int] = set()  # the ids of the parameters that have had all gradients of this step
        self._waiting: dict[range, list[int]] = defaultdict(list)
        self._trained: dict[range, int] = {}  # how many a bundle waits for
        _live.add(self)

    def begin(self) -> None:
        if backward.is_scaled():
            raise RuntimeError(
                "step_in_backward cannot serve a GradScaler, which unscales and looks for overflow only after the "
                "backward pass. No weight has been changed. Train in bfloat16, or use grad_dtype=torch.int8 instead"
            )
        _check_groups(optimizer := self._optimizer())
        optimizer._check_mode(optimizer.param_groups)
        self._groups, self._trained = list(optimizer._as_stepped(optimizer.param_groups)), {}
        params = [param for group in self._groups for param in group["params"]]
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            _check_ranks(params)
            self._params, self._bundles = params, _bundles(params)
            self._indices = {id(param): index for index, param in enumerate(params)}
            self._parts = {index for index, param in enumerate(params) if _is_a_part(param)}
            self._arrivals.clear()
            self._waiting.clear()
        if backward.pass_id() >= 0:  # FSDP2 may call hooks after the pass
            backward.at_end(self._step_all)

    def take(self, param: torch.Tensor) -> None:
        bundle = self._bundles[index := self._indices[id(param)]]
        if id(param) in self._complete:
            raise RuntimeError(
                f"{self._name(param)} has been updated, and now got a further gradient: call step() after every "
                f"{self._accumulation_steps} backward passes, and checkpoint shared weights with use_reentrant=False"
            )
        if self._accumulation_steps > 1 and self._count(index, param) < self._accumulation_steps:
            return
        self._complete.add(id(param))
        (waiting := self._waiting[bundle]).append(index)
        if len(waiting) == (self._trained.get(bundle) or self._count_trained(bundle)):
            self._step(bundle)
        elif type(param) not in layout.PLAIN_TYPES:
            release_buffer(param.grad)

    def _count(self, index: int, param: Any) -> int:
        """How many passes are in its gradient. One that was replaced or edited, as by `zero_grad`, starts again."""
        grad: Any = param.grad
        last, seen, count = self._arrivals.get(index, (object, 0, 0))
        # FSDP2 adds to the shard, which leaves the gradient's version alone.
        count = count + 1 if internals.version(grad) <= seen + (not is_sharded(grad)) and last() is grad else 1
        if count == 1 and _is_a_part(grad) and not subclasses.is_view(grad):
            grad = param.grad = grad.data  # with a version of its own
        self._arrivals[index] = weakref.ref(grad), internals.version(grad), count
        return count

    def _count_trained(self, bundle: range) -> int:
        is_held_back = not self._parts.isdisjoint(bundle)
        count = -1 if is_held_back else sum([param.requires_grad for param in self._params[bundle.start : bundle.stop]])
        return self._trained.setdefault(bundle, count)

    def _step(self, bundle: range) -> None:
        optimizer, indices = self._optimizer(), self._waiting.pop(bundle)
        with optimizer._stepper.lock:
            optimizer._stepper.step(self._groups, optimizer.state, early=(bundle, indices))
        for index in indices:
            self._params[index].grad = None

    @internals.outside_dynamo
    def _step_all(self) -> None:
        for bundle in [*self._waiting]:
            self._step(bundle)

    def restart(self, has_stepped: bool) -> None:
        """The loop need not call `zero_grad`, so no gradient that `step()` has used may stay."""
        for kept in self._arrivals, self._complete, self._waiting:
            kept.clear()
        if has_stepped:
            for param in self._optimizer()._params():
                param.grad = None

    def check_has_grads(self, params: list[torch.Tensor], caller: str) -> None:
        for param in [param for param in params if id(param) in self._complete][:1]:
            raise RuntimeError(
                f"{caller} comes too late: step_in_backward has updated {self._name(param)}, and freed its gradient. "
                "To clip, give the optimizer max_grad_norm and clip_by='tensor'. The norm is then in opt.last_step"
            )

    def _name(self, param: torch.Tensor) -> str:
        return next((name for name, _, x in named_params(self._optimizer().param_groups) if x is param), "a parameter")


def _before_clipping(params: list[torch.Tensor]) -> None:
    for each in list(_live):
        each.check_has_grads(params, "clip_grad_norm_")


class Handle:
    """Ends `step_in_backward`, by `remove()` or at the end of a `with` block."""

    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        backward.watch(_before_clipping)
        self._optimizer, self._listener = optimizer, _InBackward(optimizer, accumulation_steps)
        self._hooks = optimizer._stepper.hooks = optimizer._stepper.hooks or Hooks(optimizer)
        self._hooks.listener = self._listener
        self._hooks.follow()

    def remove(self) -> None:
        if self._hooks.listener is self._listener:
            _live.discard(self._listener)
            self._hooks.listener = None
            self._hooks.remove_if_idle()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.remove()


def step_in_backward(opt: Optimizer, accumulation_steps: int = 1) -> Handle:
    """Update each parameter as soon as its gradient is ready, and free the gradient.

    The loop still calls `opt.step()` after every `accumulation_steps` backward passes. That steps the parameters
    that had a gradient in only some of them. `zero_grad()` starts the count again.

    A `GradScaler` and `clip_grad_norm_` act after the backward pass, which is too late, so they are errors. To clip,
    give the optimizer `max_grad_norm` and `clip_by="tensor"`. On several ranks, the model must be sharded by FSDP2.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"step_in_backward takes a steepest optimizer, got {type(opt).__name__}")
    if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be a whole number, 1 or more, got {accumulation_steps!r}")
    if opt._stepper.hooks and opt._stepper.hooks.listener:
        raise RuntimeError("this optimizer already steps in backward: remove() the first handle")
    check(opt)
    return Handle(opt, accumulation_steps)
