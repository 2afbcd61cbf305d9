"""Many tensors as a few of a bounded size, for the torch back end: small ones are packed, and large ones sliced."""

import abc
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch

from steepest.trace import bits
from steepest.trace.graph import BLOCK, NIBBLES, Buffer, Level, takes_at_once
from steepest.trace.passes import Pass

Row: TypeAlias = Mapping[str, torch.Tensor]
"""A parameter's tensors, by the columns' names."""
Copies: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""

_PACK = 1 << 22  # elements
_LARGEST_PACKED = {"cpu": 1 << 19}
_SLICE = {"cpu": 1 << 18}  # what stays in the cache. Elsewhere a slice is as long as a pack


def _span(buffer: Buffer) -> int:
    """For how many elements each value stands."""
    return BLOCK if buffer.level is Level.BLOCK else 2 if buffer.dtype == NIBBLES else 1


class Piece(abc.ABC):
    """Elements that go through a program together."""

    shape: tuple[int, ...]
    finished: range  # the rows whose last elements it has

    @abc.abstractmethod
    def read(self, rows: Sequence[Row], buffers: Sequence[Buffer]) -> dict[Buffer, torch.Tensor]: ...

    def way_back(self, rows: Sequence[Row], buffers: Collection[Buffer]) -> Copies:
        """From what `read` gave to the rows, unless that was the rows themselves."""
        return [], []

    @abc.abstractmethod
    def own(self, by_row: torch.Tensor) -> torch.Tensor:
        """Of one number for each row, what broadcasts to the elements."""

    @abc.abstractmethod
    def index(self, device: torch.device) -> torch.Tensor:
        """Of each element in its row, in 32 bits."""

    @abc.abstractmethod
    def samples(self, rows: Sequence[Row], buffer: Buffer, count: int) -> torch.Tensor:
        """As `bits.samples`, in a line for each row that it finishes."""

    @abc.abstractmethod
    def block_max(self, sizes: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def spread(self, by_block: torch.Tensor) -> torch.Tensor: ...

    def real(self, values: torch.Tensor) -> torch.Tensor:
        """With 0 for whatever is no element of a row."""
        return values


class Part(Piece):
    """One row, where it lies; or with `stop`, a run of a row whose tensors are contiguous."""

    def __init__(self, row: int, shape: torch.Size, start: int = 0, stop: int | None = None) -> None:
        self._row, self._start, self._stop = row, start, stop
        self.shape = tuple(shape) if stop is None else (stop - start,)
        self.finished = range(row, row + (stop in (None, shape.numel())))

    def read(self, rows: Sequence[Row], buffers: Sequence[Buffer]) -> dict[Buffer, torch.Tensor]:
        return {buffer: self._of(rows[self._row][buffer.name], _span(buffer)) for buffer in buffers}

    def _of(self, tensor: torch.Tensor, span: int) -> torch.Tensor:
        if self._stop is None:
            return tensor
        length, offset = -(-self.shape[0] // span), tensor.storage_offset() + self._start // span
        return tensor.as_strided((length,), (1,), offset)

    def own(self, by_row: torch.Tensor) -> torch.Tensor:
        return by_row[self._row]

    def index(self, device: torch.device) -> torch.Tensor:
        index = torch.arange(torch.Size(self.shape).numel(), dtype=torch.int32, device=device).view(self.shape)
        return index + bits.word(self._start) if self._start else index

    def samples(self, rows: Sequence[Row], buffer: Buffer, count: int) -> torch.Tensor:
        return torch.stack(bits.samples(rows[self._row][buffer.name], count))[None]

    def block_max(self, sizes: torch.Tensor) -> torch.Tensor:
        largest: torch.Tensor = bits.block_max(sizes)
        return largest

    def spread(self, by_block: torch.Tensor) -> torch.Tensor:
        by_element: torch.Tensor = bits.spread(by_block, by_block.new_empty(()).expand(self.shape))
        return by_element


class Pack(Piece):
    """Whole rows, copied into lines of a block each. Each row begins a line.

    Args:
        sizes: Of its `own` rows.
        memory: For each column. The packs of a batch use it in turn.
    """

    def __init__(
        self, own: range, rows: Sequence[Row], sizes: torch.Tensor, memory: Mapping[Buffer, torch.Tensor]
    ) -> None:
        lines = (sizes + BLOCK - 1) // BLOCK
        starts, owners = (lines.cumsum(0) - lines) * BLOCK, torch.repeat_interleave(lines)
        self.finished, self.shape = own, (len(owners), BLOCK)
        offsets = torch.arange(len(owners), device="cpu") * BLOCK - starts[owners]
        device = next(iter(memory.values())).device
        by_line = torch.stack([owners + own.start, offsets, sizes[owners] - offsets])[..., None]
        self._owners, self._offsets, self._rest = by_line.int().to(device, non_blocking=takes_at_once(device)).unbind()
        self._starts, self._sizes = (
            torch.stack([starts, sizes])[..., None].to(device, non_blocking=takes_at_once(device)).unbind()
        )
        self._lanes = torch.arange(BLOCK, dtype=torch.int32, device=device)
        self._lines: dict[Buffer, torch.Tensor] = {}
        self._views: dict[Buffer, list[torch.Tensor]] = {}
        for buffer, flat in memory.items():
            span = _span(buffer)
            self._lines[buffer] = flat[: len(owners) * BLOCK // span].view(len(owners), -1)
            places = zip(starts.tolist(), [rows[row][buffer.name].shape for row in own], strict=True)
            self._views[buffer] = [flat[at // span : at // span + x.numel()].view(x) for at, x in places]

    def read(self, rows: Sequence[Row], buffers: Sequence[Buffer]) -> dict[Buffer, torch.Tensor]:
        for buffer in buffers:  # a list of one dtype is copied in a few launches
            torch._foreach_copy_(self._views[buffer], [rows[row][buffer.name] for row in self.finished])
        return {buffer: self._lines[buffer] for buffer in buffers}

    def way_back(self, rows: Sequence[Row], buffers: Collection[Buffer]) -> Copies:
        targets = [rows[row][buffer.name] for buffer in buffers for row in self.finished]
        return targets, [view for buffer in buffers for view in self._views[buffer]]

    def own(self, by_row: torch.Tensor) -> torch.Tensor:
        return by_row[self._owners]

    def index(self, device: torch.device) -> torch.Tensor:
        return self._offsets + self._lanes

    def samples(self, rows: Sequence[Row], buffer: Buffer, count: int) -> torch.Tensor:
        halves = torch.arange(1, 2 * count, 2, device=self._starts.device)
        return self.read(rows, [buffer])[buffer].view(-1)[self._starts + halves * self._sizes // (2 * count)]

    def block_max(self, sizes: torch.Tensor) -> torch.Tensor:
        return self.real(sizes).amax(1, keepdim=True)

    def spread(self, by_block: torch.Tensor) -> torch.Tensor:
        return by_block

    def real(self, values: torch.Tensor) -> torch.Tensor:
        return torch.where(self._lanes < self._rest, values, 0)


def is_small(size: int, device: torch.device) -> bool:
    return 0 < size <= _LARGEST_PACKED.get(device.type, _PACK // 2)


def of(rows: Sequence[Row], pass_: Pass) -> list[Piece]:
    """For rows like these, among which the small ones come first. It keeps none of their tensors."""
    grads, buffers = [row[pass_.buffers[0].name] for row in rows], pass_.streams
    shapes, device = [grad.shape for grad in grads], grads[0].device
    sizes = torch.tensor([shape.numel() for shape in shapes], device="cpu")
    padded = [-(-shape.numel() // BLOCK) * BLOCK for shape in shapes if is_small(shape.numel(), device)]
    runs = list(_runs(padded))
    longest = max((sum(padded[row] for row in run) for run in runs if len(run) > 1), default=0)
    dtypes = {buffer: torch.uint8 if buffer.dtype == NIBBLES else buffer.dtype for buffer in buffers}
    with torch.inference_mode(False):  # later steps may be outside it
        memory = {x: torch.zeros(longest // _span(x), dtype=dtypes[x], device=device) for x in buffers if longest}
        pieces: list[Piece] = [
            Pack(run, rows, sizes[run.start : run.stop], memory) if len(run) > 1 else Part(run[0], shapes[run[0]])
            for run in runs
        ]
    length = _SLICE.get(device.type, _PACK)
    for row in range(len(padded), len(shapes)):
        if all(map(torch.Tensor.is_contiguous, rows[row].values())) and (size := shapes[row].numel()):
            pieces += [Part(row, shapes[row], *ends) for ends in itertools.pairwise([*range(0, size, length), size])]
        else:
            pieces.append(Part(row, shapes[row]))
    return pieces


def _runs(sizes: Sequence[int]) -> Iterator[range]:
    start, total = 0, 0
    for row, size in enumerate(sizes):
        if (total := total + size) > _PACK:
            yield range(start, row)
            start, total = row, size
    yield from [range(start, len(sizes))] if sizes else []
