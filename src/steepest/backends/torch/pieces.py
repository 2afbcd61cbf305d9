"""Many tensors as a few of a bounded size: small ones are packed or stacked, and large ones sliced."""

import abc
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

import torch

from steepest import internals
from steepest.tensors.devices import takes_at_once
from steepest.trace import bits
from steepest.trace.graph import BLOCK, NIBBLES, Buffer, Level
from steepest.trace.passes import Pass

Tensors: TypeAlias = Mapping[str, torch.Tensor]
"""A parameter's tensors, by the buffers' names."""
Copies: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]
"""Targets, and their sources."""

_PACK = 1 << 22  # elements
_LARGEST_PACKED = {"cpu": 1 << 19}
_SLICE = {"cpu": 1 << 18}  # what stays in the cache. Elsewhere a slice or a stack is as long as a pack
_STACK = {"cpu": 1 << 20}


def _span(buffer: Buffer) -> int:
    """For how many elements each value stands."""
    return BLOCK if buffer.level is Level.BLOCK else 2 if buffer.dtype == NIBBLES else 1


class Workspace:
    """Memory for temporaries, which is kept between steps: a CPU takes longer to fault pages in than to fill them."""

    def __init__(self) -> None:
        self._memory: dict[Hashable, torch.Tensor] = {}
        self._views: dict[Hashable, torch.Tensor] = {}

    def take(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """The same memory for the same key, unless new memory is as good, or it is too much to keep."""
        if (found := self._views.get((key, shape, dtype))) is not None:
            return found
        if device.type != "cpu" or not _SLICE["cpu"] // 16 < (size := math.prod(shape)) <= _STACK["cpu"]:
            return torch.empty(shape, dtype=dtype, device=device)
        with torch.inference_mode(False):  # later steps may be outside it
            if (memory := self._memory.get((key, dtype))) is None or memory.shape[0] < size:
                memory, self._views = torch.empty(size, dtype=dtype, device=device), {}
            self._memory[key, dtype], self._views[key, shape, dtype] = memory, memory[:size].view(shape)
        return self._views[key, shape, dtype]


class Piece(abc.ABC):
    """Elements that go through a pass together. Unless a subclass says otherwise, they are one parameter's."""

    shape: tuple[int, ...]
    finished: range  # the parameters whose last elements it has

    @abc.abstractmethod
    def read(self, params: Sequence[Tensors], buffer: Buffer) -> torch.Tensor: ...

    def way_back(self, params: Sequence[Tensors], buffers: Collection[Buffer]) -> Copies:
        """From what `read` gave to the parameters' tensors, unless it gave those."""
        return [], []

    def own(self, by_param: torch.Tensor) -> torch.Tensor:
        """Of one number for each parameter, what broadcasts to the elements."""
        return by_param[self.finished.start]

    def at_elements(self, values: torch.Tensor, every: int) -> torch.Tensor:
        """Each value of a buffer with that `every` at all the elements of its run."""
        if every == 1:
            return values
        runs = values[..., None].expand(*values.shape, every).flatten(-2)
        return runs[..., : math.prod(self.shape[values.ndim - 1 :])].reshape(self.shape)

    def index(self, device: torch.device) -> torch.Tensor:
        """Of each element in its tensor, in 32 bits."""
        return torch.arange(math.prod(self.shape), dtype=torch.int32, device=device).view(self.shape)

    def samples(self, params: Sequence[Tensors], buffer: Buffer, count: int) -> torch.Tensor:
        """As `bits.samples`, in a line for each parameter that it finishes."""
        return bits.samples(params[self.finished.start][buffer.name], count)[None]

    def add_squares(self, totals: torch.Tensor, values: torch.Tensor) -> None:
        """To the total of each of the batch's parameters."""
        totals[self.finished.start] += torch.linalg.vector_norm(values, dtype=totals.dtype).square()

    def block_max(self, sizes: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, bits.block_max(sizes))

    def spread(self, by_block: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, bits.spread(by_block, by_block.new_empty(()).expand(self.shape)))

    def unpacked(self, pairs: torch.Tensor) -> torch.Tensor:
        return bits.unpacked(pairs, self.shape)

    def packed(self, codes: torch.Tensor) -> torch.Tensor:
        return bits.packed(codes)


class Single(Piece):
    """One parameter, where it lies."""

    def __init__(self, param: int, shape: Sequence[int]) -> None:
        self.shape, self.finished = tuple(shape), range(param, param + 1)

    def read(self, params: Sequence[Tensors], buffer: Buffer) -> torch.Tensor:
        return params[self.finished.start][buffer.name]


class Slice(Piece):
    """A run of a parameter whose tensors are contiguous."""

    def __init__(self, param: int, size: int, start: int, stop: int) -> None:
        self._start, self.shape, self.finished = start, (stop - start,), range(param, param + (stop == size))

    def read(self, params: Sequence[Tensors], buffer: Buffer) -> torch.Tensor:
        tensor, span = params[self.finished.start][buffer.name], _span(buffer)
        return tensor.as_strided((-(-self.shape[0] // span),), (1,), tensor.storage_offset() + self._start // span)

    def index(self, device: torch.device) -> torch.Tensor:
        return super().index(device) + bits.word(self._start)


class Stack(Piece):
    """All of a batch, whose parameters have one shape, copied along a further first dimension.

    Args:
        stacks: By the buffers' names, those that have been made. It adds to them.
    """

    def __init__(self, count: int, shape: Sequence[int], stacks: dict[str, torch.Tensor], workspace: Workspace) -> None:
        self._workspace = workspace
        self.shape, self.finished, self._stacks, self._one = (count, *shape), range(count), stacks, Single(0, shape)

    def read(self, params: Sequence[Tensors], buffer: Buffer) -> torch.Tensor:
        if buffer.name not in self._stacks:
            first = params[0][buffer.name]
            out = self._workspace.take(buffer.name, (len(params), *first.shape), first.dtype, first.device)
            self._stacks[buffer.name] = torch.stack([each[buffer.name] for each in params], out=out)
        return self._stacks[buffer.name] if _span(buffer) == 1 else self._in_lines(self._stacks[buffer.name])

    def _in_lines(self, values: torch.Tensor) -> torch.Tensor:
        """With as many dimensions as the elements, so that the same coefficients broadcast."""
        return values.view(len(values), *[1] * (len(self.shape) - 2), -1)

    def way_back(self, params: Sequence[Tensors], buffers: Collection[Buffer]) -> Copies:
        targets = [each[buffer.name] for buffer in buffers for each in params]
        return targets, [source for buffer in buffers for source in self._stacks[buffer.name].unbind()]

    def own(self, by_param: torch.Tensor) -> torch.Tensor:
        return by_param.view(-1, *[1] * len(self._one.shape))

    def index(self, device: torch.device) -> torch.Tensor:
        return self._one.index(device).expand(self.shape)

    def samples(self, params: Sequence[Tensors], buffer: Buffer, count: int) -> torch.Tensor:
        return torch.vmap(lambda grad: bits.samples(grad, count))(self.read(params, buffer))

    def add_squares(self, totals: torch.Tensor, values: torch.Tensor) -> None:
        totals += torch.linalg.vector_norm(values.reshape(len(totals), -1), dim=1, dtype=totals.dtype).square()

    def block_max(self, sizes: torch.Tensor) -> torch.Tensor:
        return self._in_lines(torch.vmap(self._one.block_max)(sizes))

    def spread(self, by_block: torch.Tensor) -> torch.Tensor:
        return torch.vmap(self._one.spread)(by_block.flatten(1))

    def unpacked(self, pairs: torch.Tensor) -> torch.Tensor:
        return torch.vmap(self._one.unpacked)(pairs)

    def packed(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.vmap(self._one.packed)(codes)


class Pack(Piece):
    """Whole parameters of any shapes, copied into lines of a block each. Each parameter begins a line.

    Args:
        sizes: Of its `own` parameters.
        memory: For each buffer. The packs of a batch use it in turn.
    """

    def __init__(
        self, own: range, params: Sequence[Tensors], sizes: torch.Tensor, memory: Mapping[Buffer, torch.Tensor]
    ) -> None:
        lines = (sizes + BLOCK - 1) // BLOCK
        starts, owners = (lines.cumsum(0) - lines) * BLOCK, torch.repeat_interleave(lines)
        self.finished, self.shape = own, (len(owners), BLOCK)
        offsets = torch.arange(len(owners), device="cpu") * BLOCK - starts[owners]
        at_once = takes_at_once(device := next(iter(memory.values())).device)
        by_line = torch.stack([owners + own.start, offsets, sizes[owners] - offsets])[..., None]
        self._owners, self._offsets, self._rest = by_line.int().to(device, non_blocking=at_once).unbind()
        self._starts, self._sizes = torch.stack([starts, sizes])[..., None].to(device, non_blocking=at_once).unbind()
        self._lanes = torch.arange(BLOCK, dtype=torch.int32, device=device)
        self._lines: dict[Buffer, torch.Tensor] = {}
        self._views: dict[Buffer, list[torch.Tensor]] = {}
        for buffer, flat in memory.items():
            span = _span(buffer)
            self._lines[buffer] = flat[: len(owners) * BLOCK // span].view(len(owners), -1)
            places = zip(starts.tolist(), [params[param][buffer.name].shape for param in own], strict=True)
            self._views[buffer] = [flat[at // span : at // span + x.numel()].view(x) for at, x in places]

    def read(self, params: Sequence[Tensors], buffer: Buffer) -> torch.Tensor:
        internals.foreach_copy_(self._views[buffer], [params[param][buffer.name] for param in self.finished])
        return self._lines[buffer]

    def way_back(self, params: Sequence[Tensors], buffers: Collection[Buffer]) -> Copies:
        targets = [params[param][buffer.name] for buffer in buffers for param in self.finished]
        return targets, [view for buffer in buffers for view in self._views[buffer]]

    def own(self, by_param: torch.Tensor) -> torch.Tensor:
        return by_param[self._owners]

    def index(self, device: torch.device) -> torch.Tensor:
        return self._offsets + self._lanes

    def samples(self, params: Sequence[Tensors], buffer: Buffer, count: int) -> torch.Tensor:
        halves = torch.arange(1, 2 * count, 2, device=self._starts.device)
        return self.read(params, buffer).view(-1)[self._starts + halves * self._sizes // (2 * count)]

    def add_squares(self, totals: torch.Tensor, values: torch.Tensor) -> None:
        by_line = torch.linalg.vector_norm(self._without_padding(values), dim=1, dtype=totals.dtype)
        totals.index_add_(0, self._owners.view(-1), by_line.square())

    def block_max(self, sizes: torch.Tensor) -> torch.Tensor:
        return self._without_padding(sizes).amax(1, keepdim=True)

    def spread(self, by_block: torch.Tensor) -> torch.Tensor:
        return by_block

    def packed(self, codes: torch.Tensor) -> torch.Tensor:
        return bits.packed(self._without_padding(codes))

    def _without_padding(self, values: torch.Tensor) -> torch.Tensor:
        return torch.where(self._lanes < self._rest, values, 0)


def is_small(size: int, device: torch.device) -> bool:
    return 0 < size <= _LARGEST_PACKED.get(device.type, _PACK // 2)


def in_a_stack(size: int, device: torch.device) -> int:
    """How many parameters of that size it takes."""
    return max(1, _STACK.get(device.type, _PACK) // max(1, size))


def of(params: Sequence[Tensors], pass_: Pass) -> list[Piece]:
    """For an elementwise pass over parameters like these, the small ones first. It keeps none of their tensors."""
    grads, buffers = [each[pass_.buffers[0].name] for each in params], pass_.streams
    shapes, device = [grad.shape for grad in grads], grads[0].device
    sizes = torch.tensor([shape.numel() for shape in shapes], device="cpu")
    padded = [-(-shape.numel() // BLOCK) * BLOCK for shape in shapes if is_small(shape.numel(), device)]
    runs = list(_runs(padded))
    longest = max((sum(padded[run.start : run.stop]) for run in runs if len(run) > 1), default=0)
    dtypes = {buffer: torch.uint8 if buffer.dtype == NIBBLES else buffer.dtype for buffer in buffers}
    with torch.inference_mode(False):  # later steps may be outside it
        memory = {x: torch.zeros(longest // _span(x), dtype=dtypes[x], device=device) for x in buffers if longest}
        pieces: list[Piece] = [
            Pack(run, params, sizes[run.start : run.stop], memory) if len(run) > 1 else Single(run[0], shapes[run[0]])
            for run in runs
        ]
    length = _SLICE.get(device.type, _PACK)
    for param in range(len(padded), len(shapes)):
        if all(params[param][x.name].is_contiguous() for x in buffers) and (size := shapes[param].numel()):
            pieces += [Slice(param, size, *ends) for ends in itertools.pairwise([*range(0, size, length), size])]
        else:
            pieces.append(Single(param, shapes[param]))
    return pieces


def _runs(sizes: Sequence[int]) -> Iterator[range]:
    start, total = 0, 0
    for param, size in enumerate(sizes):
        if (total := total + size) > _PACK:
            yield range(start, param)
            start, total = param, size
    yield from [range(start, len(sizes))] if sizes else []
