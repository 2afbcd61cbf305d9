"""Where this build of torch keeps a tensor's shape, type and address in memory.

None of that is promised, so nothing here is assumed: each place is found by searching a sample for a known value.
"""

import ctypes
from typing import NamedTuple

import torch

INLINE_DIMS = 5  # c10::SizesAndStrides holds so many sizes, then as many strides. With more it points to them
DTYPE_AND_DEVICE = 2**40 - 1  # the five bytes of that word which are not flags
_MOST_WORDS = 32


class Fields(NamedTuple):
    """Indices of 64-bit words."""

    python_type: int  # in the Python object
    impl: int
    storage: int  # in the TensorImpl
    ndim: int
    offset: int
    dtype_and_device: int
    dispatch_keys: int
    data: int  # in the StorageImpl
    deleter: int
    nbytes: int


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _find(address: int, value: int, start: int = 0) -> int:
    for index in range(start, _MOST_WORDS):
        if _word(address, index) == value:
            return index
    raise LookupError("torch lays a tensor out in an unknown way")


def find() -> Fields:
    """Raises `LookupError` where a value is not found."""
    whole = torch.empty(1009, dtype=torch.float32, device="cpu")
    sample, storage = whole.as_strided((11, 13), (29, 2), 17), whole.untyped_storage()
    impl = sample._cdata
    sizes = _find(impl, 11)
    offset = _find(impl, 17, sizes + 2 * INLINE_DIMS)
    data = _find(storage._cdata, whole.data_ptr())
    fields = Fields(
        python_type=_find(id(sample), id(torch.Tensor)),
        impl=_find(id(sample), impl),
        storage=_find(impl, storage._cdata),
        ndim=sizes - 1,
        offset=offset,
        dtype_and_device=_find(impl, 11 * 13, offset) + 1,
        dispatch_keys=_find(impl, torch._C._dispatch_keys(sample).raw_repr(), offset),
        data=data,
        # The address is followed by its owner: the address again and a deleter, in either order.
        deleter=data + 1 + (_word(storage._cdata, data + 1) == whole.data_ptr()),
        nbytes=_find(storage._cdata, storage.nbytes(), data),
    )
    shape = [_word(impl, sizes + index) for index in (-1, 1, INLINE_DIMS, INLINE_DIMS + 1)]
    device = (_word(impl, fields.dtype_and_device) & DTYPE_AND_DEVICE) >> 16
    if shape != [2, 13, 29, 2] or device != 0x01FF00:  # present, with the index -1, on the CPU
        raise LookupError("torch lays a tensor's shape or device out in an unknown way")
    return fields
