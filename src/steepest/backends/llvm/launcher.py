"""Compiles passes for this CPU and runs them over a table."""

import array
import functools
import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from steepest.backends import table
from steepest.backends.llvm import axes, emit, job, norm
from steepest.backends.llvm.job import CHUNK, JobField
from steepest.backends.llvm.phases import Phase, Phases
from steepest.backends.llvm.pieces import PIECE
from steepest.backends.llvm.target import MachineCode, host
from steepest.backends.table import address_of
from steepest.trace.graph import Buffer, Level
from steepest.trace.passes import Pass, kept_with_pass

WORTH_SHARING = 1 << 15  # elements; waking the team takes as long as stepping fewer
_IN_ORDER = operator.itemgetter(*JobField)
_RECORDS_AT_A_TIME = 64
_LINES_IN_CHUNK = 32  # at least, so that a chunk's sums of columns are small beside it
_compiled = weakref.WeakValueDictionary[str, MachineCode]()


class Kernels:
    """Equal passes have equal IR, and share their machine code for as long as one of them lives."""

    def __init__(self, ir: str, *names: str) -> None:
        self._code = _compiled.get(ir) or _compiled.setdefault(ir, MachineCode(ir))
        self.addresses = [self._code.address(name) for name in names]


@kept_with_pass
def _step_kernels(pass_: Pass) -> Kernels:
    return Kernels(emit.step(pass_, host()), "prologue", "chunks", "fold")


@functools.cache
def _norm_kernels(dtype: torch.dtype) -> Kernels:
    return Kernels(norm.kernels(dtype, host()), "chunks", "root")


