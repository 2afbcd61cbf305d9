"""A parameter's state: which tensors it has, how they are first made, and how others are brought into their form."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from steepest.backends.llvm import team
from steepest.backends.torch import as_real
from steepest.engine import layout, storage
from steepest.engine.pipeline import CODES, EMA, EMA_STARTED, RESIDUAL, SCALES, STEP, UNSTARTED, Pipeline, SlotForm
from steepest.graph import BLOCK, Level, Value, widest_float
from steepest.rules import Slot

SMALLEST_CODED = 4096  # elements. Biases and norms are sensitive, and too small to matter for memory
_PIECE = 1024 * BLOCK  # elements converted at a time, which bounds the temporaries

Entries = dict[str, torch.Tensor]


def _at_least_float32(param: torch.Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def dtype_of(slot: SlotForm, param: torch.Tensor, wanted: torch.dtype | None, whole: torch.Size) -> torch.dtype:
    """The dtype of a slot under `state_dtype=wanted`; int8 stands for codes and scales.

    Here and below, `whole` is the shape of the whole parameter, of which `param` may be a shard.
    """
    if slot.scalar:
        return widest_float(param.device)
    if slot.narrowest == torch.float32:
        return _at_least_float32(param)
    if wanted is None:  # float16 cannot hold a squared gradient
        return param.dtype if param.dtype == torch.bfloat16 else _at_least_float32(param)
    if slot.holds == "exact" or param.is_complex():
        return _at_least_float32(param)
    if wanted == torch.int8:
        return torch.float32 if whole.numel() < SMALLEST_CODED else slot.narrowest
    return wanted


def _is_compensated(param: torch.Tensor, pipeline: Pipeline) -> bool:
    return pipeline.rounding == "compensated" and param.dtype in (torch.bfloat16, torch.float16)


def keys_of(slot: SlotForm) -> tuple[str, ...]:
    """Those of all the forms that a slot can take."""
    return slot.name, slot.name + CODES, slot.name + SCALES


def has(state: Mapping[str, Any], slot: SlotForm) -> bool:
    return any(state.get(key) is not None for key in keys_of(slot))


def known_keys(pipeline: Pipeline) -> list[str]:
    """The keys that `complete` reads. Its result replaces all of them."""
    average = [] if pipeline.ema_decay is None else [EMA, EMA_STARTED]
    return [STEP, *(key for slot in pipeline.slots for key in keys_of(slot)), *pipeline.shaped, *average, RESIDUAL]


def check(
    name: str,
    param: torch.Tensor,
    state: Mapping[str, Any],
    pipeline: Pipeline,
    whole: torch.Size,
    devices: bool = True,
) -> None:
    """Raise unless every entry that `state` has can serve `param`."""
    for key in known_keys(pipeline):
        value = state.get(key)
        if value is None:
            continue
        level = pipeline.level(key)
        if level is Level.TENSOR and isinstance(value, int | float):
            continue
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"the state {key!r} of {name} must be a tensor, got {type(value).__name__}")
        if key in pipeline.shaped:
            if value.shape != (shape := pipeline.shapes(whole).get(key)) or (devices and value.device != param.device):
                found = f"{tuple(value.shape)} on {value.device}"
                raise ValueError(
                    f"the state {key!r} of {name} must have the shape {shape} on {param.device}, got {found}"
                )
        elif level is Level.ELEMENT:
            layout.check_pair(name, param, f"state {key!r}", value, devices)
        elif value.numel() != (count := 1 if level is Level.TENSOR else _blocks(param)):
            wanted = "one number" if count == 1 else f"{count} numbers"
            raise ValueError(f"the state {key!r} of {name} must be {wanted}, got shape {tuple(value.shape)}")
        if key.endswith((CODES, SCALES)):
            _check_coded(name, key.rpartition("_")[0], state)


def _is_shared(value: object) -> bool:
    """Whether other processes may be stepping it too, as in A3C. It must then stay the tensor that it is."""
    return isinstance(value, torch.Tensor) and value.is_cpu and layout.is_plain(value) and value.is_shared()


def check_shared(
    name: str, param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline, whole: torch.Size
) -> None:
    """Raise if `state_dtype` asks to convert a slot that is in shared memory."""
    for slot in pipeline.slots:
        wanted = dtype_of(slot, param, pipeline.state_dtype, whole)
        for key in (slot.name, slot.name + CODES):
            value = state.get(key)
            obliged = key != slot.name or (pipeline.state_dtype is not None and not slot.scalar)
            if obliged and value is not None and _is_shared(value) and value.dtype != wanted:
                raise ValueError(
                    f"the state {key!r} of {name} is {value.dtype} in shared memory, and converting it to {wanted} "
                    "would make it private: give state_dtype the state's own"
                )


def _check_coded(name: str, slot: str, state: Mapping[str, Any]) -> None:
    found = [getattr(state.get(slot + part), "dtype", None) for part in (CODES, SCALES)]
    if found != [torch.int8, torch.float32]:
        raise ValueError(f"the 8-bit state {slot!r} of {name} needs int8 codes and float32 scales, got {found}")


def _blocks(param: torch.Tensor) -> int:
    return -(-param.numel() // BLOCK)


def fresh(param: torch.Tensor, pipeline: Pipeline) -> Entries:
    return complete(param, {}, pipeline, param.shape)


def complete(param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline, whole: torch.Size) -> Entries:
    """The entries that a step needs: those of `state` in the right form, and first values for the rest."""
    kept = [has(state, slot) for slot in pipeline.slots] + [
        state.get(key) is not None for key in pipeline.shapes(whole)
    ]
    count = state.get(STEP)
    if kept and not any(kept):
        count = (
            UNSTARTED if pipeline.gate.may_skip else 0
        )  # new moments need a new count, or their bias correction is wrong
    elif count is None:
        count = int(any(kept))  # torch's SGD keeps momentum but no count
    entries = converted(param, {**state, STEP: count}, pipeline, whole)
    if (
        all(kept)
        and (pipeline.ema_decay is None or EMA in entries)
        and (RESIDUAL in entries or not _is_compensated(param, pipeline))
    ):
        return entries
    make = functools.partial(_missing, param if torch.is_grad_enabled() else param.detach(), entries, pipeline, whole)
    entries.update(team.fork_safe(make) if param.is_cpu else make())
    return {key: entries[key] for key in known_keys(pipeline) if key in entries}


def _missing(param: torch.Tensor, entries: Entries, pipeline: Pipeline, whole: torch.Size) -> Entries:
    slots, made = pipeline.rule.slots(), {}
    for form in pipeline.slots:
        if not has(entries, form):
            made.update(_first_value(form, slots[form.name], param, dtype_of(form, param, pipeline.state_dtype, whole)))
    for key, shape in pipeline.shapes(whole).items():
        if key not in entries:
            made[key] = param.new_zeros(shape, dtype=_at_least_float32(param))
    if pipeline.ema_decay is not None and EMA not in entries:
        made[EMA] = param.to(_at_least_float32(param), copy=True)
        made[EMA_STARTED] = _scalar(0, param, copy=False)
    if _is_compensated(param, pipeline) and RESIDUAL not in entries:
        made[RESIDUAL] = torch.zeros_like(param, dtype=torch.int16)
    return made


def _first_value(form: SlotForm, slot: Slot, param: torch.Tensor, dtype: torch.dtype) -> Entries:
    init: Value = slot.init(as_real(param)) if callable(slot.init) else slot.init
    is_zero = not isinstance(init, torch.Tensor) and init == 0
    if dtype == torch.int8 and is_zero:
        return _room_for_codes(form, param)
    if dtype == torch.int8:
        return _encoded(form, _first_value(form, slot, param, torch.float32)[form.name], param)
    value = torch.zeros((), dtype=dtype, device=param.device) if slot.scalar else torch.zeros_like(param, dtype=dtype)
    if not is_zero:
        # Not in place, so that a first value may be batched or carry a gradient.
        real = as_real(value) + (init.reshape(()) if isinstance(init, torch.Tensor) and init.numel() == 1 else init)
        value = (torch.view_as_complex(real) if value.is_complex() else real).to(dtype)
    return {form.name: value}


def converted(
    param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline, whole: torch.Size, copy: bool = False
) -> Entries:
    """The entries of `state` that a step uses, in the form that it needs. What has that form stays the same object."""
    entries = {}
    if state.get(STEP) is not None:
        entries[STEP] = _scalar(state[STEP], param, copy)
    for slot in pipeline.slots:
        if has(state, slot):
            entries.update(_slot(slot, state, param, dtype_of(slot, param, pipeline.state_dtype, whole), copy))
    for key in pipeline.shaped:
        if not copy and _is_shared(state.get(key)):
            entries[key] = state[key]
        elif state.get(key) is not None:
            entries[key] = state[key].to(param.device, _at_least_float32(param), copy=copy).contiguous()
    if pipeline.ema_decay is not None and state.get(EMA) is not None:
        entries[EMA] = _like(param, state[EMA], _at_least_float32(param), copy)
        entries[EMA_STARTED] = _scalar(state.get(EMA_STARTED, 1), param, copy)
    if _is_compensated(param, pipeline) and state.get(RESIDUAL) is not None:
        entries[RESIDUAL] = _like(param, state[RESIDUAL], torch.int16, copy)
    return entries


def _slot(
    slot: SlotForm, state: Mapping[str, Any], param: torch.Tensor, dtype: torch.dtype, copy: bool = False
) -> Entries:
    """One slot of `state`, in `dtype`."""
    plain, codes, scales = keys_of(slot)
    value = state.get(plain)
    if slot.scalar:
        return {plain: _scalar(value, param, copy)}
    if value is None and dtype == torch.int8:
        return {codes: _like(param, state[codes], dtype, copy), scales: state[scales].to(param.device, copy=copy)}
    if value is None:
        value = _decoded(slot, state[codes], state[scales], dtype)
    value = value.to_dense() if value.is_sparse else value  # as torch's SGD keeps momentum for sparse gradients
    return _encoded(slot, value, param) if dtype == torch.int8 else {plain: _like(param, value, dtype, copy)}


def _scalar(value: Value, param: torch.Tensor, copy: bool) -> torch.Tensor:
    dtype = widest_float(param.device)
    if not copy and param.is_cpu and _is_shared(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=dtype, device=param.device)
    return torch.Tensor.to(value.reshape(()) if value.ndim else value, param.device, dtype, copy=copy)


def _like(param: torch.Tensor, value: torch.Tensor, dtype: torch.dtype, copy: bool) -> torch.Tensor:
    """`value` in `dtype`, on the device of `param` and in its layout."""
    fits = value.dtype == dtype and (layout.same_order(param, value) or not layout.is_dense(param))
    if not copy and (fits or _is_shared(value)):
        return value
    return torch.empty_like(param, dtype=dtype).copy_(value)


def _room_for_codes(slot: SlotForm, param: torch.Tensor) -> Entries:
    scales = torch.zeros(_blocks(param), dtype=torch.float32, device=param.device)
    return {slot.name + CODES: torch.zeros_like(param, dtype=torch.int8), slot.name + SCALES: scales}


def _pieces(*pairs: tuple[torch.Tensor, int]) -> zip:  # type: ignore[type-arg]
    return zip(*(tensor.reshape(-1).split(_PIECE // per_entry) for tensor, per_entry in pairs), strict=True)


def _encoded(slot: SlotForm, value: torch.Tensor, param: torch.Tensor) -> Entries:
    entries = _room_for_codes(slot, param)
    all_codes = entries[slot.name + CODES].contiguous()
    for piece, codes, scales in _pieces((value, 1), (all_codes, 1), (entries[slot.name + SCALES], BLOCK)):
        new_codes, new_scales = storage.CODES[slot.holds].encode(piece.to(param.device, torch.float32), None)
        codes.copy_(new_codes)
        scales.copy_(new_scales)
    entries[slot.name + CODES].copy_(all_codes)
    return entries


def _decoded(slot: SlotForm, all_codes: torch.Tensor, all_scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    value = torch.empty(all_codes.shape, dtype=dtype, device=all_codes.device)
    for piece, codes, scales in _pieces((value, 1), (all_codes, 1), (all_scales, BLOCK)):
        piece.copy_(storage.CODES[slot.holds].decode(codes.int(), scales))
    return value
