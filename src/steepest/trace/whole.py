"""Functions of whole tensors: how they are called, and what a trace records of them."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from steepest.tensors.devices import without_autocast
from steepest.trace import graph
from steepest.trace.graph import Kind, Level, Node, TraceError

_USUAL_LEAVES = (torch.Tensor, Node, float, int)
_results: ContextVar[list[Any] | None] = ContextVar("results", default=None)
_is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)


class Whole(NamedTuple):
    """A function that was marked `@ops.whole`."""

    function: Callable[..., Any]
    batched: bool
    matrixwise: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = args, kwargs
        if graph.is_tracing():
            return self._traced(arguments)
        if torch.compiler.is_compiling() or is_running() or (results := _results.get()) is None:
            return self.on_each([arguments])[0]
        tensors = [x for x in leaves(arguments) if isinstance(x, torch.Tensor)]
        versions = [tensor._version for tensor in tensors]
        (result,) = self.on_each([arguments])
        if versions != [tensor._version for tensor in tensors]:
            raise TraceError(
                f"{self.function.__name__} changes an argument in place, which may be a gradient or the state. "
                "An @ops.whole function must be pure: write x = x / y, and not x /= y or x.div_(y)"
            )
        results.append(mapped(_described, result))
        return result

    def on_each(self, calls: Sequence[Any]) -> list[Any]:
        """The results for several pairs of positional and keyword arguments, which differ only in their tensors."""
        if not self.batched:
            return [self._called(*arguments) for arguments in calls]
        by_place = list(zip(*map(leaves, calls), strict=True))
        numbers = [alike for alike in by_place if isinstance(alike[0], torch.Tensor) and not alike[0].ndim]
        if any(other is not first for first, *others in numbers for other in others):  # such as their counts
            return [result for arguments in calls for result in self.on_each([arguments])]
        tensors = [alike for alike in by_place if _is_batched(alike[0])]
        stacks = iter([torch.stack(alike) if len(alike) > 1 else alike[0][None] for alike in tensors])
        result = self._called(*mapped(lambda x: next(stacks) if _is_batched(x) else x, calls[0]))
        return [mapped(functools.partial(_item, index), result) for index in range(len(calls))]

    def _called(self, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        with without_autocast(max(tensors, key=torch.Tensor.dim).device) if tensors else contextlib.nullcontext():
            if torch.compiler.is_compiling():
                return self.function(*args, **kwargs)
            return graph.with_value(_is_inside, True, lambda: self.function(*args, **kwargs))

    def _traced(self, arguments: Any) -> Any:
        trace, index = graph.active(), len(graph.active().calls)
        given = tuple([x for x in leaves(arguments) if isinstance(x, Node)])
        result = trace.trial()[index]
        described = [x for x in leaves(result) if isinstance(x, _Result)]
        outline = outline_of(result)
        _, kinds = trace.ask(lambda shape: (outline, tuple([(x.kind, level_of(x.shape, shape)) for x in described])))
        trace.calls.append(call := Node("call", given, Kind.FLOAT, Level.OPAQUE, (self, arguments, outline)))
        nodes = iter([Node("result", (call,), *kind, position) for position, kind in enumerate(kinds)])
        return mapped(lambda x: next(nodes) if isinstance(x, _Result) else x, result)


class _Result:
    """What a trace needs to know of a tensor or a number that a whole function returns."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.kind = tuple(tensor.shape), Kind.BOOL if tensor.dtype == torch.bool else Kind.FLOAT


def is_result(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor | int | float)


def outline_of(result: Any) -> str:
    """All of it but the values of its tensors and numbers."""
    return repr(mapped(lambda leaf: ... if is_result(leaf) or isinstance(leaf, _Result) else leaf, result))


def is_running() -> bool:
    return not torch.compiler.is_compiling() and _is_inside.get()


def _described(leaf: Any) -> Any:
    return _Result(torch.as_tensor(leaf)) if is_result(leaf) else leaf


def _is_batched(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


def _item(index: int, leaf: Any) -> Any:
    return leaf[index] if _is_batched(leaf) else leaf


def level_of(shape: tuple[int, ...], full: tuple[int, ...]) -> Level:
    """Of a tensor of `shape`, beside a parameter of the shape `full`."""
    for level in (Level.TENSOR, Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX):
        if level.shape(full) == shape:
            return level
    return Level.TENSOR if shape == (1,) * len(full) else Level.OPAQUE


def results_of(update: Callable[[], object]) -> list[Any]:
    """Run `update` on tensors, and describe what each whole function gives it."""
    results: list[Any] = []
    graph.within(None, lambda: graph.with_value(_results, results, update))
    return results


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` applied to each leaf of its tuples, lists, dicts and dataclasses."""
    if type(nest) in _USUAL_LEAVES:
        return function(nest)
    if isinstance(nest, dict):
        return {key: mapped(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        values = [mapped(function, value) for value in nest]
        if hasattr(nest, "_fields"):
            return type(nest)(*values)
        return tuple(values) if isinstance(nest, torch.Size) else type(nest)(values)
    if not dataclasses.is_dataclass(type(nest)):
        return function(nest)
    record = copy.copy(nest)
    for field in dataclasses.fields(nest):
        object.__setattr__(record, field.name, mapped(function, getattr(nest, field.name)))
    return record


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found
