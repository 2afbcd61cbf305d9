"""The table of a parameter's entries: which keys its state may have, and what each one is."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from steepest.formats import codecs
from steepest.formats.codecs import Codec
from steepest.rules import Slot
from steepest.rules.base import INT4
from steepest.trace.graph import BLOCK, Level
from steepest.trace.refusals import TraceError

PARAM, GRAD = "<param>", "<grad>"  # beside the keys of the state, which no slot can then collide with
GAUGES = ("<grad squares>", "<weight squares>", "<update squares>")
"""What a step with `track_norms` gives beside the new entries."""
STEP, RESIDUAL = "step", "param_residual"
EMA, EMA_STEPS, EMA_SHARE, EMA_TIME, EMA_ROWS = "ema", "ema_started", "ema_share", "ema_time", "ema_rows"
"""`average` explains these."""
AVERAGE = (EMA, EMA_STEPS, EMA_SHARE, EMA_TIME, EMA_ROWS)
MOVED = "weights_moved"
"""0 until a step has moved the weights. A rule has it where a copy of them names no scalar slot that tells."""
TRAINING_WEIGHTS = "training_weights"
"""Has a parameter's own weights while the model holds an average."""
UNSTARTED = -0.0
"""The count of state that was made for a step that may be skipped. Only the device learns whether it was, so the
sign tells the next step, also after a resume, to take the slots' first values from the fields as they are then."""


class SlotSpec(NamedTuple):
    """What storage depends on, of a `Slot`."""

    name: str
    level: Level
    holds: str
    narrowest: torch.dtype
    shared: bool
    by_shape: bool  # whether a parameter has it, or in which shape, depends on the parameter's
    divisor: str | None  # the slot that the rule divides it by
    every: int  # for how many elements it has one value

    @staticmethod
    def of(name: str, slot: Slot) -> "SlotSpec":
        level, narrowest = Level.TENSOR if slot.scalar or slot.shared else Level.ELEMENT, slot.narrowest or INT4
        if slot.reduced or slot.shape:  # these are small, or go into decompositions
            level, narrowest = Level.ELEMENT.without(slot.reduced) if slot.reduced else Level.OPAQUE, torch.float32
        if slot.every > 1 and narrowest.itemsize < 2:  # it is too small to be worth codes
            narrowest = torch.bfloat16
        by_shape = bool(slot.reduced or slot.shape or slot.when)
        return SlotSpec(
            name, level, slot.holds or "signed", narrowest, slot.shared, by_shape, slot.divided_by, slot.every
        )

    @property
    def scalar(self) -> bool:
        return self.level is Level.TENSOR


