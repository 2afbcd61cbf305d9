"""Gives `torch.distributed.checkpoint` our message for codes that were saved under another sharding.

Its default planner insists on the shapes in a `state_dict()`, and that of the scales depends on the sharding. It has
no hook for that error, and shows a tensor the saved shape only by comparing it with the result of `size()`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from steepest.distributed import shards

_PLANNER = "create_default_local_load_plan"


def guarded(entry: torch.Tensor) -> torch.Tensor:
    """Another tensor with the same memory. Its copies, its pickles and its results are ordinary ones."""
    alias: Any = entry.detach()
    alias.__class__ = _guarded(alias.__class__)
    if shards.is_sharded(alias):  # a detached shard would count its writes by itself
        alias._local_tensor = shards.local(entry)
    return alias  # type: ignore[no-any-return]


def _subclass(base: Any) -> Any:
    class Scales(base):  # type: ignore[misc]
        # No __slots__ of its own: async_save copies only those that the name gives.
        __torch_function__ = torch._C._disabled_torch_function_impl

        def size(self, *args: Any, **kwargs: Any) -> Any:
            is_planning = sys._getframe(1).f_code.co_name == _PLANNER
            return _Expected(self.shape) if is_planning else super().size(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.detach().__reduce_ex__(protocol)

        def __deepcopy__(self, _: object) -> Any:
            return self.clone()

    return Scales


_guarded: Callable[[Any], Any] = functools.cache(_subclass)


class _Expected:
    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape

    def __ne__(self, saved: Any) -> bool:
        if saved != self._shape:
            raise ValueError(
                "steepest's int8 or int4 state was saved under another sharding, or for other shapes: its blocks lie "
                f"as {tuple(saved)}, and here as {tuple(self._shape)}. To reshard it, give dcp.load "
                "planner=steepest.integrations.dcp.LoadPlanner(); or convert it to one file with dcp_to_torch_save"
            )
        return False
