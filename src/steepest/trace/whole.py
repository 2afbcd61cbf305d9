"""Functions of whole tensors: how they are called, and what a trace records of them."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from steepest.tensors.devices import without_autocast
from steepest.tensors.pytrees import PyTree, leaves, mapped
from steepest.trace import graph
from steepest.trace.graph import Kind, Level, Node
from steepest.trace.refusals import TraceError

_is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)


class Whole(NamedTuple):
    """A function that was marked `@ops.whole`."""

    function: Callable[..., Any]
    batched: bool
    matrixwise: bool
    like: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if graph.is_tracing():
            return self._traced((args, kwargs))
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        with without_autocast(max(tensors, key=torch.Tensor.dim).device) if tensors else contextlib.nullcontext():
            if not self.batched:
                return self.unwrapped(args, kwargs)
            result = self.unwrapped(*mapped(lambda x: x[None] if is_batched(x) else x, (args, kwargs)))
        return mapped(lambda x: x[0] if is_batched(x) else x, result)

    def unwrapped(self, args: Any, kwargs: Any) -> Any:
        """For a caller that has added the batch's dimension, and turned autocast off."""
        if torch.compiler.is_dynamo_compiling():
            return self.function(*args, **kwargs)
        return graph.with_value(_is_inside, True, functools.partial(self.function, *args, **kwargs))

    def _traced(self, arguments: PyTree) -> PyTree:
        trace, given = graph.active(), tuple([x for x in leaves(arguments) if isinstance(x, Node)])
        result = trace.trial(call := Node("call", given, Kind.FLOAT, Level.OPAQUE, (self, arguments)))
        found, outline = taken_apart(result)
        if self.like:  # then the graph serves other shapes too
            kinds = self._declared(self.like(*arguments[0], **arguments[1]), len(found))
        else:
            _, kinds = trace.ask(lambda shape: (outline, tuple([_kind_and_level(x, shape) for x in found])))
        call.detail += (outline,)
        trace.calls.append(call)
        nodes = iter([Node("result", (call,), *kind, position) for position, kind in enumerate(kinds)])
        return mapped(lambda x: next(nodes) if isinstance(x, torch.Tensor | int | float) else x, result)

    def _declared(self, like: PyTree, count: int) -> tuple[tuple[Kind, Level], ...]:
        if len(nodes := leaves(like)) != count or not all(isinstance(node, Node) for node in nodes):
            raise TraceError(
                f"{self.function.__name__} has {count} results, so like= must return as many of its arguments"
            )
        return tuple([(node.kind, node.level) for node in nodes])


def taken_apart(result: PyTree) -> tuple[list[Any], str]:
    """The tensors and numbers that a function has returned, and all else about its result."""
    found = []

    def blank(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor | int | float):
            return leaf
        found.append(leaf)
        return ...

    return found, repr(mapped(blank, result))


def is_running() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _is_inside.get()


def is_batched(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


def _kind_and_level(value: Any, full: tuple[int, ...]) -> tuple[Kind, Level]:
    """Of a result, beside a parameter of the shape `full`."""
    shape, dtype = (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else ((), type(value))
    kind = Kind.BOOL if dtype in (torch.bool, bool) else Kind.FLOAT
    for level in (Level.TENSOR, Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX):
        if level.shape(full) == shape:
            return kind, level
    return kind, Level.TENSOR if shape == (1,) * len(full) else Level.OPAQUE
