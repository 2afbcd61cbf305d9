"""One parameter's saved state: whether it is whole, and its copy in the optimizer's own form."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from steepest.checkpoint import averages
from steepest.checkpoint.origin import ALGORITHM, needs_count
from steepest.compiler.pipeline import Pipeline
from steepest.distributed import sharded_state
from steepest.formats.entries import AVERAGE, STEP, TRAINING_WEIGHTS, Table
from steepest.internals import sharding
from steepest.rules import Rule, fields
from steepest.settings.options import Group
from steepest.state import forms
from steepest.tensors import layout
from steepest.tensors.layout import as_real


def present(entries: Mapping[str, Any]) -> dict[str, Any]:
    """torch saves None for a buffer that it lacks, and a flattened distributed checkpoint gives {} for one."""
    return {key: x for key, x in entries.items() if x is not None and not (isinstance(x, dict) and not x)}


def check_complete(name: str, param: torch.Tensor, saved: Mapping[str, Any], pipeline: Pipeline, group: Group) -> None:
    """Raise unless `saved` has a count and every slot: a zero in place of one can make a step of any size."""
    if saved.keys() <= {*pipeline.table.shared, *AVERAGE, TRAINING_WEIGHTS}:  # it has not been stepped
        return
    if torch.nn.parameter.is_lazy(param):
        raise ValueError(f"the checkpoint has state for {name}, which has no shape yet: load the model's weights first")
    rule, table = pipeline.rule, pipeline.at(param.shape, name).table
    missing = [slot.name for slot in table.slots if not table.found(slot, saved)]
    if missing and any(
        isinstance(saved[key], torch.Tensor)
        for key in saved.keys() - pipeline.table.entries.keys() - {*AVERAGE, TRAINING_WEIGHTS}
    ):
        raise ValueError(f"the checkpoint is of another algorithm: {name} has the state {list(saved)}, not {missing}")
    if ALGORITHM in group or not needs_count(rule):
        missing = [key for key in missing if not _can_be_switched_off(rule, key)]
    if STEP not in saved and needs_count(rule):
        missing.append(STEP)
    if missing:
        advice = "it is damaged or of another algorithm; to start a parameter afresh, delete all of its state"
        if missing == [STEP] and STEP in group:
            advice = f"its group has one; if the algorithm is {type(rule).__name__}, copy that into each one's state"
        raise ValueError(f"the checkpoint lacks {missing} for {name}, which has only {list(saved)}: {advice}")
    count = sharding.local(saved.get(STEP, 0))
    if isinstance(count, torch.Tensor) and count.numel() == 1:
        count = count.item() if layout.is_plain(count) else 0
    if isinstance(count, int | float) and not (count >= 0 and count % 1 == 0):
        raise ValueError(f"the checkpoint's {STEP!r} of {name} must be a whole number, 0 or more, got {count}")


def check_values(name: str, state: Mapping[str, Any], table: Table) -> None:
    """Raise for a slot that would make NaN of the weights, or a step of any size."""
    for slot in table.slots:
        is_size = slot.holds in ("positive", "squared") or slot.name == "square_avg"  # which centering keeps exact
        for entry in table.found(slot, state):
            values = sharding.local(state[entry.key])
            is_readable = isinstance(values, torch.Tensor) and layout.is_plain(values := values.detach())
            if is_readable and values.numel() and (values := as_real(values)).is_floating_point():
                least = values.min().item()  # NaN if any is
                if math.isnan(least) or (is_size and least < 0):
                    raise ValueError(
                        f"the checkpoint's {slot.name!r} of {name} has {'a negative value' if least < 0 else 'a NaN'}: "
                        "it is damaged, or its run had diverged. To start a parameter afresh, delete all of its state"
                    )


def _can_be_switched_off(rule: Rule, slot: str) -> bool:
    """Then a run that switched it on after the parameter's last step does not have it yet, as with `amsgrad`."""
    values, all_slots = fields.of(rule), rule.slots().keys()
    switches = [name for name, value in values.items() if isinstance(value, int | float | torch.Tensor)]
    for name in switches:
        with contextlib.suppress(ZeroDivisionError, ValueError):  # then 0 is out of range
            slots = fields.unchecked(type(rule), values | {name: 0}).slots().keys()
            if slot not in slots and slots < all_slots:
                return True
    return False


def read(name: str, param: torch.Tensor, saved: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """A copy of the saved entries, in the form that `pipeline` keeps them in."""
    general, pipeline = pipeline.table, pipeline.at(param.shape)
    others = saved.keys() - pipeline.table.entries.keys()
    given = sharded_state.to_local(name, param, {key: saved[key] for key in saved.keys() - others}, pipeline.table)
    try:
        forms.check_keys(name, saved, general, pipeline.table, param.shape)
        forms.check(name, sharding.local(param), given, pipeline, param.shape, loading=True)
        held = averages.others_as_held(name, param, {key: copy.deepcopy(saved[key]) for key in others})
    except ValueError as error:
        raise ValueError(f"the checkpoint does not fit: {error}") from None
    with torch.no_grad():
        entries = forms.converted(sharding.local(param), given, pipeline, param.shape, copy=True)
        return sharded_state.from_local(param, entries, pipeline.table) | held
