"""Where sums from several ranks or several parameters come together, in one buffer for all of them."""

import abc
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from steepest.backends.torch.norms import moved
from steepest.binding.operands import Shard
from steepest.binding.tasks import Selection, Task
from steepest.compiler.program import Program, Stage, Sum
from steepest.trace.graph import Level, takes_at_once, widest_float
from steepest.trace.passes import IDENTITY


class Peers(Protocol):
    """The other processes that hold parts of the gradient."""

    buckets: int
    params: Sequence[torch.Tensor]  # all of the optimizer's, with their whole shapes
    device: torch.device  # where the processes can communicate

    def total(self, norms: Sequence[torch.Tensor]) -> torch.Tensor:
        """The norm over all processes, from this one's for each bucket."""

    def wholes(self, norms: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """By index, the norm of each whole gradient, from that of this process's part."""

    def shard(self, index: int) -> Shard | None: ...

    def weight(self, pieces: int) -> float:
        """That under which a sum counts each of so many different parts once, however many processes have it."""

    def add_up(self, values: torch.Tensor) -> None:
        """In place, over all processes."""


class _Seats(NamedTuple):
    """Where a task's sums lie in a buffer."""

    selection: Selection
    positions: torch.Tensor
    weights: torch.Tensor


class AllReduce(abc.ABC):
    """Its buffer is laid out over all parameters, with a gradient or not, so every rank makes the same calls."""

    def __init__(self, stage: Stage, size: int, device: torch.device) -> None:
        self.stage, self._size, self._device = stage, size, device
        self._seats: dict[Hashable, _Seats | None] = {}

    @abc.abstractmethod
    def _positions(self, index: int, each: Sum) -> torch.Tensor | None:
        """In the buffer, of this rank's values of a sum. None if it has no part in this meeting."""

    def _seats_of(self, task: Task) -> _Seats | None:
        if task.key not in self._seats:
            sums, positions, weights = [], [], []
            for row, index in enumerate(task.indices):
                for each in task.program.sums:
                    if (own := self._positions(index, each)) is not None:
                        sums.append((row, each))
                        positions.append(own)
                        weights += [self._weight(index, each)] * len(own)
            seats = None
            if sums:
                factors = moved(torch.tensor(weights, dtype=torch.float64, device="cpu"), self._device)
                places = torch.cat(positions).to(self._device, non_blocking=takes_at_once(self._device))
                seats = _Seats(Selection(sums), places, factors)
            self._seats[task.key] = seats
        return self._seats[task.key]

    @abc.abstractmethod
    def _weight(self, index: int, each: Sum) -> float:
        """That under which its values count once, however many ranks have a copy."""

    def _filled(self, tasks: Sequence[Task], identity: float) -> torch.Tensor:
        buffer = torch.full((self._size,), identity, dtype=widest_float(self._device), device=self._device)
        for task in tasks:
            if seats := self._seats_of(task):
                buffer.index_copy_(0, seats.positions, moved(task.read(seats.selection), self._device) * seats.weights)
        return buffer


class GlobalSum(AllReduce):
    """The `ops.total`s with these numbers. The parameters' shares are added in one order, whatever computed them."""

    def __init__(
        self, stage: Stage, numbers: Sequence[int], params: int, peers: Peers | None, device: torch.device
    ) -> None:
        super().__init__(stage, len(numbers) * params, device)
        self.numbers, self._params, self._peers = numbers, params, peers

    def _positions(self, index: int, each: Sum) -> torch.Tensor | None:
        if each.total not in self.numbers:
            return None
        return torch.tensor([self.numbers.index(each.total) * self._params + index], device="cpu")

    def _weight(self, index: int, each: Sum) -> float:
        if self._peers is None:
            return 1.0
        shard = self._peers.shard(index)
        return self._peers.weight(shard.pieces(each.operand) if shard else 1)

    def hold(self, tasks: Sequence[Task]) -> torch.Tensor:
        totals = self._filled(tasks, 0.0).view(len(self.numbers), self._params).sum(1)
        if self._peers:
            self._peers.add_up(totals)
        return totals


class ShardReduction(AllReduce):
    """The sums of one turn, or else its maxima, of the parameters that are cut over the same ranks."""

    def __init__(
        self, stage: Stage, is_max: bool, sums: Sequence[tuple[int, Sum, Shard]], device: torch.device
    ) -> None:
        self._starts, size = dict[tuple[int, str], tuple[int, Shard]](), 0
        for index, each, shard in sums:
            self._starts[index, each.buffer.name] = size, shard
            size += math.prod(each.buffer.level.shape(shard.shape))
        super().__init__(stage, size, device)
        self._is_max, self._groups = is_max, sums[0][2].groups().values()

    @staticmethod
    def all_of(programs: Mapping[int, Program], peers: Peers) -> list["ShardReduction"]:
        """Within a turn they are in the order of their first parameters, which is the same on every rank."""
        wanted: dict[tuple[Stage, bool, Hashable], list[tuple[int, Sum, Shard]]] = defaultdict(list)
        for index, program in programs.items():
            if program.sums and (shard := peers.shard(index)):
                ranks = tuple(shard.groups())
                for each in program.sums:
                    if each.total is None and shard.pieces(each.operand) > shard.pieces(each.buffer.level):
                        wanted[each.stage, each.kind == "max", ranks].append((index, each, shard))
        return [ShardReduction(stage, is_max, sums, peers.device) for (stage, is_max, _), sums in wanted.items()]

    def _weight(self, index: int, each: Sum) -> float:
        _, shard = self._starts[index, each.buffer.name]
        return 1.0 if self._is_max else shard.pieces(each.operand) / shard.pieces(Level.ELEMENT)

    def _positions(self, index: int, each: Sum) -> torch.Tensor | None:
        if (index, each.buffer.name) not in self._starts:
            return None
        (start, shard), level = self._starts[index, each.buffer.name], each.buffer.level
        shape = level.shape(shard.shape)
        positions = torch.arange(start, start + math.prod(shape), device="cpu").view(shape)
        return (positions if level is Level.TENSOR else shard.cut(positions, level)).reshape(-1).cpu()

    def hold(self, tasks: Sequence[Task]) -> None:
        buffer = self._filled(tasks, IDENTITY["max" if self._is_max else "sum"])
        if self._is_max:  # a collective's maximum may drop a NaN
            both = torch.stack([torch.where(buffer.isnan(), 0, buffer), buffer.isnan().to(buffer.dtype)])
            for group in self._groups:
                torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, group=group)
            buffer = torch.where(both[1] > 0, math.nan, both[0])
        else:
            for group in self._groups:
                torch.distributed.all_reduce(buffer, group=group)
        for task in tasks:
            if seats := self._seats_of(task):
                task.write(seats.selection, buffer.index_select(0, seats.positions))
