"""What each node of a graph means, on tensors and on the host's numbers."""

import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from steepest.tensors import derivatives
from steepest.tensors.devices import as_scalar, can_be_read, takes_at_once
from steepest.trace import bits, graph
from steepest.trace.graph import Kind, Node, Value

_Functions = dict[str, Callable[..., Value]]
_OPERATORS: _Functions = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *graph.COMPARISONS)}
_OPERATORS |= {"neg": operator.neg, "abs": operator.abs, "and": operator.and_, "or": operator.or_}
_IN_NUMPY: _Functions = {
    name: getattr(np, name) for name in ("sqrt", "exp", "log", "tanh", "floor", "fmod", "cos", "sin")
}
_IN_NUMPY |= {"div": np.divide, "atan2": np.arctan2, "pow": np.float_power}  # as in a kernel, nothing raises
_IN_TORCH: _Functions = {name: getattr(torch, name) for name in ("div", "exp", "log", "tanh", "pow", "where", "detach")}
_IN_TORCH |= {name: getattr(torch, name) for name in ("minimum", "maximum", "floor", "fmod", "cos", "sin")}
_IN_TORCH |= {"sqrt": derivatives.sqrt, "atan2": derivatives.atan2, "shl": operator.lshift}
_IN_TORCH |= {"to_bits": bits.of_float, "from_bits": bits.as_float, "to_int": bits.to_int, "to_float": bits.to_float}
_IN_TORCH |= {"udiv": lambda a, b: ((a.long() & 0xFFFFFFFF) // b).int()}
_IN_TORCH |= _OPERATORS
_TENSORS = (torch.Tensor,) * 3


def operate(node: Node, args: list[Value], dtype: torch.dtype, device: torch.device) -> Value:
    """Numbers give a number. The floats among the tensors have `dtype`."""
    op, is_tensor = node.op, [*map(isinstance, args, _TENSORS)]
    if op == "where" and not is_tensor[0]:
        return args[1] if args[0] else args[2]
    if op in _OPERATORS and (any(is_tensor) or node.kind is not Kind.BITS):
        return _OPERATORS[op](*args)
    if op in _IN_NUMPY and not any(is_tensor):
        with np.errstate(all="ignore"):
            return _IN_NUMPY[op](*map(float, args)).item()
    if op == "pow" and not is_tensor[1] and args[1] == 0.5 and torch.is_grad_enabled():
        return derivatives.sqrt(args[0])
    if not (all(is_tensor) or (is_tensor[0] and op in ("div", "shl", "shr"))):
        args = [as_tensor(arg, value, dtype, device) for arg, value in zip(node.args, args, strict=True)]
    value = bits.shift_right(args[0], node.args[1].detail) if op == "shr" else _IN_TORCH[op](*args)
    return value.to(dtype) if node.kind is Kind.FLOAT and value.dtype != dtype else value


def evaluate(
    nodes: Iterable[Node], leaf: Callable[[Node], Value], dtype: torch.dtype, device: torch.device
) -> dict[Node, Value]:
    """Of scalars, in the order of `graph.ordered`."""
    values: dict[Node, Value] = {}
    for node in nodes:
        args = [*map(values.__getitem__, node.args)]
        values[node] = operate(node, args, dtype, device) if args else leaf(node)
    return values


def on_host(node: Node, hyperparameters: Sequence[Value], shape: Sequence[int]) -> Value:
    """A constant, a size or a hyperparameter. A whole number stays one, for a whole function's `range`."""
    if node.op == "hyperparameter":
        return hyperparameters[node.detail]
    if node.op == "size":
        return graph.size_along(node.detail, shape)
    if node.kind is Kind.BITS:
        return bits.word(node.detail)
    is_whole = node.kind is Kind.FLOAT and (text := repr(node.detail)).endswith(".0") and text != "-0.0"
    return int(node.detail) if is_whole else node.detail


def positions(along: Sequence[Sequence[int]], whole: Sequence[int], device: torch.device) -> torch.Tensor:
    """In a parameter of the shape `whole`, of the elements that have these along each dimension. They wrap around."""
    found = torch.zeros((), dtype=torch.int32, device=device)
    for own, length in zip(along, whole, strict=True):
        here = torch.arange(own.start, own.stop, device=device) if isinstance(own, range) else torch.tensor(own)
        found = found[..., None] * bits.word(length) + here.to(device).int()
    return found


def coefficient(value: Value, device: torch.device) -> Value:
    """A hyperparameter or a shared number, as a float where the host has it, and else as a 0-d tensor."""
    if isinstance(value, torch.SymFloat | torch.SymInt):  # so that one compiled graph serves every value
        return as_scalar(1, device) * value
    if isinstance(value, torch.Tensor) and (device.type == "cpu" or not can_be_read(value)):
        return as_scalar(value, device)
    return float(value)


def as_tensor(node: Node, value: Value, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = {Kind.FLOAT: dtype, Kind.BOOL: torch.bool, Kind.BITS: torch.int32}[node.kind]
    is_too_large = dtype == torch.float32 and abs(value) > torch.finfo(dtype).max  # which torch would refuse
    return torch.full((), value * np.inf if is_too_large else value, dtype=dtype, device=device)


def loaded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As a kernel whose arithmetic is in `dtype` reads it."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype if tensor.is_floating_point() else torch.int32)


def stored(value: Value, old: torch.Tensor, skip: Value) -> torch.Tensor:
    """As in a kernel: a float is rounded to nearest, and of an integer the low bits are kept."""
    if not isinstance(value, torch.Tensor):
        value = torch.full_like(old, value)
    if value.dtype == torch.int32 and old.is_floating_point():
        value = value.to(torch.int16).view(old.dtype)
    if value.shape != old.shape:
        value = (value.reshape(()) if value.numel() == 1 else value).expand(old.shape).clone()
    value = torch.Tensor.to(value, old.device, old.dtype, non_blocking=takes_at_once(old.device))
    return value if skip is None else torch.where(skip, old, value)
