"""The tables of the rows that share a procedure, and the memory in which its passes hand values on."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.backends import table
from steepest.binding.geometry import Geometry, strided, with_strides
from steepest.binding.operands import Operands
from steepest.compiler.program import Program
from steepest.trace.graph import Buffer, Level

_WHOLE_BATCH = {"cpu": 1 << 20}  # elements at a time: what stays in the cache, and elsewhere what bounds the memory
_LARGEST_WHOLE_BATCH = 1 << 25


class Row(NamedTuple):
    """What a launcher needs to know of a parameter, beside its addresses."""

    backend: str
    device: torch.device
    bucket: int
    program: Program
    size: int
    geometry: Geometry | None  # None for an elementwise procedure over tensors that lie alike
    group: int
    seed: int

    @staticmethod
    def of(operands: Operands, backend: str, program: Program) -> "Row":
        if dims := strided(operands.param, program.buffers):
            program = with_strides(program, len(dims))
        geometry = None if program.is_elementwise and not dims else Geometry.of(operands, program.buffers)
        where = backend, operands.param.device, operands.bucket
        return Row(*where, program, operands.size(), geometry, operands.group, operands.seed)


def split(program: Program, rows: dict[int, Row], has_replicas: bool) -> Iterator[dict[int, Row]]:
    """One batch, unless whole functions need memory for their arguments: then a few rows of one shape at a time."""
    if not program.calls:
        yield rows
        return
    alike = defaultdict(list)
    for index, row in rows.items():
        alike[row.group, row.geometry].append(index)
    for (_, geometry), indices in alike.items():
        assert geometry is not None
        # The ranks must agree on when each is sent to its owner, whichever back end has it there.
        count = 1 if geometry.is_sharded or has_replicas else at_a_time(geometry.shape, rows[indices[0]].device)
        for start in range(0, len(indices), count):
            yield {index: rows[index] for index in indices[start : start + count]}


def at_a_time(shape: Sequence[int], device: torch.device) -> int:
    """For how many parameters a whole function is called."""
    most = max(1, _WHOLE_BATCH.get(device.type, _LARGEST_WHOLE_BATCH) // max(1, math.prod(shape)))
    return 1 << most.bit_length() - 1 if device.type == "cpu" else most  # so that its threads get equal shares


def elementwise(rows: Mapping[int, Row], addresses: np.ndarray, starts: Sequence[int]) -> table.Batch:
    """`addresses` and `starts` are as for `Launchers`."""
    (one,) = next(iter(rows.values())).program.passes
    heads = [(row.size, 0, starts[row.group], row.seed) for row in rows.values()]
    own = addresses.take(list(rows), 0)[:, : len(one.pass_.buffers) - 1]
    dims = [[np.ravel(row.geometry.dims) for row in rows.values() if row.geometry]] if one.pass_.dims else []
    return table.Batch([table.Launch(one.pass_, np.concatenate((heads, own, *dims), axis=1, dtype=np.int64))])


class Scratch:
    """The sums and the kept values of a batch, and its tables, which point to them.

    Args:
        run_bytes: As a launcher's. Where no row has to wait, each run has the same memory in turn.
    """

    def __init__(
        self, rows: Mapping[int, Row], addresses: np.ndarray, starts: Sequence[int], run_bytes: int | None
    ) -> None:
        first = next(iter(rows.values()))
        self.program, self.indices, self.group = first.program, list(rows), first.group
        self.geometries = [row.geometry for row in rows.values() if row.geometry]
        self.must_stop = self.program.must_stop(any(geometry.is_sharded for geometry in self.geometries))
        distinct = {geometry: index for index, geometry in enumerate(dict.fromkeys(self.geometries))}
        kinds = [distinct[geometry] for geometry in self.geometries]

        buffers = [*(each.buffer for each in self.program.sums), *self.program.kept]
        sizes = np.array([[_words(geometry, buffer) for buffer in buffers] for geometry in distinct], np.int64)[kinds]
        runs = _runs(rows.values(), self.program, run_bytes)
        offsets, needed = table.packed(sizes.sum(1), (0,) if self.must_stop else runs)
        self.memory = torch.empty(needed, dtype=torch.float64, device=first.device)
        self._offsets = dict(
            zip([buffer.name for buffer in buffers], offsets + (sizes.cumsum(1) - sizes).T, strict=True)
        )

        found = {name: self.memory.data_ptr() + 8 * offsets for name, offsets in self._offsets.items()}
        own = addresses.take(self.indices, 0).T
        found |= dict(zip([buffer.name for buffer in self.program.buffers[1:]], own, strict=False))
        heads, launches = [(starts[row.group], row.seed) for row in rows.values()], []
        for one in self.program.passes:
            words = np.array([geometry.words(one) for geometry in distinct], np.int64)[kinds]
            words[:, [table.HYPERPARAMETERS, table.SEED]] = heads
            for buffer, word in table.fields_of(one.pass_).addresses.items():
                words[:, word] = found.get(buffer.name, 0)  # a whole function's are given on each step
            launches.append(table.Launch(one.pass_, words))
        self.batch = table.Batch(launches, runs)

    def positions(self, row: int, buffer: Buffer) -> np.ndarray:
        """In `memory`, of a float64 column's values for the batch's `row`, in row-major order."""
        geometry, level = self.geometries[row], buffer.level
        offsets = np.arange(geometry.size(level)) + self._offsets[buffer.name][row]
        strides = [offsets.itemsize * stride for stride in geometry.strides(level)]
        return np.lib.stride_tricks.as_strided(offsets, level.shape(geometry.shape), strides).flatten()


def _words(geometry: Geometry, buffer: Buffer) -> int:
    return -(-geometry.size(buffer.level) * buffer.dtype.itemsize // 8)


def _runs(rows: Iterable[Row], program: Program, run_bytes: int | None) -> list[int]:
    """The first row of each."""
    if run_bytes is None:
        return [0]
    element_bytes = sum(buffer.dtype.itemsize for buffer in program.buffers if buffer.level is Level.ELEMENT)
    runs, free = [], -1
    for index, row in enumerate(rows):
        if (needed := row.size * element_bytes) > free:
            runs.append(index)
            free = max(run_bytes, needed + run_bytes // 16)  # small ones may join a large one
        free -= needed
    return runs
