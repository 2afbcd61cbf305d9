"""Of the backward pass, and of the helpers that torch offers around it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.utils import _pytree

pass_id = torch._C._current_graph_task_id
"""That of the backward pass under way, or -1."""
_scaled: "weakref.WeakSet[Callable[[], None]]" = weakref.WeakSet()


def at_end(work: Callable[[], None]) -> None:
    """Of the backward pass under way. If that fails, `work` is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(work)


def is_scaled() -> bool:
    """Whether a backward pass from a `GradScaler`'s loss is under way. `watch` must have come before that loss."""
    return bool(_scaled)


@functools.cache
def watch(before_clipping: Callable[[list[torch.Tensor]], None]) -> None:
    """Neither a scaler nor `clip_grad_norm_` tells an optimizer of itself, or fails for want of gradients."""
    scale, clip = torch.amp.GradScaler.scale, clip_grad._clip_grads_with_norm_

    @functools.wraps(scale)
    def marking(scaler: Any, outputs: Any) -> Any:
        outputs = scale(scaler, outputs)
        for loss in _pytree.tree_leaves(outputs) if scaler.is_enabled() else ():
            if isinstance(loss, torch.Tensor) and loss.requires_grad and not torch.compiler.is_compiling():
                loss.register_hook(_mark)
        return outputs

    @functools.wraps(clip)
    def checking(parameters: Any, *args: Any, **kwargs: Any) -> None:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        before_clipping(parameters)
        clip(parameters, *args, **kwargs)

    torch.amp.GradScaler.scale = marking  # type: ignore[method-assign, assignment]
    clip_grad._clip_grads_with_norm_ = torch.nn.utils.clip_grads_with_norm_ = checking


def _mark(_: torch.Tensor) -> None:
    def mark() -> None:
        """It lives as long as the pass, however that ends."""
        _scaled.discard(alive())  # type: ignore[arg-type]

    alive = weakref.ref(mark)
    _scaled.add(mark)
    at_end(mark)
