"""Runs functions on real ranks over gloo. Each set of ranks starts once, and serves until a function fails."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120  # seconds for one function
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_SLOW_IMPORTS = ["steepest", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
_pools = {}


def _serve(rank, size, store, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "steepest")
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    while True:
        module, name, args, kwargs = pipe.recv()
        try:
            torch.manual_seed(rank)
            inspect.unwrap(getattr(importlib.import_module(module), name))(*args, **kwargs)
            pipe.send(None)
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send(f"rank {rank} of {size}:\n{traceback.format_exc()}")


class _Pool:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, f"{self._folder.name}/store", theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, job):
        for pipe in self._pipes:
            pipe.send(job)
        waiting, deadline = list(self._pipes), time.monotonic() + TIMEOUT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"ranks {list(map(self._pipes.index, waiting))} did not finish in {TIMEOUT} s")
            for pipe in ready:
                waiting.remove(pipe)
                if failure := pipe.recv():
                    pytest.fail(failure, pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run(size, function, /, *args, **kwargs):
    """Call a module's function on each of `size` ranks, whose generators are seeded differently."""
    if size not in _pools:
        _pools[size] = _Pool(size)
    try:
        _pools[size].run((function.__module__, function.__name__, args, kwargs))
    except BaseException:  # the other ranks may be waiting in a collective
        _pools.pop(size).close()
        raise


def on_ranks(size):
    """Make a test run its body on each of `size` ranks."""
    return lambda body: functools.wraps(body)(lambda **kwargs: run(size, body, **kwargs))


def close():
    while _pools:
        _pools.popitem()[1].close()
