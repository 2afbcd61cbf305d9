"""A sparse gradient's indices, checked and in order: a radix sort, in one native call."""

import array
import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch

from steepest.backends.llvm.ir import I64, PTR, Function, Module, Type, Val, constant
from steepest.backends.llvm.target import MachineCode

_WIDEST_DIGIT = 11  # bits, whose counts stay in the first cache
_COUNT, _DIMS, _DIM_STRIDE, _STRIDE, _PASSES, _DIGIT, _IS_OUTSIDE, _LENGTHS = range(8)  # the words of a job


def keys_and_order(
    indices: torch.Tensor, lengths: Sequence[int], memory: list[torch.Tensor] | None = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """As `SparseRows` has them. None if an index is outside `lengths`.

    Args:
        memory: Is kept for the next call with as many lookups. Making it takes longer than stepping a few rows.
    """
    count = indices.size(1)
    job = _job(count, indices.stride(), tuple(lengths))[:]
    memory = [] if memory is None else memory
    if not memory or memory[0].numel() != count:
        memory[:] = indices.new_empty((4, count)).unbind()[:2]  # each pass reads one pair and writes the other
    keys, order = memory
    _kernel()(job.buffer_info()[0], indices.data_ptr(), keys.data_ptr())
    return None if job[_IS_OUTSIDE] else (keys, order)


@functools.lru_cache(256)
def _job(count: int, strides: tuple[int, ...], lengths: tuple[int, ...]) -> "array.array[int]":
    bits = math.prod(lengths).bit_length()
    passes = -(-bits // min(_WIDEST_DIGIT, max(4, count.bit_length())))
    return array.array("q", (count, len(lengths), *strides, passes, -(-bits // passes), False, *lengths))


@functools.cache
def _kernel() -> Callable[..., None]:
    module = Module("")
    with module.function("sort", PTR, PTR, PTR) as f:
        job, _, memory = f.args
        count, passes, digit = (f.load(I64, job, word) for word in (_COUNT, _PASSES, _DIGIT))

        def pair(done: Val | int) -> Val:
            """Where they are after so many passes. After the last, that is the start of the memory."""
            is_second = f.binary("and", f.binary("sub", passes, done), 1)
            return f.at(memory, "i64", f.binary("mul", is_second, f.binary("shl", count, 1)))

        _flatten(f, pair(0), count)
        with f.loop(0, passes) as done:
            _pass(f, pair(done), pair(f.binary("add", done, 1)), count, f.binary("mul", done, digit), digit)
    return MachineCode(str(module)).function("sort", ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3))


def _flatten(f: Function, keys: Val, count: Val) -> None:
    job, indices, _ = f.args
    dims, dim_stride, stride = (f.load(I64, job, word) for word in (_DIMS, _DIM_STRIDE, _STRIDE))
    with f.loop(0, count) as lookup:
        key, own = f.variable(constant(I64, 0)), f.at(indices, "i64", f.binary("mul", lookup, stride))
        with f.loop(0, dims) as dim:
            index = f.load(I64, own, f.binary("mul", dim, dim_stride))
            length = f.load(I64, f.at(job, "i64", _LENGTHS), dim)
            with f.when(f.binary("icmp uge", index, length)):  # as a negative one is
                f.store(constant(I64, True), job, _IS_OUTSIDE)
            f.store(f.binary("add", f.binary("mul", f.load(I64, key), length), index), key)
        f.store(f.load(I64, key), keys, lookup)
        f.store(lookup, keys, f.binary("add", lookup, count))


def _pass(f: Function, source: Val, target: Val, count: Val, shift: Val, digit: Val) -> None:
    """A stable sort by one digit."""
    places, values = f.local(Type("i64", 1 << _WIDEST_DIGIT)), f.binary("shl", constant(I64, 1), digit)

    def take_place(lookup: Val) -> Val:
        value = f.binary("and", f.binary("lshr", f.load(I64, source, lookup), shift), f.binary("sub", values, 1))
        place = f.load(I64, places, value)
        f.store(f.binary("add", place, 1), places, value)
        return place

    with f.loop(0, values) as value:
        f.store(constant(I64, 0), places, value)
    with f.loop(0, count) as lookup:
        take_place(lookup)
    taken = f.variable(constant(I64, 0))
    with f.loop(0, values) as value:
        first = f.load(I64, taken)
        f.store(f.binary("add", first, f.load(I64, places, value)), taken)
        f.store(first, places, value)
    with f.loop(0, count) as lookup:
        place = take_place(lookup)
        for offset in 0, count:
            f.store(f.load(I64, source, f.binary("add", lookup, offset)), target, f.binary("add", place, offset))
