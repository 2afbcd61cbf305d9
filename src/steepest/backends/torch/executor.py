"""Runs an elementwise program over many rows as tensor operations, as many for a thousand rows as for two.

What follows from Python numbers alone is computed on the host, the rest of the prologue on vectors with a value for
each row, and the body on `pieces`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from steepest.backends.torch import norms as torch_backend
from steepest.backends.torch import operations, schedule
from steepest.backends.torch.pieces import Copies, Piece, Row
from steepest.interrupts import on_interrupt
from steepest.tensors.devices import without_autocast
from steepest.trace import bits, graph
from steepest.trace.graph import NIBBLES, Buffer, Kind, Level, Node, Value
from steepest.trace.passes import Pass

_ON_HOST: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "tanh")},
    "atan2": np.arctan2,
    "pow": np.power,
}
_ON_TENSORS = {name: getattr(torch, name) for name in _ON_HOST}
_TAKE_NUMBERS = {"add", "sub", "mul", "and", "or", "xor", "shl", "shr", *graph.COMPARISONS}


class Given(NamedTuple):
    """What a kernel would find beside its tensors."""

    hyperparameters: Sequence[Value]
    shared: Sequence[Value]
    seeds: torch.Tensor
    norms: Sequence[torch.Tensor]  # of each row, if the program asks for them


def _operate(node: Node, args: list[Value], dtype: torch.dtype, device: torch.device) -> Value:
    """On tensors and on the host's numbers. The floats among the tensors have `dtype`."""
    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    if node.op == "where" and not is_tensor[0]:
        return args[1] if args[0] else args[2]
    if not any(is_tensor) and all(each.kind is not Kind.BITS for each in (node, *node.args)):
        with np.errstate(all="ignore"):  # with NumPy's numbers, as in a kernel, nothing raises
            own = [
                np.float64(x) if arg.kind is Kind.FLOAT else np.bool_(x) for arg, x in zip(node.args, args, strict=True)
            ]
            return (_ON_HOST[node.op](*own) if node.op in _ON_HOST else operations.operate(node, own)).item()
    if not (all(is_tensor) or (is_tensor[0] and node.op == "div") or (any(is_tensor) and node.op in _TAKE_NUMBERS)):
        args = [_as_tensor(arg, value, dtype, device) for arg, value in zip(node.args, args, strict=True)]
    if node.op == "shr":
        return bits.shift_right(args[0], node.args[1].detail)
    value = _ON_TENSORS[node.op](*args) if node.op in _ON_TENSORS else operations.operate(node, args)
    return value.to(dtype) if node.kind is Kind.FLOAT and value.dtype != dtype else value


