"""Keeps a model off those of torch's paths whose gradients are missing or wrong under `vmap`, or in second order."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from steepest import internals


@contextlib.contextmanager
def exact_gradients() -> Iterator[None]:
    """Around a forward pass. The outputs stay the same, up to rounding."""
    with sdpa_kernel(SDPBackend.MATH), _Substitutions():  # fused attention has no second derivative
        yield


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Under `vmap`, torch keeps the gradient from the first task's padding row only, and fails on a sparse one."""
    rows = functional.embedding(input, weight, **options | {"sparse": False})
    if padding_idx is None:
        return rows
    return torch.where(input[..., None] == padding_idx % len(weight), rows.detach(), rows)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused operation's second derivative does not match finite differences."""
    return v * g * v.square().sum_to_size(g.shape).rsqrt()  # g has one number for each norm, so it implies dim


_SUBSTITUTES: dict[object, Callable[..., Tensor]] = {
    functional.embedding: _embedding,
    internals.weight_norm: _weight_norm,
}


class _Substitutions(TorchFunctionMode):
    """Any mode also turns off the fast path of torch's attention layers, which has no derivative at all.

    They would take it in eval mode under `vmap`, where no tensor admits to requiring a gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known_hooks: list[object] = [internals.saved_tensor_hooks(False)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (hooks := internals.saved_tensor_hooks(False)) not in self._known_hooks:
            self._known_hooks.append(_recompute_exactly(*hooks))
        return _SUBSTITUTES.get(func, func)(*args, **kwargs or {})


def _recompute_exactly(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> object:
    """Replace the hooks that an activation checkpoint has just set, and that it will remove when its region ends.

    It runs the region again when a saved tensor is unpacked, long after our block, and must then take the same paths.
    """
    hooks = pack, exact_gradients()(unpack)
    internals.replace_saved_tensor_hooks(*hooks)
    return hooks
