"""Runs one pass as tensor operations, for a step that must stop between its passes."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from steepest import ops
from steepest.backends.table import REDUCED_DIMS
from steepest.backends.torch import norms as torch_backend
from steepest.trace import bits, graph, reductions
from steepest.trace.graph import Kind, Level, Node, Value
from steepest.trace.passes import Pass

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *graph.COMPARISONS)},
    **{name: getattr(ops, name) for name in ("sqrt", "exp", "log", "tanh", "atan2", "pow")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "to_bits": bits.of_float,
    "from_bits": bits.as_float,
    "to_int": bits.to_int,
    "to_float": bits.to_float,
    "where": lambda test, a, b: torch.where(test, a, b) if isinstance(test, torch.Tensor) else a if test else b,
}


def evaluate(roots: Sequence[Node], given: Callable[[Node, list[Value]], Value]) -> list[Value]:
    """The values of `roots`. Each other value is freed after its last use.

    Args:
        given: Is called with each node and its arguments' values, and knows the leaves. It may call `operate`.
    """
    nodes, values = graph.ordered(roots), dict[Node, Value]()
    uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    for node in nodes:
        values[node] = given(node, [values[arg] for arg in node.args])
        for arg in node.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return [values[root] for root in roots]


def operate(node: Node, args: list[Value]) -> Value:
    return _OPERATIONS[node.op](*args)


def scalar(node: Node, value: Value, device: torch.device) -> torch.Tensor:
    """A number as the 0-d tensor that stands for `node`."""
    if isinstance(value, torch.Tensor):
        return torch_backend.moved(value.reshape(()), device)
    if node.kind is Kind.BITS:
        return torch.full((), bits.word(value), dtype=torch.int32, device=device)
    return torch.full(
        (), value, dtype=graph.widest_float(device) if node.kind is Kind.FLOAT else torch.bool, device=device
    )


class Row(NamedTuple):
    """What a kernel would find in its table."""

    tensors: Mapping[str, torch.Tensor]  # by the columns' names. The levels' shapes broadcast
    hyperparameters: Sequence[Value]
    shared: Sequence[Value]
    seed: int
    whole: tuple[int, ...]  # the shape of the whole parameter
    norm: Value  # of its whole gradient, if a program asks for that


def run(pass_: Pass, row: Row, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """Everything that a pass over values of `shape` writes, by name. `row` is left as it is."""
    grad = row.tensors[pass_.buffers[0].name]
    wide = graph.widest_float(grad.device)
    dtype, like = wide if pass_.dtype == torch.float64 else pass_.dtype, grad.new_empty(()).expand(shape)

    def leaf(node: Node) -> Value:
        if node.op == "load":
            return torch_backend.loaded(row.tensors[node.detail.name], dtype, shape if node.level else None)
        if node.op == "index":
            return torch.arange(like.numel(), device=like.device).int().view(shape)
        if node.op == "sample":
            return bits.samples(grad, node.detail[1] // 2)[node.detail[0] // 2].to(wide)
        if node.op == "size":
            return scalar(node, graph.size_along(node.detail, row.whole), grad.device)
        if node.op == "norm":
            return scalar(node, row.norm, grad.device)
        if node.op in ("hyperparameter", "shared"):
            return scalar(
                node, (row.hyperparameters if node.op == "hyperparameter" else row.shared)[node.detail], grad.device
            )
        return scalar(node, row.seed if node.op == "seed" else node.detail, grad.device)

    def given(node: Node, args: list[Value]) -> Value:
        if not args:
            return leaf(node)
        if node.level is not Level.TENSOR:
            args = [in_body(arg, value, node.level) for arg, value in zip(node.args, args, strict=True)]
        if node.op == "block_max":
            return bits.block_max(args[0].expand(shape))
        value = bits.shift_right(args[0], node.args[1].detail) if node.op == "shr" else operate(node, args)
        return value.to(dtype if node.level else wide) if node.kind is Kind.FLOAT else value

    def in_body(node: Node, value: Value, level: Level) -> Value:
        if node.level is Level.BLOCK and level is Level.ELEMENT:
            return bits.spread(value, like)
        return value.to(dtype) if node.level is Level.TENSOR and node.kind is Kind.FLOAT else value

    skips = [] if pass_.skip is None else [pass_.skip]
    roots = [*pass_.stores.values(), *(each.operand for each in pass_.reductions), *pass_.unless.values(), *skips]
    values = dict(zip(roots, evaluate(roots, given), strict=True))
    results = {
        result.name: reductions.reduced(kind, values[operand].expand(shape), REDUCED_DIMS.get(result.level))
        for result, kind, operand in pass_.reductions
    }
    new = {buffer: values[node] for buffer, node in pass_.stores.items()}
    new |= {target: row.tensors[source.name] for target, source in pass_.copies.items()}
    for buffer, value in new.items():
        if (old := row.tensors.get(buffer.name)) is not None:
            conditions = [values[node] for node in (*skips, pass_.unless.get(buffer)) if node is not None]
            skip = functools.reduce(operator.or_, conditions) if conditions else None
            results[buffer.name] = torch_backend.stored(value, old, skip)
        else:
            results[buffer.name] = value if buffer.level is Level.TENSOR else value.to(buffer.dtype).expand(shape)
    return results
