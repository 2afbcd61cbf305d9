"""The threads that run a kernel: torch's own OpenMP team where there is one, else plain threads."""

import concurrent.futures
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from steepest.interrupts import on_interrupt

T = TypeVar("T")
_forked = False


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel` of the runtime that torch is linked to. Its threads still spin after the backward pass."""
    if _forked:  # the team's threads do not exist in the child, and waiting for them would hang
        return None
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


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
        parallel(worker, job, threads, 0)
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
