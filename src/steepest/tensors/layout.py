"""Questions about where tensors lie in memory."""

from collections.abc import Sequence

import numpy as np
import torch

from steepest import internals

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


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
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_conj() or tensor.is_neg() or internals.is_zero_tensor(tensor))
        and not internals.is_wrapped(tensor)
        and not internals.is_functional(tensor)
    )


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is real, and can be one of a list in a foreach operation."""
    is_dense_type = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return is_dense_type and not (tensor.is_complex() or internals.is_wrapped(tensor))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_addressable(tensor: torch.Tensor) -> bool:
    """On other devices, `data_ptr()` need not be an address."""
    return (tensor.is_cpu or tensor.is_cuda) and is_plain(tensor)


def is_backed(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's storage is all there. Sharding and offloading free it under a live tensor."""
    # Asking for the address also gives a copy-on-write tensor its own memory, which a kernel may write to.
    return not tensor.nbytes or (fits_its_storage(tensor) and bool(tensor.data_ptr()))


def fits_its_storage(tensor: torch.Tensor) -> bool:
    size = tensor.nbytes if tensor.is_contiguous() else extent(tensor)
    end = size + offset * tensor.itemsize if size and (offset := tensor.storage_offset()) else size
    return bool(end <= tensor.untyped_storage().nbytes())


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
    if tensor.is_contiguous():
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape have each element at the same offset."""
    if a.is_contiguous() and b.is_contiguous():
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its dimensions, the one with the longest stride first."""
    dims = range(tensor.ndim)
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True))


def runs(tensor: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """The lengths and strides of the fewest dimensions that give its elements in row-major order, the last first."""
    found: list[tuple[int, int]] = []
    for length, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if found and stride == found[-1][0] * found[-1][1]:
            found[-1] = found[-1][0] * length, found[-1][1]
        elif length > 1:
            found.append((length, stride))
    return tuple(found)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order) if shape else ():
        strides[dim], stride = stride, stride * max(1, shape[dim])
    return tuple(strides)


def has_order(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether it is dense, with its dimensions in that order."""
    return not tensor.ndim or tensor.permute(tuple(order)).is_contiguous()


def in_order(tensor: torch.Tensor, order: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A dense copy."""
    strides = dense_strides(tensor.shape, order)
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device).copy_(tensor)


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def copy_like(param: torch.Tensor, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy of `tensor` in the layout of `param`, and by default in its own dtype."""
    return torch.empty_like(param, dtype=dtype or tensor.dtype).copy_(tensor)


def overlaps(addresses: np.ndarray, extents: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that hold spans of memory which meet. Every such row is in some pair. An address of 0 is none."""
    starts, ends = addresses.flatten(), (addresses + extents).ravel()
    starts.sort()
    ends.sort()
    if not np.count_nonzero(starts[1:] < ends[:-1]):  # the usual answer, in a few calls
        return []
    rows, buffers = np.logical_and(addresses, extents).nonzero()
    starts = addresses[rows, buffers]
    order = starts.argsort(kind="stable")
    rows, starts, ends = rows[order], starts[order], (starts + extents[rows, buffers])[order]
    reach = np.maximum.accumulate(ends)
    (late,) = (starts[1:] < reach[:-1]).nonzero()
    return list(zip(rows[reach.searchsorted(reach[late])].tolist(), rows[late + 1].tolist(), strict=True))


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Its address and extent, for `overlaps`. Where there are no addresses, a storage gets some above the real ones."""
    if is_addressable(tensor):
        return tensor.data_ptr(), extent(tensor)
    if not is_plain(tensor):
        return 0, 0
    start = (1 << 62) + (internals.storage_id(tensor) // 16 % 2**25 << 36)
    return start + int(tensor.storage_offset()) * tensor.itemsize, extent(tensor)


def first_position(positions: Sequence[Sequence[int]], whole: Sequence[int]) -> int:
    """In row-major order, of the first element of a part that has these `positions` along each dimension."""
    strides = dense_strides(whole, range(len(whole)))
    return sum([own[0] * stride for own, stride in zip(positions, strides, strict=True) if own])
