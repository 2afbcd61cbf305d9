"""A parameter's state: what it holds, in which dtype and layout, and how it is first made."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch

from steepest.backends.llvm import team
from steepest.backends.torch import as_real
from steepest.engine import layout
from steepest.engine.pipeline import EMA, STEP, Pipeline
from steepest.graph import Level, Value, widest_float
from steepest.rules import Slot


def dtype_of(key: str, level: Level, param: torch.Tensor) -> torch.dtype:
    if level is Level.TENSOR:
        return widest_float(param.device)
    if key == EMA or param.dtype.to_real() == torch.float16:  # float16 cannot hold a squared gradient
        return torch.promote_types(param.dtype, torch.float32)
    return param.dtype


def first_value(slot: Slot, param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    init: Value = slot.init(as_real(param)) if callable(slot.init) else slot.init
    if slot.scalar:
        value = torch.zeros((), dtype=dtype, device=param.device)
    else:
        value = torch.zeros_like(param, dtype=dtype)
    if isinstance(init, torch.Tensor):
        as_real(value).copy_(init.reshape(()) if init.numel() == 1 else init)
    elif init != 0:
        as_real(value).fill_(init)
    return value


def check(name: str, param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline, devices: bool = True) -> None:
    """Raise unless every entry that `state` has can serve `param`."""
    for key, level in pipeline.entries().items():
        value = state.get(key)
        if value is None or (level is Level.TENSOR and isinstance(value, int | float)):
            continue
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"the state {key!r} of {name} must be a tensor, got {type(value).__name__}")
        if level is Level.ELEMENT:
            layout.check_pair(name, param, f"state {key!r}", value, devices)
        elif value.numel() != 1:
            raise ValueError(f"the state {key!r} of {name} must be one number, got shape {tuple(value.shape)}")


def complete(param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline) -> dict[str, torch.Tensor]:
    """The entries that a step needs: those of `state` in the right form, and first values for the rest."""
    slots = {**pipeline.rule.slots(), STEP: Slot(scalar=True), EMA: Slot(init=lambda param: param)}
    given = {key: value for key, value in state.items() if value is not None}
    kept = [name in given for name, _ in pipeline.slots]
    if kept and not any(kept):
        given.pop(STEP, None)  # new moments need a new count, or their bias correction is wrong
    elif any(kept):
        given.setdefault(STEP, 1)  # torch's SGD keeps momentum but no count
    entries = {}
    for key, level in pipeline.entries().items():
        dtype = dtype_of(key, level, param)
        if key in given:
            entries[key] = conform(given[key], level, param, dtype)
        else:
            make = functools.partial(first_value, slots[key], param.detach(), dtype)
            entries[key] = team.fork_safe(make) if param.is_cpu else make()
    return entries


def conform(value: Value, level: Level, param: torch.Tensor, dtype: torch.dtype, copy: bool = False) -> torch.Tensor:
    """`value` in `dtype`, on the device of `param` and in its layout; the same object if it already is."""
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=dtype, device=param.device)
    if level is Level.TENSOR:
        return (value.reshape(()) if value.ndim else value).to(param.device, dtype, copy=copy)
    value = value.to_dense() if value.is_sparse else value  # as torch's SGD keeps momentum for sparse gradients
    if not copy and value.dtype == dtype and (layout.same_order(param, value) or not layout.is_dense(param)):
        return cast(torch.Tensor, value)
    return torch.empty_like(param, dtype=dtype).copy_(value)
