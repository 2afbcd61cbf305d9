"""Runs a pass over a batch of parameters as tensor operations, as many for a thousand as for two.

What follows from Python's numbers alone is computed on the host, the rest of the prologue on vectors with a value for
each parameter, and the body on `pieces`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from steepest import internals
from steepest.backends.table import REDUCED_DIMS
from steepest.backends.torch import operations, schedule
from steepest.backends.torch.pieces import Copies, Piece, Tensors, Workspace
from steepest.tensors import layout
from steepest.tensors.devices import moved, widest_float
from steepest.trace import bits, reductions
from steepest.trace.graph import NIBBLES, Buffer, Kind, Level, Node, Value
from steepest.trace.passes import LAST, Pass


class Given(NamedTuple):
    """What a kernel would find in its table. A batch of one has no dimension along which its parameters lie."""

    params: Sequence[Tensors]
    values: dict[str, torch.Tensor]  # what passes and whole functions leave for each other, for the whole batch
    hyperparameters: Sequence[Value]
    shared: Sequence[Value]
    seeds: Value
    norms: Sequence[torch.Tensor]  # of each gradient, if the pass asks for them
    whole: Sequence[int]  # the shape of a whole parameter, likewise
    positions: Sequence[Sequence[int]]  # in it, of this rank's part along each dimension, likewise
    device: torch.device
    workspace: Workspace | None  # None: it has one parameter, and writes to no tensor


@dataclass
class _Visit:
    """How far a piece has come."""

    piece: Piece
    old: Mapping[Buffer, torch.Tensor] | None = None
    values: dict[Node, Value] = field(default_factory=dict)
    temporaries: dict[Any, torch.Tensor] = field(default_factory=dict)
    copies: list[Copies] | None = None  # they may be made twice


class Run:
    """Making it computes the prologue. Without a workspace, the new weights and state are left in `results`."""

    def __init__(self, pass_: Pass, pieces: Sequence[Piece], given: Given) -> None:
        self._pass, self._pieces, self._given, self._device = pass_, pieces, given, given.device
        self._wide = widest_float(given.device)
        self._dtype = self._wide if pass_.dtype == torch.float64 else pass_.dtype
        self._lead = (len(given.params),) if len(given.params) > 1 else ()
        self._stacked, self._samples = dict[Buffer, torch.Tensor](), list[torch.Tensor]()
        self.results: dict[str, torch.Tensor] = {}
        shape = len(given.params), len(pass_.gauges)
        self.gauges = torch.zeros(shape, dtype=self._wide, device=self._device) if pass_.gauges else None
        self._scalars: dict[Buffer, Sequence[torch.Tensor]] = {}
        values = operations.evaluate(pass_.prologue, self._leaf, self._wide, self._device)
        for buffer, node in pass_.scalar_stores.items():
            if pass_.stage == LAST:
                new = operations.stored(values[node], self._scalar(buffer), self._skip(buffer, values))
                self._scalars[buffer] = new.unbind() if self._lead else [new]
            else:
                given.values[buffer.name] = self._tensor(node, values[node], self._wide).expand(self._lead)
        self._coefficients = {node: self._leaf(node) for node in pass_.body if node.op == "constant"}
        for node in filter({*pass_.body, pass_.skip}.__contains__, pass_.coefficients):
            is_floats = node.kind is Kind.FLOAT and isinstance(values[node], torch.Tensor)
            self._coefficients[node] = values[node].to(self._dtype) if is_floats else values[node]
        on_host = frozenset(node for node, x in self._coefficients.items() if not isinstance(x, torch.Tensor))
        zeros = frozenset(node for node in on_host if not self._coefficients[node])
        self._schedule = schedule.of(pass_, on_host, zeros, given.workspace is not None)
        buffers = [*pass_.streams, *pass_.copies, *pass_.copies.values()]
        self._buffers = [buffer for buffer in buffers if pass_.stage == LAST or buffer not in pass_.stores]  # to read
        self._visits = [_Visit(piece) for piece in reversed(pieces)]

    def finish(self) -> None:
        """From wherever it was interrupted."""
        while self._visits:
            visit = self._visits[-1]
            if visit.copies is None:
                visit.copies = self._stepped(visit)
            for targets, sources in visit.copies:
                internals.foreach_copy_(targets, sources)
            self._visits.pop()

    def _tensor(self, node: Node, value: Value, dtype: torch.dtype | None = None) -> torch.Tensor:
        return operations.as_tensor(node, value, dtype or self._dtype, self._device)

    def _scalar(self, buffer: Buffer) -> torch.Tensor:
        """A copy, since a rule may hand it on as another slot's value."""
        if buffer not in self._stacked:
            found = [each[buffer.name] for each in self._given.params]
            self._stacked[buffer] = torch.stack(found) if self._lead else found[0].reshape(()).clone()
        return self._stacked[buffer]

    def _leaf(self, node: Node) -> Value:
        given = self._given
        if node.op == "load":
            name = node.detail.name
            return moved(given.values[name] if name in given.values else self._scalar(node.detail), self._device)
        if node.op == "sample":
            self._samples = self._samples or self._take_samples(node.detail[1] // 2)
            return self._samples[node.detail[0] // 2]
        if node.op == "seed":
            return given.seeds
        if node.op == "place":
            return bits.word(self._first())
        if node.op == "norm":
            return moved(torch.stack(list(given.norms)).view(self._lead), self._device)
        is_shared = node.op == "shared"
        value = given.shared[node.detail] if is_shared else operations.on_host(node, given.hyperparameters, given.whole)
        return operations.coefficient(value, self._device) if node.kind is Kind.FLOAT else value

    def _first(self) -> int:
        return layout.first_position(self._given.positions, self._given.whole)

    def _take_samples(self, count: int) -> list[torch.Tensor]:
        lines = [x.samples(self._given.params, self._pass.buffers[0], count) for x in self._pieces if x.finished]
        return list(torch.cat(lines).to(self._wide).view(*self._lead, count).unbind(-1))

    def _skip(self, buffer: Buffer, values: Mapping[Node, Value]) -> torch.Tensor | None:
        """When that buffer stays as it is."""
        nodes = [node for node in (self._pass.skip, self._pass.unless.get(buffer)) if node is not None]
        conditions = [self._tensor(node, values[node]) for node in nodes if values[node] is not False]
        return functools.reduce(operator.or_, conditions) if conditions else None

    def _read(self, piece: Piece) -> dict[Buffer, torch.Tensor]:
        params, values, grad = self._given.params, self._given.values, self._pass.buffers[0]
        found = {x: piece.read(params, x) if x.name in params[0] else values[x.name] for x in self._buffers}
        addresses = [*map(torch.Tensor.data_ptr, found.values())] if self._given.workspace and grad in found else [0]
        if addresses[0] and addresses[0] in addresses[1:]:  # the gradient must outlast the first write
            found[grad] = found[grad].clone()
        return found

    def _stepped(self, visit: _Visit) -> list[Copies]:
        """Compute what is left, and return what must then be copied where."""
        piece, values = visit.piece, visit.values
        if visit.old is None:
            values |= {node: piece.own(x) if getattr(x, "ndim", 0) else x for node, x in self._coefficients.items()}
            visit.old = self._read(piece)
        old, workspace = visit.old, self._given.workspace
        targets = {**visit.temporaries, **old}
        for node, operation, out, freed in self._schedule.steps:
            if node not in values and operation.function:
                if workspace and out is not None and out not in targets:
                    targets[out] = visit.temporaries[out] = workspace.take(out, piece.shape, self._dtype, self._device)
                call = operation.bound([*map(values.__getitem__, operation.args)], targets.get(out))
                # In one native call, since an operation in place must not be repeated after an interrupt.
                values.update(zip([node], itertools.starmap(call, [()]), strict=True))
            elif node not in values:
                values[node] = self._in_body(node, [values[arg] for arg in operation.args], piece, old)
            for each in freed:
                values[each] = None
        new = {buffer: values[node] for buffer, node in self._schedule.results.items()}
        if self.gauges is not None:
            with torch.no_grad():
                for totals, (result, _, node) in zip(self.gauges.unbind(1), self._pass.gauges, strict=True):
                    piece.add_squares(totals, self._tensor(node, new.pop(result)).expand(piece.shape))
        if self._pass.stage == LAST:
            return self._stores(new | {target: old[source] for target, source in self._pass.copies.items()}, visit, old)
        self._leave(new, piece)
        return []

    def _in_body(self, node: Node, args: list[Value], piece: Piece, old: Mapping[Buffer, torch.Tensor]) -> Value:
        if node.op == "load":
            tensor = piece.at_elements(old[node.detail], node.detail.every)
            return piece.unpacked(tensor) if node.detail.dtype == NIBBLES else operations.loaded(tensor, self._dtype)
        if node.op == "index":
            return piece.index(self._device)
        if node.op == "position":
            return operations.positions(self._given.positions, self._given.whole, self._device).expand(piece.shape)
        if node.op == "block_max":
            return piece.block_max(self._tensor(node, args[0]).expand(piece.shape))
        if self._pass.has_blocks and node.level is Level.ELEMENT:
            args = [piece.spread(x) if arg.level is Level.BLOCK else x for arg, x in zip(node.args, args, strict=True)]
        return self._tensor(node, operations.operate(node, args, self._dtype, self._device))

    def _leave(self, new: Mapping[Buffer, Value], piece: Piece) -> None:
        """What a later pass or a whole function is to read. The piece is all of the batch."""
        kinds = {each.result: each.kind for each in self._pass.reductions}
        values, workspace, widened = self._given.values, self._given.workspace, None
        for buffer, node in self._schedule.results.items():
            value = self._tensor(node, new[buffer]).expand(piece.shape)
            if buffer not in kinds:  # it may be a temporary, or be overwritten by the last pass
                values[buffer.name] = value.to(buffer.dtype, copy=workspace is not None)
                continue
            if workspace and self._device.type == "cpu":  # where torch would make such a copy, in new memory
                if widened is None or widened[0] is not node:
                    widened = node, workspace.take("operand", piece.shape, self._wide, self._device).copy_(value)
                value = widened[1]
            if buffer.level is Level.TENSOR:
                lines = value.reshape(*self._lead, math.prod(piece.shape[len(self._lead) :]))
                values[buffer.name] = reductions.reduced(kinds[buffer], lines, -1).view(self._lead)
            else:
                values[buffer.name] = reductions.reduced(kinds[buffer], value, REDUCED_DIMS[buffer.level])

    def _stores(
        self, values: Mapping[Buffer, Value], visit: _Visit, old: Mapping[Buffer, torch.Tensor]
    ) -> list[Copies]:
        piece, params, new = visit.piece, self._given.params, {}
        for buffer, value in values.items():
            if value is not old[buffer]:
                value = piece.packed(value).view(old[buffer].shape) if buffer.dtype == NIBBLES else value
                before = piece.at_elements(old[buffer], buffer.every)
                value = operations.stored(value, before, self._skip(buffer, visit.values))
                if buffer.every > 1:  # the last run may be too short to have one
                    value = value.reshape(*self._lead, -1)[..., -self._first() % buffer.every :: buffer.every]
                    value = torch.cat([value, old[buffer][..., value.shape[-1] :]], -1)
                new[buffer] = value.clone() if any(value is each for each in old.values()) else value
        if not self._given.workspace:
            self.results = {x.name: new[x] for x in new} | {x.name: found[0] for x, found in self._scalars.items()}
            return []
        # A GPU copies a list in one launch only if it has one dtype.
        copies = [([old[x] for x in alike], [new[x] for x in alike]) for alike in _by_dtype(new)]
        copies += [piece.way_back(params, alike) for alike in _by_dtype(values)]
        for buffer, scalars in self._scalars.items():
            targets = [params[param][buffer.name] for param in piece.finished]
            copies.append((targets, [*scalars[piece.finished.start : piece.finished.stop]]))
        return [each for each in copies if each[0]]


def _by_dtype(buffers: Collection[Buffer]) -> list[list[Buffer]]:
    return [[x for x in buffers if x.dtype == dtype] for dtype in dict.fromkeys([x.dtype for x in buffers])]