def _with_carries(launch: table.Launch, runs: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The records of a pass that reduces, with their last two fields; and the memory of their carries."""
    pass_, records = launch
    words, levels = table.fields_of(pass_).axes, [each.result.level for each in pass_.reductions]
    ones = np.ones(len(records), int)
    strides = np.array([ones if level is Level.TENSOR else records[:, words[level].stride] for level in levels])
    lengths = np.maximum(CHUNK, -(-_LINES_IN_CHUNK * strides.max(0) // PIECE) * PIECE)
    widths = -(-strides.sum(0) // axes.CARRY_UNIT) * axes.CARRY_UNIT
    offsets, needed = table.packed(widths * (np.maximum(records[:, table.SIZE] - 1, 0) // lengths), runs)
    memory = np.empty(needed + axes.CARRY_UNIT)
    aligned = address_of(memory) + -address_of(memory) % (8 * axes.CARRY_UNIT)
    return np.column_stack((records, lengths, aligned + 8 * offsets)), memory


class _BoundPass:
    """One launch, with the memory that its job points to. `given` has the words that the launcher decides."""

    def __init__(self, launch: table.Launch, runs: Sequence[int], given: dict[JobField, int]) -> None:
        self.pass_, records = launch
        if self.pass_.reductions:
            records, self._carries = _with_carries(launch, runs)
        length = records[:, job.CHUNK_LENGTH] if self.pass_.reductions else CHUNK
        self.records, self.chunk_records = table.chunked(records, length)
        self._coefficients = np.empty((len(records), len(self.pass_.coefficients)))
        self.sizes: list[int] = records[:, table.SIZE].tolist()
        self.gauges = np.zeros((len(self.chunk_records), len(self.pass_.gauges)))
        words = given | {
            JobField.GAUGES: address_of(self.gauges),
            JobField.PARTIALS: 0,
            JobField.RECORD_LENGTH: records.shape[1],
            JobField.RECORDS: address_of(self.records),
            JobField.CHUNK_RECORDS: address_of(self.chunk_records),
            JobField.COEFFICIENTS: address_of(self._coefficients),
        }
        self.words = array.array("q", _IN_ORDER(words))
        self.address = self.words.buffer_info()[0]

    def is_worth_sharing(self) -> bool:
        return len(self.chunk_records) > 1 and sum(self.sizes) > WORTH_SHARING

    def over_chunks(self, kernel: int, start: int, stop: int, backwards: bool) -> Phase:
        first = int(self.records[start, table.FIRST_CHUNK])
        end = int(self.records[stop, table.FIRST_CHUNK]) if stop < len(self.records) else len(self.chunk_records)
        chunks = end - first
        # Threads that took tiny tensors one by one would spend their time fighting over the counter.
        claim = min(_RECORDS_AT_A_TIME, chunks * (WORTH_SHARING // 2) // max(1, sum(self.sizes[start:stop])))
        return Phase(kernel, self.address, first, chunks, max(1, claim), backwards)

    def phases(self, start: int, stop: int, backwards: bool) -> list[Phase]:
        """For the records from `start` to `stop`."""
        prologue, chunks, fold = _step_kernels(self.pass_).addresses
        over_records = self.address, start, stop - start, _RECORDS_AT_A_TIME
        return [
            *([Phase(prologue, *over_records)] if self.pass_.coefficients else []),
            self.over_chunks(chunks, start, stop, backwards),
            *([Phase(fold, *over_records)] if self.pass_.reductions else []),
        ]


class Launcher(table.Launcher):
    run_bytes = 4 << 20

    def __init__(self, batches: Sequence[table.Batch], hyperparameters: int, shared: torch.Tensor) -> None:
        super().__init__(batches, hyperparameters, shared)
        head, self._runs = address_of(self.head), [batch.runs for batch in batches]
        self._jobs = []
        for index, (batch, grads) in enumerate(zip(batches, self.starts, strict=False)):
            given = {JobField.HYPERPARAMETERS: head, JobField.GRADS: head + 8 * grads}
            given |= {JobField.SHARED: shared.data_ptr(), JobField.NORMS: self._norms_of(index)}
            self._jobs.append([_BoundPass(launch, batch.runs, given) for launch in batch.launches])
        self._steps: dict[tuple[int, int, int], Phases] = {}

    def bind_norm(self) -> table.Action:
        return self._norm.run

    def bind(self, batch: int, start: int, stop: int) -> table.Action:
        if (batch, start, stop) not in self._steps:
            self._steps[batch, start, stop] = self._step(batch, start, stop)
        return self._steps[batch, start, stop].run

    def gauges(self, batch: int) -> torch.Tensor:
        last = self._jobs[batch][-1]
        return torch.from_numpy(np.add.reduceat(last.gauges, last.records[:, table.FIRST_CHUNK]))

    def readdress(self, batch: int, launch: int, addresses: Mapping[Buffer, Sequence[int]]) -> None:
        own = self._jobs[batch][launch]
        for buffer, new in addresses.items():
            own.records[:, table.fields_of(own.pass_).addresses[buffer]] = new

    def _step(self, batch: int, start: int, stop: int) -> Phases:
        jobs, phases = self._jobs[batch], []
        # Passes over the elements take turns in direction, so that each begins with what is still in the cache.
        turns = [*itertools.accumulate([each.sizes == jobs[-1].sizes for each in jobs])]
        runs = list(itertools.pairwise([*self._runs[batch], len(jobs[-1].records)]))
        for run in reversed(runs) if start else runs:
            for index in range(start, stop):
                phases += jobs[index].phases(*run, backwards=turns[index] % 2 == 0)
        return Phases(phases, any(each.is_worth_sharing() for each in jobs[start:stop]))

    @functools.cached_property
    def _norm(self) -> Phases:
        jobs, phases, chunks = [jobs[-1] for jobs in self._jobs], [], 0
        self._partials = partials = np.empty(sum([len(each.chunk_records) for each in jobs]))
        self._chunks_in_records = np.concatenate([np.bincount(each.chunk_records) for each in jobs])
        for each in jobs:
            squares, root = _norm_kernels(each.pass_.buffers[0].dtype).addresses
            each.words[JobField.PARTIALS] = address_of(partials) + 8 * chunks
            # Backwards: the last gradients to be read are still in the cache when the step starts with them.
            phases.append(each.over_chunks(squares, 0, len(each.records), backwards=True))
            chunks += len(each.chunk_records)
        phases.append(Phase(root, jobs[0].address, 0, chunks, chunks))
        return Phases(phases, any(each.is_worth_sharing() for each in jobs))
