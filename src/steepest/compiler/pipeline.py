"""Everything that a step does to an element, written once: decode, unscale and clip, the rule, average, encode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from steepest import ops
from steepest.backends import quantized_grads
from steepest.backends.quantized_grads import SCALES
from steepest.compiler.clipping import Clipping, GradSummary
from steepest.formats import average, codecs, rounding
from steepest.formats.entries import EMA, GAUGES, GRAD, MOVED, PARAM, RESIDUAL, STEP, Form, SlotSpec, Table
from steepest.formats.rounding import Noise
from steepest.rules import Rule, Slot
from steepest.rules.base import INT4, Slots, Update
from steepest.rules.terms import capped
from steepest.trace import graph, reductions
from steepest.trace.graph import Buffer, Kind, Level, Node, Value
from steepest.trace.refusals import TraceError

ROUNDINGS = ("stochastic", "nearest", "compensated")
_SCALAR = Slot(scalar=True)


@dataclass(frozen=True)
class Pipeline:
    """The step of one group. Its fields may be concrete or traced."""

    rule: Rule
    table: Table
    clipping: Clipping
    ema_decay: Value
    state_dtype: torch.dtype | None
    rounding: str
    differentiable: bool
    first_values: tuple[tuple[str, Value], ...]  # of the slots that declare a number to start from
    copies: tuple[tuple[str, str], ...]  # each slot that follows the weights, with the entry that is 0 so long
    lazy: bool
    ema_warmup: bool
    maximize: bool
    grad_dtype: torch.dtype | None
    track_norms: bool
    by_rows: bool = False  # whether it runs on looked-up rows, whose average has caught up already
    by_blocks: bool = False  # whether the gradient -0.0 marks an element that only shares a block with looked-up ones

    @staticmethod
    def of(
        rule: Rule,
        clipping: Clipping,
        ema_decay: Value = None,
        state_dtype: torch.dtype | None = None,
        rounding: str = "stochastic",
        differentiable: bool = False,
        skippable: bool = False,
        lazy: bool = False,
        ema_warmup: bool = True,
        maximize: bool = False,
        grad_dtype: torch.dtype | None = None,
        track_norms: bool = False,
    ) -> "Pipeline":
        """`skippable`: whether the state may come from a step that was skipped."""
        declared = _slots(rule).items()
        slots = tuple([SlotSpec.of(name, slot) for name, slot in declared])
        table, lazy = Table.of(slots, ema_decay is not None), bool(lazy) or rule.sparse_gradients == "lazy"
        if lazy and state_dtype == INT4:  # unused embedding rows would accumulate rounding error
            state_dtype = torch.int8
        first_values = tuple([(name, slot.init) for name, slot in declared if skippable and _declares_number(slot)])
        copies = tuple([(name, slot.until or MOVED) for name, slot in declared if slot.copies_weights])
        storage, switches = (state_dtype, rounding, bool(differentiable)), (lazy, bool(ema_warmup), bool(maximize))
        gradients = grad_dtype, bool(track_norms)
        return Pipeline(rule, table, clipping, ema_decay, *storage, first_values, copies, *switches, *gradients)

    def slots(self) -> Mapping[str, Slot]:
        return _slots(self.rule)

    def at(self, whole: Sequence[int], name: str = "a parameter") -> "Pipeline":
        """For a parameter of the shape `whole`: its table has only the slots that this one has."""
        if not self.table.by_shape:
            return self
        declared, slots = self.slots(), []
        for spec in self.table.slots:
            slot = declared[spec.name]
            if _has(spec.name, slot, name, tuple(whole)):
                is_each = slot.reduced and reductions.length(whole, slot.reduced) == 1
                slots.append(spec._replace(level=Level.ELEMENT) if is_each else spec)
        return self.with_table(Table.of(tuple(slots), self.table.averaged))

    def with_table(self, table: Table) -> "Pipeline":
        values: list[Value] = [table if name == "table" else getattr(self, name) for name in _FIELDS]
        return Pipeline(*values)

    def shape(self, key: str, part: Sequence[int], whole: Sequence[int]) -> tuple[int, ...]:
        """Of a plain entry, for a parameter of which this rank has `part`. Every rank has all of an opaque one."""
        if (entry := self.table.entries.get(key)) and entry.every > 1:
            return entry.shape(torch.Size(part))
        if (level := self.level(key)) is not Level.OPAQUE:
            return Level.shape(level, part)  # the Dynamo of torch 2.9 cannot bind an enum's method
        return tuple(self.slots()[key].shape(tuple(whole)))  # type: ignore[misc]

    def level(self, key: str) -> Level:
        """Of an entry, the parameter or the gradient."""
        entry = self.table.entries.get(key)
        return entry.level if entry else Level.ELEMENT

    def buffer(self, key: str, dtype: torch.dtype) -> Buffer:
        if key == SCALES.name:
            return SCALES
        entry = self.table.entries.get(key)
        return Buffer(key, dtype, entry.level, entry.every) if entry else Buffer(key, dtype, Level.ELEMENT)

    def __call__(self, old: Mapping[str, Node], stats: GradSummary) -> tuple[dict[str, Value], Value]:
        """The new parameter and state, and the condition under which to keep the old ones. `old` has the loads."""
        decision = self.clipping.decide(stats)
        forms = {slot: self.table.found(slot, old) for slot in self.table.slots}
        param, step = old[PARAM], old[STEP] + 1
        if RESIDUAL in old:
            param = rounding.join_weight(param, old[RESIDUAL], old[PARAM].detail.dtype)
        given = quantized_grads.decode(old[GRAD], old[SCALES.name]) if SCALES.name in old else old[GRAD]
        grad = self._gradient(given, decision.factor, forms, arithmetic_dtype(old[PARAM].detail.dtype))
        state = {slot.name: _decoded(form, old) for slot, form in forms.items()}
        for slot, form in forms.items():
            if divisor := form[0].divisor:
                state[slot.name] = state[slot.name] * codecs.unit(state[divisor.name], divisor.holds)
        for name, value in self.first_values:
            if name in state:
                state[name] = ops.where(1 / old[STEP] < 0, value, state[name])  # only for the count UNSTARTED
        new_param, slots = self.stepped(param, grad, state, old[STEP])
        idle = None
        if self.by_blocks:
            idle = (old[GRAD] == 0) & (1 / old[GRAD] < 0)
            new_param = ops.where(idle, param, new_param)
            slots = self._spared(idle, state, slots)
        noise = Noise(graph.seed(), step, graph.index(), given)
        stored = self._encoded(new_param, slots, forms, old, noise, idle)
        gauges = self._gauges(given, old[PARAM], stored[PARAM], stats) if self.track_norms and not self.by_rows else {}
        return {STEP: step, **self._averaged(old), **stored, **gauges}, decision.skipped

    def _gauges(self, grad: Node, before: Node, stored: Value, stats: GradSummary) -> dict[str, Value]:
        """The weights are those that a copy of the parameter would show."""
        if getattr(stored, "level", None) is not Level.ELEMENT:  # the rule has given one value for all
            stored = ops.where(before > 0, stored, stored)
        after = rounding.as_stored(stored, before.detail.dtype)
        grad = grad * (1 / stats.loss_scale) if self.clipping.loss_scaled else grad
        return dict(zip(GAUGES, (grad, after, after - before), strict=True))

    def stepped(self, param: Value, grad: Value, state: Slots, count: Value) -> Update:
        """The rule's part. `count` is that of the steps before this one."""
        scalars = {STEP: count, **state}
        given = {name: value for name, value in state.items() if name != MOVED}
        given |= {name: ops.where(scalars[flag] > 0, state[name], param) for name, flag in self.copies if name in state}
        names, title = sorted(given), f"{type(self.rule).__name__}.update"
        graph.active().step, graph.active().every = count + 1, self.table.every
        given |= {x.name: ops.where(ops.sampled(), given[x.name], 0) for x in self.table.slots if x.every > 1}
        result = self.rule.update(param, -grad if self.maximize else grad, given, count + 1)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            found = "something else"
        elif sorted(result[1]) != names:
            found = f"the slots {sorted(result[1])}"
        else:
            moved = {MOVED: ops.where(self._moves(), 1, state[MOVED])} if MOVED in state else {}
            return result[0], {**result[1], **moved}
        wanted = ", ".join(f"{name!r}: ..." for name in names)
        raise TraceError(
            f"{title} returned {found}. It must give the new parameter and "
            f"every slot that slots() declares: write `return new_param, {{{wanted}}}`"
        )

    def _moves(self) -> Value:
        """Whether a step moves the weights. `torch.distributed.checkpoint` takes one at rate 0 before it loads them."""
        return getattr(self.rule, "lr", 1) != 0

    def _spared(self, idle: Value, old: Mapping[str, Value], new: Mapping[str, Value]) -> dict[str, Value]:
        return {key: ops.where(idle, old[key], x) if self.level(key) is Level.ELEMENT else x for key, x in new.items()}

    def _gradient(self, grad: Value, factor: Value, forms: Mapping[SlotSpec, Form], dtype: torch.dtype) -> Value:
        if factor is not None:  # in two parts where it would be subnormal in float32
            shift = ops.where(factor < 2.0**-100, 2.0**-64, 1.0)
            grad = grad * shift * (factor / shift)
        # An infinite second moment would also be the scale of its whole block of codes.
        quantized_squares = any(slot.holds == "squared" and form[0].codec is not None for slot, form in forms.items())
        return capped(grad, dtype) if quantized_squares else grad

    def counted(self, old: Mapping[str, Value]) -> dict[str, Value]:
        """The scalars of the average after this step, whether or not the parameter takes it."""
        return average.counted(old, self.ema_decay, self.ema_warmup, self._moves())

    def _averaged(self, old: Mapping[str, Value]) -> dict[str, Value]:
        if self.ema_decay is None:
            return {}
        return self.counted(old) | ({} if self.by_rows else {EMA: average.taken_in(old, old[PARAM])})

    def _encoded(
        self,
        param: Value,
        slots: Mapping[str, Value],
        forms: Mapping[SlotSpec, Form],
        old: Mapping[str, Value],
        noise: Noise,
        idle: Value,
    ) -> dict[str, Value]:
        def rounded(key: str, value: Value) -> Value:
            if old[key].detail.dtype.itemsize > 2 or self.level(key) is not Level.ELEMENT:
                return value
            exact = graph.lift(value, Kind.FLOAT)
            return rounding.round_stochastically(exact, old[key].detail.dtype, noise, self.differentiable)

        new = {}
        for slot, form in forms.items():
            if (codec := form[0].codec) is None:
                new[slot.name] = rounded(slot.name, slots[slot.name])
                continue
            value = graph.lift(slots[slot.name], Kind.FLOAT)
            if divisor := form[0].divisor:
                size = graph.lift(slots[divisor.name], Kind.FLOAT)
                parts: Sequence[Value] = codecs.encode_ratio(value, size, divisor.holds, forms[divisor][0].codec, noise)
            elif idle is None:
                parts = codec.encode(value, noise)
            else:
                parts = cast(codecs.ByteCode, codec).amend(value, noise, idle)
            new.update({entry.key: part for entry, part in zip(form, parts, strict=True)})
        if RESIDUAL in old:
            new[PARAM], new[RESIDUAL] = rounding.split_weight(graph.lift(param, Kind.FLOAT), old[PARAM].detail.dtype)
        else:
            new[PARAM] = param if self.rounding == "nearest" else rounded(PARAM, param)
        return new


