"""The torch back end: the step as tensor operations, for whatever the kernels cannot take."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch

from steepest import ops
from steepest.trace import bits
from steepest.trace.graph import Value, takes_at_once, widest_float

Tensors: TypeAlias = Mapping[str, torch.Tensor]
Formula: TypeAlias = Callable[[Mapping[str, Value]], tuple[Mapping[str, Value], Value]]
"""From named values to the new values of some of them, and the condition to keep the old ones (or None)."""
_SHRUNK_AT_A_TIME = 1 << 23  # elements
_SHRINK = 2.0**-80  # after which 2**32 squares of float32 have a finite sum


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is real, and can be one of a list in a `torch._foreach` operation."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The L2 norm of all the elements, on the first tensor's device. Float32 squares do not overflow it."""
    return total_norm(tensor_norms(tensors))


def total_norm(norms: Sequence[torch.Tensor]) -> torch.Tensor:
    """The same, from each one's own."""
    if not norms:
        return torch.zeros((), dtype=torch.float64)
    return tensor_norm(torch.stack([moved(each, norms[0].device) for each in norms]))


def tensor_norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each one's own, in a few operations for all the ordinary ones."""
    alike, is_recorded = defaultdict(list), torch.is_grad_enabled() or torch.compiler.is_compiling()
    for index, tensor in enumerate(() if is_recorded else tensors):
        if is_ordinary(tensor):
            alike[tensor.device, tensor.dtype].append(index)
    found: dict[int, torch.Tensor] = {}
    for indices in alike.values():
        found.update(zip(indices, _norms([tensors[index] for index in indices]), strict=True))
    return [found[index] if index in found else tensor_norm(tensor) for index, tensor in enumerate(tensors)]


def _norms(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Of one device and dtype. Without float64, a norm that overflows is taken from a shrunk copy."""
    norms = torch._foreach_norm(tensors, 2, dtype := widest_float(tensors[0].device))
    if dtype == torch.float64 or tensors[0].dtype == torch.float16:
        return norms
    shrunk, ends = list[torch.Tensor](), itertools.accumulate(tensor.numel() for tensor in tensors)
    for _, run in itertools.groupby(zip(tensors, ends, strict=True), lambda pair: pair[1] // _SHRUNK_AT_A_TIME):
        shrunk += torch._foreach_norm(torch._foreach_mul([tensor for tensor, _ in run], _SHRINK), 2, dtype)
    plain = torch.stack(norms)
    return torch.where(plain == math.inf, torch.stack(shrunk) / _SHRINK, plain).unbind()


def tensor_norm(tensor: torch.Tensor) -> torch.Tensor:
    tensor = as_real(tensor.coalesce().values() if tensor.is_sparse else tensor)
    dtype = widest_float(tensor.device)
    if dtype != torch.float64 and tensor.numel():
        peak = tensor.detach().abs().amax().to(dtype).clamp(min=1e-30)
        result: torch.Tensor = peak * ops.sqrt((tensor.to(dtype) / peak).square().sum())
    elif torch.is_grad_enabled():
        result = ops.sqrt(tensor.to(dtype).square().sum())  # has a second derivative at 0
    else:
        result = torch.linalg.vector_norm(tensor, dtype=dtype)
    return result


def moved(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`scalar` as a coefficient on `device`. Only a move to the CPU waits."""
    dtype = widest_float(device)
    if scalar.device.type == "cpu":
        if device.type != "cpu" and _can_be_read(scalar):  # a CUDA graph takes no copy from ordinary memory
            return torch.full((), scalar.item(), dtype=dtype, device=device)
        return scalar.to(dtype).to(device, non_blocking=takes_at_once(device))
    return scalar.to(device).to(dtype)


def _can_be_read(scalar: torch.Tensor) -> bool:
    is_recorded = torch.compiler.is_compiling() or (scalar.requires_grad and torch.is_grad_enabled())
    return not (is_recorded or scalar.ndim) and is_ordinary(scalar)


def loaded(tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int] | None) -> torch.Tensor:
    """As a kernel whose arithmetic is in `dtype` reads it, beside elements of `shape`. None: it is a scalar."""
    if shape is None:
        return tensor.reshape(()).to(widest_float(tensor.device))
    if tensor.dtype == torch.uint8:
        return bits.unpacked(tensor, shape)
    real = as_real(tensor)
    return real.to(dtype if real.is_floating_point() else torch.int32)


def stored(value: Value, old: torch.Tensor, skip: Value) -> torch.Tensor:
    """As in a kernel: a float is rounded to nearest, and of an integer the low bits are kept."""
    if not isinstance(value, torch.Tensor):
        value = torch.full_like(old, value)
    if value.dtype == torch.int32 and old.is_floating_point():
        value = value.to(torch.int16).view(old.dtype)
    if old.dtype == torch.uint8:
        value = bits.packed(value).view(old.shape)
    if value.shape != old.shape:
        value = (value.reshape(()) if value.numel() == 1 else value).expand(old.shape).clone()
    value = torch.Tensor.to(value, old.device, old.dtype, non_blocking=takes_at_once(old.device))
    return value if skip is None else torch.where(skip, old, value)


def evaluate(formula: Formula, elements: Tensors, scalars: Tensors, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The new tensors, each in the dtype of the one that it replaces. `dtype` is that of the arithmetic.

    The first of `elements` has the parameter's shape.
    """
    shape = next(iter(elements.values())).shape
    inputs = {name: loaded(tensor, dtype, shape) for name, tensor in elements.items()}
    inputs.update({name: loaded(tensor, dtype, None) for name, tensor in scalars.items()})
    new, skip = formula(inputs)
    results = {}
    for name, value in new.items():
        old = elements[name] if name in elements else scalars[name]
        value = stored(value, as_real(old), skip)
        results[name] = torch.view_as_complex(value.contiguous()) if old.is_complex() else value
    return results


def run(formula: Formula, elements: Tensors, scalars: Tensors, dtype: torch.dtype) -> None:
    """`evaluate`, in place."""
    targets = {**elements, **scalars}
    if torch.is_grad_enabled():  # the backward pass needs the values that are about to be overwritten
        elements, scalars = ({name: tensor.clone() for name, tensor in part.items()} for part in (elements, scalars))
    store(targets, evaluate(formula, elements, scalars, dtype))


def store(targets: Tensors, values: Tensors) -> None:
    # A rule may hand an input on unchanged, as another slot's value: copy it before it is overwritten.
    inputs = set(map(id, targets.values()))
    sources = [value.clone() if id(value) in inputs or value._is_view() else value for value in values.values()]
    if torch.is_grad_enabled():
        for name, source in zip(values, sources, strict=True):
            targets[name].copy_(source)
    else:  # in one call, which Ctrl-C cannot split
        torch._foreach_copy_([targets[name] for name in values], sources)
