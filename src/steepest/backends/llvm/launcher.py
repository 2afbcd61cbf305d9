"""Compiles programs for this CPU and runs them over a table."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from steepest.backends import table
from steepest.backends.llvm import emit, team
from steepest.backends.llvm.emit import Job
from steepest.backends.llvm.target import Kernel, host
from steepest.graph import Program

_WORTH_SHARING = 1 << 15  # elements; waking the team takes as long as stepping fewer


@functools.cache
def _step_kernel(program: Program) -> Kernel:
    return Kernel(emit.step(program, host()))


@functools.cache
def _norm_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(emit.norm(dtype, host()))


class _Job:
    """One batch, with the memory that its job points to."""

    def __init__(self, batch: table.Batch) -> None:
        self.program = batch.program
        self.rows, self.owners = table.tabulate(batch.rows, emit.CHUNK)
        self.coefficients = np.empty((len(self.rows), len(batch.program.coefficients)))
        elements = int(self.rows[:, table.SIZE].sum())
        self.parallel = len(self.owners) > 1 and elements > _WORTH_SHARING
        self.words = np.zeros(len(Job), dtype=np.int64)
        self.address = self.words.ctypes.data
        # Threads that took tiny tensors one by one would spend their time fighting over the counter.
        self.words[Job.CLAIM] = max(1, len(self.owners) * (_WORTH_SHARING // 2) // max(1, elements))
        self.words[Job.CHUNK_COUNT] = len(self.owners)
        self.words[Job.ROW_COUNT], self.words[Job.ROW_WORDS] = self.rows.shape
        self.words[Job.ROWS] = self.rows.ctypes.data
        self.words[Job.OWNERS] = self.owners.ctypes.data
        self.words[Job.COEFFICIENTS] = self.coefficients.ctypes.data

    @functools.cached_property
    def kernel(self) -> Kernel:
        return _step_kernel(self.program)

    @functools.cached_property
    def norm_kernel(self) -> Kernel:
        return _norm_kernel(self.program.columns[0].dtype)

    def work(self, kernel: Kernel) -> None:
        self.words[0] = 0  # Job.NEXT_CHUNK
        if self.parallel:
            team.run(kernel.worker, self.address)
        else:
            kernel.worker(self.address)


class Launcher(table.Launcher):
    def __init__(self, batches: Sequence[table.Batch], numbers: int, shared: torch.Tensor) -> None:
        super().__init__(batches, numbers, shared)
        self._jobs = [_Job(batch) for batch in batches]
        self._partials = np.empty(sum(len(job.owners) for job in self._jobs))
        head, rows, chunks = self.head.ctypes.data, 0, 0
        for job in self._jobs:
            job.words[Job.NUMBERS] = head
            job.words[Job.MOVING] = head + 8 * (numbers + rows)
            job.words[Job.SHARED] = shared.data_ptr()
            job.words[Job.PARTIALS] = self._partials.ctypes.data + 8 * chunks
            job.words[Job.EARLIER_PARTIALS] = chunks
            rows, chunks = rows + len(job.rows), chunks + len(job.owners)

    def measure(self) -> None:
        for job in self._jobs:
            job.work(job.norm_kernel)
        job.norm_kernel.serial(job.address)

    def run(self) -> None:
        for job in self._jobs:
            job.kernel.serial(job.address)
            job.work(job.kernel)
