"""The threads that run a kernel: torch's own OpenMP team where there is one, else plain threads."""

import concurrent.futures
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from steepest import internals
from steepest.backends.llvm.ir import PTR, VOID, Module
from steepest.interrupts import on_interrupt

T = TypeVar("T")
_ADDRESS = ctypes.c_void_p
_forked = False


Team = Callable[[Any, int, int], None]
"""Calls a native `worker` with its `job` on so many threads, and waits."""


@functools.cache
def _openmp() -> Team | None:
    """That of the runtime that torch is linked to. Its threads still spin after the backward pass."""
    if _forked:  # the team's threads do not exist in the child, and waiting for them would hang
        return None
    # Windows looks for a symbol in one library alone, and not in those that it depends on.
    bundled = [path for path in (Path(torch.__file__).parent / "lib").glob("lib*omp*.dll") if "stubs" not in path.name]
    for library in map(ctypes.CDLL, map(str, [internals.LIBRARY, *bundled])):
        if hasattr(library, "GOMP_parallel"):
            return _gnu(library)
        if hasattr(library, "__kmpc_fork_call"):
            return _kmp(library)
    return None


def _gnu(library: ctypes.CDLL) -> Team:
    parallel = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, ctypes.c_uint, ctypes.c_uint)(("GOMP_parallel", library))
    return lambda worker, job, threads: parallel(worker, job, threads, 0)


def _kmp(library: ctypes.CDLL) -> Team:
    """Intel's and LLVM's own interface. It is variadic, and calls a function of two more arguments."""
    from steepest.backends.llvm.target import MachineCode  # LLVM is slow to load

    module = Module("")
    with module.function("task", PTR, PTR, PTR, PTR) as f:
        f.call_pointer(VOID, *f.args[2:])
    task = MachineCode(str(module)).function("task", ctypes.CFUNCTYPE(None))
    place = _Place(flags=2, source=b";unknown;steepest;0;0;;")
    thread, push, fork = (library[f"__kmpc_{name}"] for name in ("global_thread_num", "push_num_threads", "fork_call"))
    fork.argtypes = _ADDRESS, ctypes.c_int, _ADDRESS  # the fixed ones

    def run(worker: Any, job: int, threads: int) -> None:
        push(ctypes.byref(place), thread(ctypes.byref(place)), threads)
        fork(ctypes.byref(place), 2, task, worker, _ADDRESS(job))

    return run


class _Place(ctypes.Structure):
    """That interface's `ident_t`."""

    _fields_ = (("_1", ctypes.c_int), ("flags", ctypes.c_int), ("_2", ctypes.c_int * 2), ("source", ctypes.c_char_p))


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="steepest")


def _after_fork() -> None:
    global _forked
    _forked = True
    _openmp.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(worker: Any, job: int) -> None:
    """Call the native `worker(job)` on `torch.get_num_threads()` threads, and wait for all of them."""
    threads = torch.get_num_threads()
    if threads == 1:
        worker(job)
    elif (parallel := _openmp()) is not None:
        parallel(worker, job, threads)
    else:
        _run_on_pool(functools.partial(worker, job), threads - 1)


def _run_on_pool(work: Callable[[], None], helpers: int) -> None:
    """`work` takes chunks until none is left, so a further call is harmless, but only until the job is used again."""
    seats = [threading.RLock() for _ in range(helpers)]

    def assist(seat: Any) -> None:
        if seat.acquire(blocking=False):
            try:
                work()
            finally:
                seat.release()

    def finish() -> None:
        work()
        for seat in seats:
            seat.acquire()  # waits for a helper at work, and shuts out one that has not begun

    with on_interrupt(finish):
        for seat in seats:
            _pool().submit(assist, seat)
        finish()


def fork_safe(work: Callable[..., T], *args: object) -> T:
    """Call `work`, in a forked child on a new thread: there torch's parallel operations hang on the old one."""
    return _pool().submit(work, *args).result() if _forked else work(*args)
