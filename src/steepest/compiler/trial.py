"""Calls a rule's whole functions on placeholders, to learn what they return."""

from collections.abc import Callable, Mapping, Sequence

import torch

from steepest import internals
from steepest.backends.torch import operations
from steepest.formats.entries import STEP
from steepest.rules.base import Shape, Slot
from steepest.tensors import pytrees
from steepest.trace import graph, reductions, whole
from steepest.trace.graph import Kind, Node, Value
from steepest.trace.refusals import TraceError

_CPU, _META = torch.device("cpu"), torch.device("meta")


class Trial:
    """For a trace of the rule alone. The arguments are those of a first step, with random weights and gradients."""

    def __init__(
        self,
        slots: Callable[[], Mapping[str, Slot]],
        hyperparameters: Sequence[Value],
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._slots, self._hyperparameters, self._shape = slots, hyperparameters, shape
        self.dtype, self._device = dtype, device
        self._values: dict[torch.device, dict[Node, Value]] = {_META: {}, device: {}}
        self.results: list[pytrees.PyTree] = []

    def __call__(self, call: Node) -> pytrees.PyTree:
        self._shape = tuple(map(int, self._shape))
        with internals.without_modes(), internals.without_transforms(), torch.inference_mode(False), torch.no_grad():
            try:  # tensors without memory do for most functions
                self.results.append(graph.within(None, lambda: self._evaluated(call, _META)))
            except Exception:  # it reads a value, or uses a tensor of its own
                self.results.append(graph.within(None, lambda: self._evaluated(call, self._device)))
        return self.results[-1]

    def _evaluated(self, call: Node, device: torch.device) -> pytrees.PyTree:
        values = self._values[device]
        for node in graph.ordered([call]):
            if node not in values:
                values[node] = self._value(node, [values[arg] for arg in node.args], device)
        return values[call]

    def _value(self, node: Node, args: list[Value], device: torch.device) -> Value:
        dtype, device = (self.dtype, device) if node.level else (torch.float64, _CPU)
        if node.op == "call":
            return _called(node, args)
        if node.op == "result":
            return whole.taken_apart(args[0])[0][node.detail]
        if node.op == "load":
            return self._placeholder(node, dtype, device)
        if node.op in ("seed", "place", "index", "position"):
            return operations.positions([*map(range, self._shape)], self._shape, device) if node.level else 0
        if not args:
            value = operations.on_host(node, self._hyperparameters, self._shape)
            return torch.ones((), dtype=dtype, device=device) if isinstance(value, torch.Tensor) else value
        if node.op in ("reduce", "total"):
            kind, dim = node.detail if node.op == "reduce" else ("sum", None)
            operand = torch.as_tensor(args[0]).expand(node.args[0].level.shape(self._shape))
            value = reductions.reduced(kind, operand, dim)
        else:
            value = operations.operate(node, args, dtype, device)
        return value.to(dtype) if node.kind is Kind.FLOAT and isinstance(value, torch.Tensor) else value

    def _placeholder(self, node: Node, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        slot, shape = self._slots().get(node.detail.name), node.level.shape(self._shape)
        if not node.level:  # the count is that before the step
            return torch.full((), node.detail.name != STEP, dtype=dtype, device=device)
        if slot and not callable(slot.init):
            first = slot.init if isinstance(slot.init, float | int) else 0
            return torch.full(slot.shape(self._shape) if slot.shape else shape, first, dtype=dtype, device=device)
        if device == _META:
            return torch.empty(shape, dtype=dtype, device=device)
        generator = torch.Generator().manual_seed(len(self._values[device]))
        return torch.randn(shape, dtype=dtype, device=_CPU, generator=generator).to(device)


def _called(call: Node, values: list[Value]) -> pytrees.PyTree:
    (function, arguments, *_), given = call.detail, iter(values)
    args, kwargs = pytrees.mapped(lambda leaf: next(given) if isinstance(leaf, Node) else leaf, arguments)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    versions, result = [*map(internals.version, tensors)], function(*args, **kwargs)
    if versions != [*map(internals.version, tensors)]:
        raise TraceError(
            f"{function.function.__name__} changes an argument in place, which may be a gradient or the state. "
            "An @ops.whole function must be pure: write x = x / y, and not x /= y or x.div_(y)"
        )
    return result
