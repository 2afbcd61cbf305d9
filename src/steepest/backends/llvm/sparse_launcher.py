"""Steps one table's looked-up rows on this CPU."""

import array
import functools
import struct
from collections.abc import Sequence

import numpy as np
import torch

from steepest.backends import sparse_rows, table
from steepest.backends.llvm import sparse
from steepest.backends.llvm.job import JobField
from steepest.backends.llvm.launcher import WORTH_SHARING, Kernels
from steepest.backends.llvm.phases import Phase, Phases
from steepest.backends.llvm.sparse import SparseField
from steepest.backends.llvm.target import host
from steepest.backends.table import address_of
from steepest.trace.passes import Pass, kept_with_pass

_CHUNK = 1 << 13  # elements
_NARROWEST = 64  # a narrower row costs about as much as one of this width
_JOB_WORDS, _pack_lookups = len(JobField), struct.Struct(f"{len(SparseField)}q").pack_into


@kept_with_pass
def _step_kernels(pass_: Pass) -> Kernels:
    return Kernels(sparse.step(pass_, host()), "prologue", "chunks")


@functools.cache
def _norm_kernels(dtype: torch.dtype) -> Kernels:
    return Kernels(sparse.squares(dtype, host()), "chunks", "root")


class Launcher(sparse_rows.Launcher):
    def __init__(self, batches: Sequence[table.Batch], hyperparameters: int, shared: torch.Tensor) -> None:
        super().__init__(batches, hyperparameters, shared)
        self._pass, self._records = batches[0].launches[0]
        self._coefficients = np.empty(len(self._pass.coefficients))
        self._words = words = array.array("q", bytes(8 * (len(JobField) + len(SparseField))))
        words[JobField.RECORDS] = address_of(self._records)
        words[JobField.COEFFICIENTS] = address_of(self._coefficients)
        words[JobField.HYPERPARAMETERS], words[JobField.GRADS] = address_of(self.head), address_of(self.grads)
        words[JobField.SHARED], words[JobField.NORMS] = shared.data_ptr(), self._norms_of(0)
        self._job, self._chunks = words.buffer_info()[0], 0
        self._step: tuple[int, Phases] | None = None  # after its number of chunks

    def take(self, words: tuple[int, ...]) -> None:
        in_chunk = _CHUNK // max(words[-1], _NARROWEST) or 1
        _pack_lookups(self._words, 8 * _JOB_WORDS, *words, in_chunk)
        self._chunks = -(-words[-2] // in_chunk)

    def bind_norm(self) -> table.Action:
        return self._measure

    def bind(self, batch: int, start: int, stop: int) -> table.Action:
        return self._run

    def _measure(self, ticket: object) -> None:
        squares, root = _norm_kernels(self._pass.buffers[sparse_rows.TABLE].dtype).addresses
        partials = self._partials = np.empty(1 + self._chunks)
        self._chunks_in_records = np.array([len(partials)])
        partials[-1], self._words[JobField.PARTIALS] = 0, address_of(partials)  # so the root is taken even of no chunk
        self._phases(self._over_chunks(squares), Phase(root, self._job, 0, len(partials), len(partials))).run(ticket)

    def _run(self, ticket: object) -> None:
        if self._step is None or self._step[0] != self._chunks:  # most loops look up as many on every step
            prologue, chunks = _step_kernels(self._pass).addresses
            self._step = self._chunks, self._phases(Phase(prologue, self._job, 0, 1, 1), self._over_chunks(chunks))
        self._step[1].run(ticket)

    def _over_chunks(self, kernel: int) -> Phase:
        return Phase(kernel, self._job, 0, self._chunks, 1)

    def _phases(self, *phases: Phase) -> Phases:
        return Phases(phases, self._chunks * _CHUNK > WORTH_SHARING)
