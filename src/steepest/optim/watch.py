"""Notices, in as little time as possible, any change that would make a plan wrong."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any

import torch

from steepest.engine import layout
from steepest.engine.plan import Plan
from steepest.optim import shards

_grad, _address = attrgetter("grad"), torch.Tensor.data_ptr
_is_dict = dict.__instancecheck__


def same_objects(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _objects(groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> list[object]:
    objects: list[object] = [*state]
    for group in groups:
        objects += (group, *group["params"])
    objects += chain.from_iterable(map(dict.values, filter(_is_dict, state.values())))
    return objects


def _describe(tensor: torch.Tensor | None) -> object:
    if tensor is None:
        return None
    strides = tensor.stride() if tensor.layout is torch.strided else tensor.layout
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, strides, tensor.is_conj(), tensor.is_neg()


def _guard(tensors: Sequence[torch.Tensor], plain: bool) -> Callable[..., bool]:
    """A test that other tensors have the types, dtypes, devices, shapes and strides of `tensors`."""
    # The guard of torch.compile does this in C++, ten times as fast, but it is private and takes plain tensors only.
    if plain and tensors:
        with contextlib.suppress(Exception):  # whatever another version of torch has made of it
            guards = torch._C._dynamo.guards.TensorGuards
            check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            if check(*tensors) is True:
                return check
    expected = list(map(_describe, tensors))
    return lambda *others: list(map(_describe, others)) == expected


class Watch:
    def __init__(
        self,
        plan: Plan,
        owners: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        groups: Sequence[Mapping[str, Any]],
        state: Mapping[Any, Any],
    ) -> None:
        self._objects = _objects(groups, state)
        self._params = [item.param for item in plan.items]
        self._owners = owners
        stepped = set(owners)
        self._idle = [param for group in groups for param in group["params"] if param not in stepped]
        sharded = list(filter(shards.is_sharded, self._objects))
        self._sharded = shards.Sharded(sharded, self._owners) if sharded else None
        fused = [route.backend != "torch" for route in plan.routes]
        self._all_fused = all(fused)
        self._state = [tensor for item in plan.items for tensor in item.state.values() if tensor.ndim]
        self._fits = _guard([*self._params, *self._state, *grads], plain=all(fused))
        self._pinned = list(chain(*((item.param, *item.state.values()) for item in compress(plan.items, fused))))
        self._addresses = list(map(_address, self._pinned))

    def grads(
        self, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any], local_grads: shards.LocalGrads
    ) -> list[torch.Tensor] | None:
        """The gradients for the plan's items, or None if the plan no longer holds."""
        grads = list(map(_grad, self._owners))
        if self._sharded:
            grads = self._sharded.grads(grads, local_grads)
        holds = (
            self._fits(*self._params, *self._state, *grads)
            and self.has_same_tensors(groups, state)
            and self._is_backed(grads)
            and not (self._idle and any(param.grad is not None for param in self._idle))
        )
        return grads if holds else None

    def _is_backed(self, grads: Sequence[torch.Tensor]) -> bool:
        if not self._all_fused:
            return all(map(layout.is_backed, filter(layout.is_plain, [*self._params, *self._state, *grads])))
        # The address of a tensor whose storage was freed is its offset. Of parameters and state, that is a change.
        return min(map(_address, grads), default=0) > 2**36 or all(map(layout.is_backed, grads))

    def has_same_tensors(self, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> bool:
        return (
            same_objects(_objects(groups, state), self._objects)
            and (not self._sharded or self._sharded.unmoved())
            and list(map(_address, self._pinned)) == self._addresses
        )

    def about_to_write(self) -> None:
        if self._sharded:
            self._sharded.about_to_write()
