"""Calls a whole function between two passes: finds its arguments, and makes its results fit for the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from steepest import interrupts
from steepest.backends.torch import operations
from steepest.backends.torch.norms import moved
from steepest.binding.geometry import Geometry
from steepest.compiler.program import Result, WholeCall
from steepest.tensors import layout
from steepest.trace import whole
from steepest.trace.graph import Buffer, Level, Node, Value, ordered, size_along, widest_float


class Party(NamedTuple):
    """One of the parameters that a function is called for."""

    tensors: dict[str, torch.Tensor]  # by the columns' names. The results are added
    geometry: Geometry


def run(call: WholeCall, parties: Sequence[Party], hyperparameters: Sequence[Value], device: torch.device) -> None:
    for party, values in zip(parties, results(call, parties, hyperparameters, device), strict=True):
        for result, value in zip(call.results, values, strict=True):
            keep(result, value, party, device)


def results(
    call: WholeCall, parties: Sequence[Party], hyperparameters: Sequence[Value], device: torch.device
) -> list[list[Value]]:
    """A function gets the hyperparameters as they are, so that a whole number stays one."""

    def of_fields(node: Node, args: list[Value]) -> Value:
        if node.op == "div" and not any(isinstance(arg, torch.Tensor) for arg in args) and args[1] == 0:
            return args[0] * math.copysign(math.inf, args[1])  # as in a kernel
        if args:
            return operations.operate(node, args)
        if node.op == "size":
            return size_along(node.detail, parties[0].geometry.whole)
        if node.op == "constant":
            return int(node.detail) if type(node.detail) is float and node.detail.is_integer() else node.detail
        value = hyperparameters[node.detail]
        return moved(value.reshape(()), device) if isinstance(value, torch.Tensor) else value

    values = dict(zip(call.on_host, operations.evaluate(call.on_host, of_fields), strict=True))

    def arguments(party: Party) -> object:
        def value(leaf: object) -> object:
            return leaf if not isinstance(leaf, Node) else values[leaf] if leaf in values else _argument(leaf, party)

        return whole.mapped(value, call.arguments)

    checked = []
    for party, returned in zip(parties, _called(call, list(map(arguments, parties))), strict=True):
        if (outline := whole.outline_of(returned)) != call.outline:
            raise ValueError(
                f"{call.whole.function.__name__} returned {outline}, but first gave {call.outline}, where Ellipsis "
                "is a tensor or a number: at every step, an @ops.whole function must return the same structure"
            )
        found = [leaf for leaf in whole.leaves(returned) if whole.is_result(leaf)]
        checked.append([_checked(call, result, found[result.position], party, device) for result in call.results])
    return checked


def _called(call: WholeCall, arguments: list[Any]) -> Sequence[Any]:
    try:
        return call.whole.on_each(arguments)
    except (KeyboardInterrupt, SystemExit) as interrupt:
        if not interrupts.postpone(interrupt):
            raise
    return call.whole.on_each(arguments)


def loaded(call: WholeCall) -> list[Buffer]:
    """The columns that its arguments are read from."""
    nodes = [leaf for leaf in whole.leaves(call.arguments) if isinstance(leaf, Node)]
    return [node.detail for node in ordered(nodes) if node.op == "load"]


def _argument(node: Node, party: Party) -> torch.Tensor:
    if node.op != "load":  # a condition, which was stored as a number
        return _argument(node.args[0], party) != 0
    name, dtype, _ = node.detail
    return party.tensors[name].to(dtype) if name in dict(party.geometry.opaque) else party.tensors[name]


def _checked(call: WholeCall, result: Result, value: Value, party: Party, device: torch.device) -> Value:
    if result.is_for_a_call:
        return value
    if not isinstance(value, torch.Tensor):
        value = torch.full((), value, dtype=widest_float(device), device=device)
    is_number, wanted = result.buffer.level is Level.TENSOR, shape_of(result, party, party.geometry.shape)
    if (value.numel() != 1 if is_number else value.shape != wanted) or value.is_complex():
        use = f"the slot {result.slot!r} has" if result.slot else "it first gave"
        raise ValueError(
            f"{call.whole.function.__name__} returned a {value.dtype} tensor of the shape {tuple(value.shape)}, "
            f"but {use} real numbers in the shape {wanted}"
        )
    return value.reshape(()) if is_number else value


def shape_of(result: Result, party: Party, shape: Sequence[int]) -> tuple[int, ...]:
    """Beside a part of the parameter that has `shape`."""
    return tuple(party.tensors[result.slot].shape) if result.slot else result.buffer.level.shape(shape)


def keep(result: Result, value: Value, party: Party, device: torch.device) -> None:
    """Give the party one of its `results`, as the passes read it."""
    party.tensors[result.buffer.name] = value if result.is_for_a_call else _fitted(result, value, party, device)


def _fitted(result: Result, value: torch.Tensor, party: Party, device: torch.device) -> torch.Tensor:
    (_, dtype, level), geometry = result.buffer, party.geometry
    if level is Level.TENSOR:
        return moved(value, device).clone()
    order = range(value.ndim) if result.slot else geometry.order
    is_ready = (
        value.dtype == dtype and value.device == device and layout.is_plain(value) and layout.has_order(value, order)
    )
    # The last pass overwrites the state while it reads the results.
    slots = [party.tensors[name].untyped_storage().data_ptr() for name, _ in geometry.opaque]
    if is_ready and value.untyped_storage().data_ptr() not in slots:
        return value
    return layout.in_order(value, order, dtype, device)
