"""Compiles programs for this CPU and runs them over a table."""

import array
import functools
import operator
from collections.abc import Sequence

import numpy as np
import torch

from steepest.backends import table
from steepest.backends.llvm import emit, team
from steepest.backends.llvm.emit import Job
from steepest.backends.llvm.target import Kernel, host
from steepest.backends.table import address_of
from steepest.graph import Program

_WORTH_SHARING = 1 << 15  # elements; waking the team takes as long as stepping fewer
_IN_ORDER = operator.itemgetter(*Job)


@functools.cache
def _step_kernel(program: Program) -> Kernel:
    return Kernel(emit.step(program, host()))


@functools.cache
def _norm_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(emit.norm(dtype, host()))


class _Job:
    """One batch, with the memory that its job points to. `shared_words` are those that the launcher decides."""

    def __init__(
        self, program: Program, rows: np.ndarray, chunk_rows: np.ndarray, shared_words: dict[Job, int]
    ) -> None:
        self.program, self.rows, self.chunk_rows = program, rows, chunk_rows
        self.coefficients = np.empty((len(rows), len(program.coefficients)))
        elements = sum(rows[:, table.SIZE].tolist())
        self.parallel = len(chunk_rows) > 1 and elements > _WORTH_SHARING
        words = shared_words | {
            Job.NEXT_CHUNK: 0,
            # Threads that took tiny tensors one by one would spend their time fighting over the counter.
            Job.CLAIM: max(1, len(chunk_rows) * (_WORTH_SHARING // 2) // max(1, elements)),
            Job.CHUNK_COUNT: len(chunk_rows),
            Job.ROW_COUNT: len(rows),
            Job.ROW_WORDS: rows.shape[1],
            Job.ROWS: address_of(rows),
            Job.CHUNK_ROWS: address_of(chunk_rows),
            Job.COEFFICIENTS: address_of(self.coefficients),
        }
        self.words = array.array("q", _IN_ORDER(words))
        self.address = self.words.buffer_info()[0]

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
        tables = [table.chunked(batch.rows, emit.CHUNK) for batch in batches]
        self._partials = np.empty(sum([len(chunk_rows) for _, chunk_rows in tables]))
        self._jobs = []
        head, partials, rows_before, chunks_before = address_of(self.head), address_of(self._partials), 0, 0
        for batch, (rows, chunk_rows) in zip(batches, tables, strict=True):
            words = {
                Job.NUMBERS: head,
                Job.GRADS: head + 8 * (numbers + rows_before),
                Job.SHARED: shared.data_ptr(),
                Job.PARTIALS: partials + 8 * chunks_before,
                Job.EARLIER_PARTIALS: chunks_before,
            }
            self._jobs.append(_Job(batch.program, rows, chunk_rows, words))
            rows_before, chunks_before = rows_before + len(rows), chunks_before + len(chunk_rows)

    def measure(self) -> None:
        for job in self._jobs:
            job.work(job.norm_kernel)
        job.norm_kernel.serial(job.address)

    def run(self) -> None:
        for job in self._jobs:
            job.kernel.serial(job.address)
            job.work(job.kernel)
