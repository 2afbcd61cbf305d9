"""Checks a parameter's tensors, and decides which back end can serve them."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from steepest.backends.table import Launcher
from steepest.engine import layout
from steepest.engine.pipeline import CODES
from steepest.rules import Rule
from steepest.rules.staged import StagedRule

BACKENDS = ("auto", "llvm", "triton", "torch")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Shard(Protocol):
    """Leads from this rank's part of a tensor to the whole, and back."""

    @property
    def shape(self) -> torch.Size: ...

    def gather(self, part: torch.Tensor) -> torch.Tensor: ...

    def cut(self, whole: torch.Tensor) -> torch.Tensor: ...


class Item(NamedTuple):
    """One parameter's part in a step."""

    name: str
    group: int
    place: int  # among all the parameters; it seeds the rounding noise
    param: torch.Tensor
    state: Mapping[str, torch.Tensor]
    kind: int = 0  # items of different kinds count differently in a norm over several ranks
    shard: Shard | None = None


class Route(NamedTuple):
    backend: str
    reason: str = ""  # why it is not fused
    expected: bool = True  # False: the user should be told


DIFFERENTIABLE = Route("torch", "differentiable=True was asked for")


@functools.cache
def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if backend == "llvm" and device.type != "cpu":
        raise ValueError(f"backend='llvm' runs on the CPU, but a parameter is on {device}: use backend='auto'")
    if backend == "triton":
        try:
            from steepest.backends.triton.runtime import interpreting
        except ImportError as error:
            raise ValueError(f"backend='triton' needs Triton, which comes with torch's GPU builds: {error}") from error
        if device.type != ("cpu" if interpreting() else "cuda"):
            raise ValueError(
                f"backend='triton' runs on CUDA and ROCm, or with TRITON_INTERPRET=1 on the CPU alone, "
                f"but a parameter is on {device}: use backend='auto'"
            )


def check(name: str, param: torch.Tensor, grad: torch.Tensor, rule: Rule) -> None:
    """Raise unless `param` can be stepped with `grad`."""
    for role, tensor in (("", param), ("the gradient of ", grad)):
        if tensor.dtype not in _FLOATS and not tensor.is_complex():
            raise TypeError(f"{role}{name} is {tensor.dtype}; it must be a float of 16, 32 or 64 bits, or complex")
    if param.is_complex() and isinstance(rule, StagedRule):
        raise TypeError(f"{type(rule).__name__} does not support complex parameters, and {name} is {param.dtype}")
    if param.layout is not torch.strided:
        raise RuntimeError(f"{name} has the layout {param.layout}; a parameter must be dense")
    if grad.layout is not torch.strided and not (grad.is_sparse and rule._takes_sparse()):
        raise RuntimeError(
            f"{type(rule).__name__} does not support the sparse gradient ({grad.layout}) of {name}: "
            "use a dense one, or SGD or Adagrad, which take torch.sparse_coo"
        )
    layout.check_pair(name, param, "gradient", grad)


def check_writable(item: Item) -> None:
    for tensor in (item.param, *item.state.values()):
        if layout.is_expanded(tensor):
            raise ValueError(f"{item.name} or its state is an expanded view, whose elements share memory: clone it")


def launcher_class(backend: str) -> type[Launcher]:
    """Imported on first use: LLVM and Triton are slow to load, and Triton may be missing."""
    launcher: type[Launcher] = importlib.import_module(f"steepest.backends.{backend}.launcher").Launcher
    return launcher


def route(item: Item, grad: torch.Tensor, backend: str) -> Route:
    """The back end for one item, taken by itself."""
    param = item.param
    check_backend(backend, param.device)
    tensors = (param, grad, *item.state.values())
    if not all(layout.is_backed(tensor) for tensor in tensors if layout.is_plain(tensor)):
        raise RuntimeError(f"the memory of {item.name}, its gradient or its state has been freed")
    if backend == "torch":
        return Route("torch", "backend='torch' was asked for")
    if grad.is_sparse:
        return Route("torch", "the gradient is sparse")
    if not all(map(layout.is_plain, tensors)):
        return Route("torch", "a tensor is not plain memory (a subclass, meta or lazily conjugated)", param.is_meta)
    if not layout.is_dense(param):
        return Route("torch", "the parameter is a view with gaps", expected=False)
    if not param.is_contiguous() and any(key.endswith(CODES) for key in item.state):
        return Route("torch", "8-bit state is in row-major blocks, and the parameter is not row-major", expected=False)
    if not all(layout.same_order(param, t) if t.shape == param.shape else t.is_contiguous() for t in tensors):
        return Route("torch", "the gradient or state has other strides than the parameter", expected=False)
    if backend != "triton" and (problem := _device_problem(param.device, (param.dtype, grad.dtype))):
        return Route("torch", problem, expected=False)
    return Route("llvm" if param.is_cpu and backend != "triton" else "triton")


@functools.cache
def _device_problem(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str | None:
    """Why the device's own kernels cannot serve it, or None if they can."""
    if device.type == "cuda":
        from steepest.engine.probe import triton_problem  # it makes a plan, and plans import this module

        return triton_problem(device)
    if device.type != "cpu":
        return f"there is no kernel for {device.type}"
    from steepest.backends.llvm.target import host

    if torch.float16 in [dtype.to_real() for dtype in dtypes] and not host().converts_float16:
        return "this CPU has no float16 conversions"
    return None


def route_all(items: Sequence[Item], grads: Sequence[torch.Tensor], backend: str) -> list[Route]:
    """Each item's back end. Those that share memory are stepped one after the other, as torch would."""
    routes = [route(item, grad, backend) for item, grad in zip(items, grads, strict=True)]
    written: dict[torch.device, list[tuple[torch.Tensor, int]]] = defaultdict(list)
    for index, item in enumerate(items):
        if routes[index].backend != "torch":
            written[item.param.device] += [(tensor, index) for tensor in (item.param, *item.state.values())]
        elif layout.is_plain(item.param):
            written[item.param.device].append((item.param, index))
    for tensors in written.values():
        for first, second in layout.overlaps(tensors):
            if first == second:
                raise ValueError(f"{items[first].name} and its slots must each have their own memory: clone them")
            for index in (first, second):
                if routes[index].backend != "torch":
                    routes[index] = Route("torch", "it shares memory with another parameter", expected=False)
    return routes


def surprises(items: Sequence[Item], routes: Sequence[Route], told: set[str]) -> list[str]:
    """A message for each reason for a slow step that is not yet in `told`, to which it is added."""
    messages = []
    for item, (_, reason, expected) in zip(items, routes, strict=True):
        if not expected and reason not in told:
            told.add(reason)
            messages.append(f"steepest steps {item.name} with slow, unfused operations, because {reason}")
    return messages
