"""Checks a parameter's tensors, and decides which back end can serve them."""

import functools
import warnings

import torch

from steepest.binding.launcher import Route, SparseMode
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import Table
from steepest.runtime import probe
from steepest.tensors import layout
from steepest.trace.graph import Level

BACKENDS = ("auto", "llvm", "triton", "torch")
DIFFERENTIABLE = Route("torch", "differentiable=True was asked for")
HAS_GAPS = Route("torch", "its step goes by the elements' places, and its shard is strided", expected=False)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
            raise ValueError(f"backend='triton' needs Triton, which comes with torch on Linux: {error}") from error
        if device.type != ("cpu" if interpreting() else "cuda"):
            raise ValueError(
                f"backend='triton' runs on CUDA and ROCm, or with TRITON_INTERPRET=1 on the CPU alone, "
                f"but a parameter is on {device}: use backend='auto'"
            )


def check(name: str, param: torch.Tensor, grad: torch.Tensor, pipeline: Pipeline) -> None:
    """Raise unless `param` can be stepped with `grad`."""
    for role, tensor in (("", param), ("the gradient of ", grad)):
        if tensor.dtype not in _FLOATS and not (tensor.is_complex() or (role and tensor.dtype == pipeline.grad_dtype)):
            raise TypeError(f"{role}{name} is {tensor.dtype}; it must be a float of 16, 32 or 64 bits, or complex")
    if param.layout is not torch.strided:
        raise RuntimeError(f"{name} has the layout {param.layout}; a parameter must be dense")
    takes_sparse = pipeline.lazy or pipeline.rule.sparse_gradients != "refused"
    if grad.layout is not torch.strided and not (grad.is_sparse and takes_sparse):
        advice = "pass lazy=True, to step only the rows that it has" if grad.is_sparse else "use torch.sparse_coo"
        raise RuntimeError(
            f"{type(pipeline.rule).__name__} does not support the sparse gradient ({grad.layout}) of {name}: "
            f"{advice}; or use a dense one"
        )
    layout.check_pair(name, param, "gradient", grad)
    if not torch.compiler.is_compiling() and layout.is_plain(param) and not layout.is_backed(param):
        raise RuntimeError(f"the memory of {name} has been freed")  # before first values are copied from it


def check_writable(operands: Operands) -> None:
    if any(map(layout.is_expanded, (operands.param, *operands.state.values()))):
        raise ValueError(f"{operands.name} or its state is an expanded view, whose elements share memory: clone it")


def route(operands: Operands, backend: str, pipeline: Pipeline | None = None, is_elementwise: bool = True) -> Route:
    """The back end for one parameter, taken by itself. `pipeline` is the one for its shape, if it has state."""
    param, grad, device = operands.param, operands.grad, operands.param.device
    table, options = (pipeline.table, (pipeline.state_dtype, pipeline.rounding)) if pipeline else (None, ())
    check_backend(backend, device)
    tensors = (param, grad, *operands.state.values())
    plain = list(filter(layout.is_plain, tensors))
    if not all(map(layout.is_backed, plain)):
        raise RuntimeError(f"the memory of {operands.name}, its gradient or its state has been freed")
    if backend == "torch":
        return Route("torch", "backend='torch' was asked for")
    if grad.is_sparse:
        return Route("torch", "the gradient is sparse")
    if len(plain) < len(tensors):
        if reason := getattr(grad, "unfused_because", None):
            return Route("torch", reason, expected=False)
        return Route("torch", "a tensor is not plain memory (a subclass, meta or lazily conjugated)", param.is_meta)
    if not all(map(torch.Tensor.is_contiguous, tensors)) and (problem := _layout_problem(operands, table)):
        return Route("torch", problem, expected=False)
    storage = probe.Storage(param.dtype.to_real(), grad.dtype.to_real(), *options)
    if backend != "triton" and (problem := _device_problem(device, storage)):
        return Route("torch", problem, expected=False)
    if backend == "auto" and param.is_cuda and not is_elementwise and (problem := probe.reductions_problem(device)):
        return Route("torch", problem, expected=False)
    return Route("llvm" if param.is_cpu and backend != "triton" else "triton")


def _layout_problem(operands: Operands, table: Table | None) -> str | None:
    """Why a kernel, which pairs elements by their offsets, cannot take these tensors."""
    param = operands.param
    if not layout.is_dense(param):
        return "the parameter is a view with gaps"
    is_quantized = operands.grad.dtype == torch.int8
    is_row_major = is_quantized or (table and table.is_row_major(operands.state))
    follows = () if is_row_major else (Level.ELEMENT, Level.ROW, Level.COLUMN)
    levels = [table.entries[key].level if table else Level.ELEMENT for key in operands.state]
    order, state = layout.memory_order(param), zip(operands.state.values(), levels, strict=True)
    fits = all(layout.has_order(t, order) if level in follows else t.is_contiguous() for t, level in state)
    if not (fits and (is_quantized or layout.has_order(operands.grad, order))):
        return "the gradient or state has other strides than the parameter"
    return None


@functools.cache
def _device_problem(device: torch.device, storage: probe.Storage) -> str | None:
    """Why the device's own kernels cannot serve it, or None if they can."""
    if device.type == "cuda":
        return probe.triton_problem(device, storage)
    if device.type != "cpu":
        return f"there is no kernel for {device.type}"
    from steepest.backends.llvm.target import host  # LLVM is slow to load

    if torch.float16 in (storage.param, storage.grad) and not host().converts_float16:
        return "this CPU has no float16 conversions"
    return None


def warn(name: str, route: Route, warned: set[str]) -> None:
    """Of a slow step, once for each reason."""
    if not route.expected and route.reason not in warned:
        warned.add(route.reason)
        warnings.warn(f"steepest steps {name} with slow, unfused operations, because {route.reason}", stacklevel=2)
    if route.mode is SparseMode.DENSE and route.mode.value not in warned:
        warned.add(route.mode.value)
        warnings.warn(
            f"steepest steps every row of {name}, whose gradient is sparse, because momentum, decay or an average "
            "moves them all. lazy=True is the fast way: it steps only the rows that were looked up",
            stacklevel=2,
        )
