"""The table of addresses that a multi-tensor kernel walks, and what a plan asks of a kernel back end."""

import abc
import ctypes
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from steepest.backends.quantized_grads import SCALES
from steepest.trace.graph import Buffer, Level
from steepest.trace.passes import Pass, kept_with_pass

SIZE, FIRST_CHUNK, HYPERPARAMETERS, SEED, ADDRESSES = range(5)
"""The first fields of a parameter's record. The third says where its group's start. `Fields` has the rest."""
EMPTY = 64
"""Stands for the address of a gradient without elements, because 0 means that there is none."""
REDUCED_DIMS = {Level.ROW: -1, Level.COLUMN: -2}


Action = Callable[[object], None]
"""Takes a ticket. A second call with the same one repeats no store that has been made."""


class Axis(NamedTuple):
    """A dimension of a dense tensor, in any layout.

    The element at the offset `(outer * length + position) * stride + inner` belongs to the reduced value at the
    offset `outer * stride + inner`.
    """

    length: int
    stride: int
    values: int  # how many reduced ones there are


def addressed(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Those that have their addresses in a record. The gradient's is in the head, and leads to that of its scales."""
    return [buffer for buffer in buffers[1:] if buffer != SCALES]


class Fields:
    """Where a record of `pass_` has what."""

    def __init__(self, pass_: Pass) -> None:
        self.addresses = {buffer: ADDRESSES + index for index, buffer in enumerate(addressed(pass_.buffers))}
        fields = itertools.count(ADDRESSES + len(self.addresses))
        self.dims = [(next(fields), next(fields)) for _ in range(pass_.dims)]  # length and stride, the last one first
        axes = REDUCED_DIMS if pass_.needs_shape else ()
        self.axes = {level: Axis(next(fields), next(fields), next(fields)) for level in axes}
        self.sizes = {axes: next(fields) for axes in pass_.sizes}
        self.places = {index: next(fields) for index in pass_.places}
        self.copied: dict[Buffer, int] = {target: next(fields) for target in pass_.copies}  # how many values
        self.count = next(fields)


fields_of = kept_with_pass(Fields)


class Launch(NamedTuple):
    """One pass over the parameters of a batch."""

    pass_: Pass
    records: np.ndarray  # of int64 words


class Batch(NamedTuple):
    """Parameters that go through the same passes. The last pass is over their elements."""

    launches: Sequence[Launch]
    runs: Sequence[int] = (0,)  # the first record of each. A run may go through all its passes before the next starts


def address_of(array: np.ndarray) -> int:
    """Of a contiguous array. `array.ctypes.data` takes several times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0


def chunks_in(sizes: np.ndarray, chunk: int | np.ndarray) -> np.ndarray:
    """At least one, since an empty tensor has scalars to store."""
    counts: np.ndarray = np.maximum(sizes + (chunk - 1), chunk) // chunk
    return counts


def chunked(records: np.ndarray, chunk: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return numbered(records, chunks_in(records[:, SIZE], chunk))


def numbered(records: np.ndarray, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A copy of `records` with each one's first chunk, and for each chunk the int32 index of its record."""
    records = records.copy()
    records[:, FIRST_CHUNK] = chunks.cumsum() - chunks
    return records, np.arange(len(records), dtype=np.int32).repeat(chunks)


def packed(sizes: np.ndarray, runs: Sequence[int]) -> tuple[np.ndarray, int]:
    """Each record's offset in memory that every run uses from its start, and how much of it the largest run needs."""
    before = sizes.cumsum() - sizes
    offsets = before - before[list(runs)].repeat(np.diff([*runs, len(sizes)]))
    return offsets, int((offsets + sizes).max())


class Launcher(abc.ABC):
    """Runs batches on one device.

    What changes between steps is in `head`: the hyperparameters as float64, then the address of each gradient.
    A parameter whose gradient has the address 0 is left out, and none of its memory is touched.
    `shared` holds the values that every parameter may read, and `norms` one for each.
    """

    run_bytes: ClassVar[int | None] = None
    """How much of the tensors a run should hold, so that its later passes find them in the cache. None: all."""
    _partials: np.ndarray | torch.Tensor  # each chunk's sum of squares, from the last norm
    _chunks_in_records: np.ndarray
    _lengths: tuple[np.ndarray | None, torch.Tensor | None] = None, None  # those, and their copy on the device

    def __init__(self, batches: Sequence[Batch], hyperparameters: int, shared: torch.Tensor) -> None:
        self.shared = shared
        # Where in the head each batch's gradients start, and lastly its length.
        self.starts = [*itertools.accumulate([len(x.launches[-1].records) for x in batches], initial=hyperparameters)]
        self.head = np.zeros(self.starts[-1], dtype=np.int64)
        self.grads = self.head[hyperparameters:]  # the caller writes these before each step
        with torch.inference_mode(False):  # later steps may be outside it
            self.norms = shared.new_empty(len(self.grads))
        self._pack = struct.Struct(f"{hyperparameters}d").pack_into

    def set_hyperparameters(self, hyperparameters: Sequence[float | torch.Tensor]) -> None:
        self._pack(self.head.data, 0, *hyperparameters)

    def _norms_of(self, batch: int) -> int:
        """The address of its first parameter's."""
        return self.norms.data_ptr() + 8 * (self.starts[batch] - self.starts[0])

    def measure_each(self) -> None:
        """After the norm: write the L2 norm of each gradient to `norms`."""
        squares, chunks = torch.as_tensor(self._partials), self._chunks_in_records
        if chunks is not self._lengths[0]:
            self._lengths = chunks, torch.from_numpy(chunks).to(squares.device, non_blocking=True)
        torch.sqrt(torch.segment_reduce(squares, "sum", lengths=self._lengths[1], unsafe=True), out=self.norms)

    @abc.abstractmethod
    def bind_norm(self) -> Action:
        """The action that writes the L2 norm of all the gradients to `shared[0]`."""

    @abc.abstractmethod
    def bind(self, batch: int, start: int, stop: int) -> Action:
        """The action that runs these launches of a batch. The launcher must outlive it."""

    def gauges(self, batch: int) -> torch.Tensor:
        """Those of its last pass, which has run: a new row for each record."""
        raise NotImplementedError

    def readdress(self, batch: int, launch: int, addresses: Mapping[Buffer, Sequence[int]]) -> None:
        """Give these buffers other addresses, one for each record."""
        raise NotImplementedError
