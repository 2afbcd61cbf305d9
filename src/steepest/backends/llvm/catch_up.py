"""Moves the average of a table's looked-up rows towards their weights, by the time since each last moved."""

import ctypes
import functools
from collections.abc import Callable

import torch

from steepest.backends.llvm import arithmetic, axes, body, job
from steepest.backends.llvm.arithmetic import STORAGE
from steepest.backends.llvm.ir import F64, I64, PTR, Type, Val, constant
from steepest.backends.llvm.target import MachineCode, host

_AHEAD = 6  # rows. The processor cannot guess which comes next
_PREFETCHED = 128  # elements of a row at most, after which it can


def run(average: torch.Tensor, weights: torch.Tensor, times: torch.Tensor, rows: torch.Tensor, now: float) -> None:
    """All are contiguous. The times are float64, and the rows are int64 and within the table. They may repeat."""
    addresses = map(torch.Tensor.data_ptr, (average, weights, times, rows))
    _kernel(average.dtype, weights.dtype)(*addresses, rows.numel(), weights.numel() // times.numel(), now)


@functools.cache
def _kernel(wide: torch.dtype, dtype: torch.dtype) -> Callable[..., None]:
    module = job.module_for(host())
    with module.function("catch_up", PTR, PTR, PTR, PTR, I64, I64, F64) as f:
        average, weights, times, rows, count, width, now = f.args
        tables = (wide, average), (dtype, weights)
        with f.loop(0, count) as lookup:
            later = f.load(I64, rows, f.minimum(f.binary("add", lookup, _AHEAD), f.binary("sub", count, 1)))
            body.prefetch_line(f, f.at(times, "double", later))
            for own, table in tables:
                length = f.binary("mul", f.minimum(width, constant(I64, _PREFETCHED)), own.itemsize)
                with f.loop(0, length, body.CACHE_LINE) as line:
                    body.prefetch_line(f, f.at(arithmetic.at(f, own, table, f.binary("mul", later, width)), "i8", line))
            row = f.load(I64, rows, lookup)
            with f.when(f.binary("fcmp olt", time := f.load(F64, times, row), now)):
                kept = f.external(F64, "exp", f.binary("fsub", time, now))
                share = f.binary("fsub", constant(F64, 1.0), kept)
                share = share if wide == torch.float64 else arithmetic.resize(f, share, "float")

                def move(index: Val, lanes: int) -> None:
                    floats = Type(STORAGE[wide], lanes)
                    old, new = (arithmetic.load(f, own, table, index, floats) for own, table in tables)
                    change = f.binary("fmul", f.splat(share, lanes), f.binary("fsub", new, old))
                    f.store(f.binary("fadd", old, change), average, index)

                start = f.binary("mul", row, width)
                axes.each_vector(f, start, f.binary("add", start, width), move)
                f.store(now, times, row)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int64, ctypes.c_double)
    return MachineCode(str(module)).function("catch_up", signature)
