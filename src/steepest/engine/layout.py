"""Questions about where tensors lie in memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


def check_pair(name: str, param: torch.Tensor, role: str, other: torch.Tensor, devices: bool = True) -> None:
    """Raise unless `other` has an element for each of the parameter's."""
    if other.shape != param.shape:
        raise ValueError(f"{name} has shape {tuple(param.shape)}, but its {role} has shape {tuple(other.shape)}")
    if devices and other.device != param.device:
        raise ValueError(f"{name} is on {param.device}, but its {role} is on {other.device}: move one to the other")
    if other.is_complex() != param.is_complex():
        raise TypeError(f"{name} is {param.dtype}, but its {role} is {other.dtype}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are what lies at its address."""
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def is_backed(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's storage is all there. Sharding and offloading free it under a live tensor."""
    end = tensor.storage_offset() * tensor.itemsize + _extent(tensor)
    return bool(tensor.nbytes == 0 or end <= tensor.untyped_storage().nbytes())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def is_expanded(tensor: torch.Tensor) -> bool:
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return not tensor.is_contiguous() and any(stride == 0 and size > 1 for stride, size in dimensions)


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape have each element at the same offset."""
    if a.is_contiguous() and b.is_contiguous():
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlaps(tensors: Iterable[tuple[torch.Tensor, T]]) -> Iterator[tuple[T, T]]:
    """Pairs of labels of dense tensors on one device that share memory. Every such tensor is in some pair."""
    spans = [(tensor.data_ptr(), _extent(tensor), label) for tensor, label in tensors if tensor.nbytes]
    spans.sort(key=lambda span: span[0])
    reach, holder = 0, None
    for start, size, label in spans:
        if holder is not None and start < reach:
            yield holder, label
        if start + size > reach:
            reach, holder = start + size, label