def _as_tensor(node: Node, value: Value, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = {Kind.FLOAT: dtype, Kind.BOOL: torch.bool, Kind.BITS: torch.int32}[node.kind]
    is_too_large = dtype == torch.float32 and abs(value) > torch.finfo(dtype).max  # which torch would refuse
    return torch.full((), value * np.inf if is_too_large else value, dtype=dtype, device=device)


def _constant(node: Node) -> Value:
    return bits.word(node.detail) if node.kind is Kind.BITS else node.detail


@dataclass
class _Visit:
    """How far a piece has come."""

    piece: Piece
    old: Mapping[Buffer, torch.Tensor] | None = None
    values: dict[Node, Value] = field(default_factory=dict)
    copies: list[Copies] | None = None  # they may be made twice


class _Run:
    def __init__(self, pass_: Pass, rows: Sequence[Row], pieces: Sequence[Piece], given: Given) -> None:
        self._pass, self._rows, self._pieces, self._given = pass_, rows, pieces, given
        self._device = given.seeds.device
        self._wide = graph.widest_float(self._device)
        self._dtype = self._wide if pass_.dtype == torch.float64 else pass_.dtype
        self._stacked = functools.cache(lambda buffer: torch.stack([row[buffer.name] for row in rows]))
        self._samples: Sequence[torch.Tensor] = ()
        values: dict[Node, Value] = {}
        for node in pass_.prologue:
            args = [values[arg] for arg in node.args]
            values[node] = _operate(node, args, self._wide, self._device) if args else self._leaf(node)
        self._scalars = {}
        for buffer, node in pass_.scalar_stores.items():
            skip = self._skip(buffer, values)
            self._scalars[buffer] = torch_backend.stored(values[node], self._stacked(buffer), skip).unbind()
        self._coefficients = {node: _constant(node) for node in pass_.body if node.op == "constant"}
        for node in filter({*pass_.body, pass_.skip}.__contains__, pass_.coefficients):
            is_floats = node.kind is Kind.FLOAT and isinstance(values[node], torch.Tensor)
            self._coefficients[node] = values[node].to(self._dtype) if is_floats else values[node]
        on_host = frozenset(node for node, x in self._coefficients.items() if not isinstance(x, torch.Tensor))
        zeros = frozenset(node for node in on_host if not self._coefficients[node])
        self._schedule = schedule.of(pass_, on_host, zeros)
        self._visits = [_Visit(piece) for piece in reversed(pieces)]

    def finish(self) -> None:
        """From wherever it was interrupted."""
        while self._visits:
            visit = self._visits[-1]
            if visit.copies is None:
                visit.copies = self._stepped(visit)
            for targets, sources in visit.copies:
                torch._foreach_copy_(targets, sources)
            self._visits.pop()

    def _leaf(self, node: Node) -> Value:
        if node.op == "load":
            return self._stacked(node.detail).to(self._wide)
        if node.op == "sample":
            self._samples = self._samples or self._take_samples(node.detail[1] // 2)
            return self._samples[node.detail[0] // 2]
        if node.op == "seed":
            return self._given.seeds
        if node.op == "norm":
            return torch.stack(list(self._given.norms))
        if node.op == "constant":
            return _constant(node)
        value = (self._given.hyperparameters if node.op == "hyperparameter" else self._given.shared)[node.detail]
        if not isinstance(value, torch.Tensor) or (value.is_cpu and self._device.type != "cpu"):
            return float(value)
        return torch_backend.moved(value.reshape(()) if value.ndim else value, self._device)

    def _take_samples(self, count: int) -> Sequence[torch.Tensor]:
        lines = [x.samples(self._rows, self._pass.buffers[0], count) for x in self._pieces if x.finished]
        return torch.cat(lines).to(self._wide).unbind(1)

    def _skip(self, buffer: Buffer, values: Mapping[Node, Value]) -> torch.Tensor | None:
        """When that column stays as it is."""
        nodes = [node for node in (self._pass.skip, self._pass.unless.get(buffer)) if node is not None]
        conditions = [_as_tensor(x, values[x], self._dtype, self._device) for x in nodes if values[x] is not False]
        return functools.reduce(operator.or_, conditions) if conditions else None

    def _stepped(self, visit: _Visit) -> list[Copies]:
        """Compute what is left, and return what must then be copied where."""
        pass_, piece, values = self._pass, visit.piece, visit.values
        if visit.old is None:
            values |= {node: piece.own(x) if getattr(x, "ndim", 0) else x for node, x in self._coefficients.items()}
            visit.old = piece.read(self._rows, pass_.streams)
        old = visit.old
        for node, call, out, freed in self._schedule.steps:
            if node not in values and call.function:
                target = old[out] if isinstance(out, Buffer) else None if out is None else values[out]
                operation = call.bound([values[arg] for arg in call.args], target)
                # In one native call, since an operation in place must not be repeated after an interrupt.
                values.update(zip([node], itertools.starmap(operation, [()]), strict=True))
            elif node not in values:
                values[node] = self._in_body(node, [values[arg] for arg in call.args], piece, old)
            values |= dict.fromkeys(freed)
        new = {}
        for buffer, node in self._schedule.stores.items():
            value, skip = values[node], self._skip(buffer, values)
            if value is not old[buffer]:
                value = torch_backend.stored(piece.real(value) if buffer.dtype == NIBBLES else value, old[buffer], skip)
                new[buffer] = value.clone() if any(value is each for each in old.values()) else value
        targets, sources = piece.way_back(self._rows, self._schedule.stores)
        for buffer, scalars in self._scalars.items():
            targets += [self._rows[row][buffer.name] for row in piece.finished]
            sources += scalars[piece.finished.start : piece.finished.stop]
        return [each for each in (([old[buffer] for buffer in new], [*new.values()]), (targets, sources)) if each[0]]

    def _in_body(self, node: Node, args: list[Value], piece: Piece, old: Mapping[Buffer, torch.Tensor]) -> Value:
        if node.op == "load":
            tensor = old[node.detail]
            return tensor if tensor.dtype == self._dtype else torch_backend.loaded(tensor, self._dtype, piece.shape)
        if node.op == "index":
            return piece.index(self._device)
        if node.op == "block_max":
            return piece.block_max(_as_tensor(node, args[0], self._dtype, self._device).expand(piece.shape))
        if self._pass.has_blocks and node.level is Level.ELEMENT:
            args = [piece.spread(x) if arg.level is Level.BLOCK else x for arg, x in zip(node.args, args, strict=True)]
        return _as_tensor(node, _operate(node, args, self._dtype, self._device), self._dtype, self._device)


def run(pass_: Pass, rows: Sequence[Row], pieces: Sequence[Piece], given: Given) -> None:
    """In place. An interrupt finishes it."""
    with without_autocast(given.seeds.device):
        finish = _Run(pass_, rows, pieces, given).finish
        with on_interrupt(finish):
            finish()
