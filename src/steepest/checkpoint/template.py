"""`torch.distributed.checkpoint` loads into an optimizer's own `state_dict()`, and hands that back.

What the checkpoint lacks then comes back as it was. A slot has other keys in each format, so it could pass for loaded.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from steepest import internals
from steepest.checkpoint.manifest import PLANNER
from steepest.formats.codecs import QUANTIZED
from steepest.formats.entries import STEP, Form, Table
from steepest.internals import sharding
from steepest.settings import parsing
from steepest.settings.options import Group
from steepest.tensors import layout


class Template:
    """What the last `state_dict()` gave out."""

    def __init__(self) -> None:
        self._marks: dict[int, dict[str, tuple[int, int]]] = {}  # by the parameter's id

    def give_out(self, states: Mapping[torch.Tensor, Any]) -> None:
        """Takes each parameter's state in a checkpoint on its way out."""
        if "torch.distributed.checkpoint" in sys.modules:
            self._marks = {id(param): _marks(state) for param, state in states.items() if isinstance(state, dict)}

    def was_loaded_into(self, param: torch.Tensor, saved: Mapping[str, Any]) -> bool:
        """Whether `saved` has the count that was given out, and that has been written to."""
        before, now = self._marks.get(id(param), {}).get(STEP), _marks({STEP: saved.get(STEP)}).get(STEP)
        return bool(before and now and before != now and before[0] == now[0])

    def take_back(
        self, name: str, param: torch.Tensor, saved: Mapping[str, Any], table: Table, group: Group, own: Group
    ) -> dict[str, Any]:
        """The entries that are to be loaded, of those that were `saved` for a parameter of `group`, into `own`."""
        entries, before, now = dict(saved), self._marks.get(id(param), {}), _marks(saved)
        untouched = {key for key in before if before[key] == now.get(key)}
        has_count = self.was_loaded_into(param, saved)
        for slot in table.slots:
            forms = [form for form in table.forms(slot) if form[0].key in entries]
            stale = [form for form in forms if form[-1].key in untouched]  # scales, unlike a shard, are never empty
            if len(stale) < len(forms):  # `set_state_dict` has added the checkpoint's keys to ours
                entries = {key: entries[key] for key in entries if all(key != x.key for form in stale for x in form)}
            elif stale and has_count and _may_differ(stale[0], group) and _is_from_files(group, own):
                raise ValueError(
                    f"the count of {name} was loaded, but not its {slot.name!r}: the checkpoint lacks the key "
                    f"{stale[0][0].key!r}, and allow_partial_load skipped it. Pass the checkpoint's state_dtype, "
                    f"or {PLANNER}"
                )
        return entries


def _is_from_files(group: Group, own: Group) -> bool:
    """And not edited by hand: a load also puts equal numbers in the place of a group's own."""
    return any(type(x) is float and x == own.get(key) and x is not own[key] for key, x in group.items())


def _may_differ(form: Form, group: Group) -> bool:
    """Whether the checkpoint may have the slot in another format."""
    return form[0].codec is not None or parsing.parsed(group.get("state_dtype")) in QUANTIZED


def _marks(state: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Where each tensor is, and how often torch has written to it. Nothing is written to an empty shard."""
    parts = {key: sharding.local(value) for key, value in state.items() if isinstance(key, str)}
    return {key: (x.data_ptr(), internals.version(x)) for key, x in parts.items() if _can_tell(x)}


def _can_tell(value: Any) -> bool:
    has_memory = isinstance(value, torch.Tensor) and not value.is_inference() and layout.is_plain(value.detach())
    return has_memory and value.numel() > 0