class Entry(NamedTuple):
    """One key of a parameter's state."""

    key: str
    level: Level  # whether it has a value for each element, row, column or block, or one for all
    dtype: torch.dtype | None = None  # None: a float, whose width follows the parameter and the options
    codec: Codec | None = None  # None: it holds its values as they are
    divisor: SlotSpec | None = None  # its codes are of the slot's values over the `codecs.unit` of this one's
    every: int = 1  # as in a `Slot`

    @property
    def span(self) -> int:
        """For how many elements, in row-major order, each of its values stands, if for several. Else 0."""
        if self.every > 1:
            return self.every
        return BLOCK if self.level is Level.BLOCK else 2 if self.dtype == torch.uint8 else 0

    def length(self, elements: int) -> int:
        """How many values it has, if it has a `span`."""
        return -(-elements // self.span)

    def shape(self, param: torch.Size) -> tuple[int, ...]:
        """Of codes or samples. Pairs keep the parameter's rows where they can, so that another's state does not fit."""
        if self.dtype == torch.uint8 and param and param[-1] % 2 == 0:
            return (*param[:-1], param[-1] // 2)
        return (self.length(param.numel()),) if self.span else tuple(param)


Form = tuple[Entry, ...]
"""The entries that hold one slot in one format. Those of a codec are in the order of its arguments."""


class Table:
    """The entries of one rule under one set of options, in every format. Equal tables are mostly one object."""

    def __init__(self, slots: tuple[SlotSpec, ...], averaged: bool) -> None:
        self.slots, self.averaged = slots, averaged
        self.by_shape = any(slot.by_shape for slot in slots)
        self.shared = tuple([slot.name for slot in slots if slot.shared])
        self.every = max([1, *(slot.every for slot in slots)])
        if any(slot.every not in (1, self.every) for slot in slots):
            raise TraceError("the slots of a rule that have `every` must all have the same")
        self._forms = _forms(slots)
        listed = [
            Entry(STEP, Level.TENSOR),
            *(entry for forms in self._forms.values() for form in forms.values() for entry in form),
            Entry(EMA, Level.ELEMENT),
            *(Entry(key, Level.TENSOR) for key in (EMA_STEPS, EMA_SHARE, EMA_TIME)),
            Entry(RESIDUAL, Level.ELEMENT, torch.int16),
        ]
        keys = [entry.key for entry in listed]
        for slot in slots:
            if keys.count(slot.name) > 1 or slot.name in (EMA_ROWS, TRAINING_WEIGHTS):
                raise TraceError(f"a rule names a slot {slot.name!r}, which is reserved: rename it")
        self.entries = {entry.key: entry for entry in listed if averaged or entry.key not in AVERAGE}

    @staticmethod
    def of(slots: tuple[SlotSpec, ...], averaged: bool) -> "Table":
        return (Table if torch.compiler.is_dynamo_compiling() else _interned)(slots, averaged)

    def form(self, slot: SlotSpec, dtype: torch.dtype) -> Form:
        """How `slot` is stored in `dtype`."""
        forms = self._forms[slot.name]
        return forms.get(dtype, forms[None])

    def forms(self, slot: SlotSpec) -> list[Form]:
        return list(self._forms[slot.name].values())

    def found(self, slot: SlotSpec, state: Mapping[str, object]) -> Form:
        """The form in which `state` has `slot`, or some of it; empty if it has none."""
        for form in self._forms[slot.name].values():
            for entry in form:
                if state.get(entry.key) is not None:
                    return form
        return ()

    def has_codes(self, state: Mapping[str, object]) -> bool:
        return any(key in self.entries and self.entries[key].codec for key in state)

    def is_row_major(self, state: Mapping[str, object]) -> bool:
        """Whether `state` is, whatever the parameter's layout. Blocks and samples are counted in that order."""
        return self.every > 1 or self.has_codes(state)


_interned = functools.lru_cache(1024)(Table)


def _forms(slots: tuple[SlotSpec, ...]) -> dict[str, dict[torch.dtype | None, Form]]:
    """Each slot's, by the `state_dtype` that selects it; under None the plain one."""
    forms: dict[str, dict[torch.dtype | None, Form]] = {
        slot.name: {None: (Entry(slot.name, slot.level, every=slot.every),)} for slot in slots
    }
    quantizable = [slot for slot in slots if slot.level is Level.ELEMENT and slot.holds != "exact" and slot.every == 1]
    divisors = {slot.name: slot for slot in quantizable if slot.holds != "signed"}
    ratios = {x.name: divisors[x.divisor] for x in quantizable if x.holds == "signed" and x.divisor in divisors}
    is_coarse = any(x.holds == "signed" and x.narrowest == INT4 and x.name not in ratios for x in quantizable)
    nibbles = codecs.CAUTIOUS_NIBBLES if is_coarse else codecs.NIBBLES
    for slot in quantizable:
        divisor = ratios.get(slot.name)
        forms[slot.name][torch.int8] = _quantized(slot, codecs.BYTES[slot.holds], None)
        forms[slot.name][INT4] = _quantized(slot, codecs.RATIO if divisor else nibbles[slot.holds], divisor)
    return forms


def _quantized(slot: SlotSpec, codec: Codec, divisor: SlotSpec | None) -> Form:
    return tuple([Entry(slot.name + suffix, level, dtype, codec, divisor) for suffix, level, dtype in codec.parts])
