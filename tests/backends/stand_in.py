"""Runs in a process whose CUDA driver is `driver.c`. Tensors stay on the CPU, so a launch's tables can be read."""

import ctypes
import functools
import itertools
import os
import sys
from typing import NamedTuple
from unittest import mock

import torch

import steepest

ARGUMENTS = {
    "squares": 4,
    "norm": 3,
    "prologue": 7,
    "step": 5,
    "fold": 3,
    "axis": 5,
    "fill": 66,
}  # by the end of a kernel's name


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    arguments: list


launches = []


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
def record(name, config, arguments):
    name = name.decode().removeprefix("steepest_")
    values = [arguments[index][0] for index in range(ARGUMENTS[name.rpartition("_")[2]])]
    launches.append(Launch(name, tuple(config[:3]), tuple(config[3:6]), values))


@functools.cache
def library():
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    loaded = ctypes.CDLL("libcuda.so.1")
    ctypes.c_void_p.in_dll(loaded, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in lacks what the launcher never calls
    driver = CudaDriver()
    driver.get_current_device, driver.get_device_capability = lambda: 0, lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    mock.patch("steepest.runtime.routing.check_backend").start()  # which refuses tensors on the CPU
    return loaded


def words(address, count, type_=ctypes.c_int64):
    return list((type_ * count).from_address(address))


def stepped(cls, sizes, dtype=torch.float32, **options):
    """The optimizer and its parameters. `launches` are those of its second step."""
    library()
    params = [torch.zeros(size, dtype=dtype) for size in sizes]
    optimizer = cls(params, lr=0.25, backend="triton", **options)
    for _ in range(2):
        launches.clear()
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.step()
    return optimizer, params


def clipped_step():
    optimizer, params = stepped(steepest.AdamW, [5000, 3, 20_000], max_grad_norm=1.0)
    assert [(each.name, each.grid[0]) for each in launches] == [
        ("squares", 4),
        ("norm", 1),
        ("prologue", 1),
        ("step", 14),
    ]
    assert {(each.grid[1:], each.block) for each in launches} == {((1, 1), (256, 1, 1))}
    squares, norm, prologue, step = (each.arguments for each in launches)
    rows, count, numbers, grads, shared, _, coefficients = prologue
    assert norm == [squares[3], 4, shared]
    assert (count, step[0], squares[2], step[2], step[3]) == (3, rows, grads, grads, coefficients)
    assert words(numbers, 1, ctypes.c_double) == [0.25]
    assert words(grads, 3) == [param.grad.data_ptr() for param in params]
    assert words(step[1], 14, ctypes.c_int32) == [0] * 3 + [1] + [2] * 10
    for index, (param, first_chunk) in enumerate(zip(params, (0, 3, 4), strict=True)):
        addresses = [each.data_ptr() for each in (param, *optimizer.state[param].values())]
        assert words(rows + 64 * index, 8) == [param.numel(), first_chunk, 0, index, *addresses]


def many_tensors():
    stepped(steepest.AdamW, [7] * 300, max_grad_norm=1.0)
    assert [each.grid[0] for each in launches] == [300, 1, 3, 300]
    stepped(steepest.LAMB, [7] * 300)
    assert [each.name for each in launches] == ["prologue", "step", "fold", "prologue", "step"]


def long_columns():
    """An H100 has 132 multiprocessors."""
    stepped(steepest.Adafactor, [(50257, 768)])
    grids = [(each.name, each.grid[0]) for each in launches if each.name.endswith("axis")][:4]
    by_rows, by_columns = 1571 * 2, 24 * 99
    assert grids == [("axis", by_rows), ("fold_axis", by_rows), ("axis", by_columns), ("fold_axis", by_columns)]


def compact_steps():
    spilled, loads = (ctypes.c_int.in_dll(library(), name) for name in ("spilled_bytes", "loads"))
    stepped(steepest.AdamW, [5000], torch.bfloat16, state_dtype=torch.int4)
    assert launches[-1][:3] == ("crowded_step", (3, 1, 1), (512, 1, 1))
    spilled.value, before = 16, loads.value
    stepped(steepest.SGD, [5000], momentum=0.9, state_dtype=torch.int4)
    spilled.value = 0
    assert launches[-1][:3] == ("crowded_step", (3, 1, 1), (256, 1, 1))  # compiled again, without the cap
    assert loads.value - before == 3


def captured_step():
    optimizer, params = stepped(steepest.AdamW, [7] * 100)
    launches.clear()
    with mock.patch("steepest.backends.triton.launcher.is_capturing", return_value=True):
        optimizer.step()
    *fills, prologue, _ = launches
    assert [each.name for each in fills] == ["fill", "fill"]
    assert [each.arguments[0] for each in fills] == [prologue.arguments[2], prologue.arguments[2] + 512]
    sent = [*itertools.chain(*(each.arguments[2 : 2 + each.arguments[1]] for each in fills))]
    assert sent[0] == torch.tensor(0.25, dtype=torch.float64).view(torch.int64)
    assert sent[-100:] == [param.grad.data_ptr() for param in params]