_FIELDS = tuple(Pipeline.__dataclass_fields__)  # Dynamo cannot follow `dataclasses.replace`


def arithmetic_dtype(param: torch.dtype) -> torch.dtype:
    return torch.float64 if param in (torch.float64, torch.complex128) else torch.float32


def _has(key: str, slot: Slot, name: str, whole: tuple[int, ...]) -> bool:
    """Whether a parameter has the slot. Raises if the slot's functions cannot take its shape."""
    try:
        if slot.when and not slot.when(whole):
            return False
        if slot.shape and not all(length >= 0 for length in torch.Size(slot.shape(whole))):
            raise ValueError(f"the slot's would be {slot.shape(whole)}")
    except Exception as error:
        raise ValueError(f"the slot {key!r} cannot take {name}, of the shape {whole}: {error!r}") from error
    return True


def _slots(rule: Rule) -> Mapping[str, Slot]:
    slots = rule.slots()
    if MOVED in slots:
        raise TraceError(f"a rule names a slot {MOVED!r}, which is reserved: rename it")
    for name, slot in slots.items():
        if slot.until not in (None, STEP) and not (slot.until in slots and slots[slot.until].scalar):
            raise ValueError(f"until of the slot {name!r} must be 'step' or a scalar slot, got {slot.until!r}")
        if slot.divided_by is not None and slot.divided_by not in slots:
            raise ValueError(f"divided_by of the slot {name!r} must be another slot, got {slot.divided_by!r}")
    return {**slots, MOVED: _SCALAR} if any(x.copies_weights and not x.until for x in slots.values()) else slots


def _declares_number(slot: Slot) -> bool:
    """By identity, because a field that is 0 now may not be 0 at the next step."""
    if slot.shared or slot.shape:
        return False
    if isinstance(slot.init, torch.Tensor):
        return slot.init.numel() == 1
    return slot.init is not Slot.init and not callable(slot.init)


def _decoded(form: Form, stored: Mapping[str, Value]) -> Value:
    parts, codec = [stored[entry.key] for entry in form], form[0].codec
    return parts[0] if codec is None else codec.decode(*parts)
