"""Where sums from several ranks or several parameters come together, in one buffer for all of them."""

import abc
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch

from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Batch
from steepest.compiler.clipping import GradSummary
from steepest.compiler.operands import Shard
from steepest.compiler.program import Program, Sum
from steepest.distributed.ranks import Ranks
from steepest.tensors.devices import moved, takes_at_once, widest_float
from steepest.trace.graph import Level
from steepest.trace.passes import IDENTITY, Stage


class AllReduce(abc.ABC):
    """Its buffer is laid out over all parameters, with a gradient or not, so every rank makes the same calls."""

    def __init__(self, stage: Stage, size: int, batches: Sequence[Batch], device: torch.device) -> None:
        self.stage, self._size, self._device = stage, size, device
        self._sums, positions, weights = [], [torch.zeros(0, dtype=torch.int64, device="cpu")], []
        for batch in batches:
            wanted = []
            for (place, index), each in itertools.product(enumerate(batch.indices), batch.program.sums):
                if found := self._share(index, each):
                    wanted.append((place, each.buffer))
                    positions.append(found[0])
                    weights += [found[1]] * len(found[0])
            self._sums += [(batch.sums(wanted), sum(map(len, positions[-len(wanted) :])))] if wanted else []
        self._positions = torch.cat(positions).to(device, non_blocking=takes_at_once(device))
        self._weights = moved(torch.tensor(weights, dtype=torch.float64, device="cpu"), device)

    @abc.abstractmethod
    def _share(self, index: int, each: Sum) -> tuple[torch.Tensor, float] | None:
        """Where this rank's values of a sum lie in the buffer, and the weight that makes each shard count once."""

    @abc.abstractmethod
    def __call__(self, inputs: Inputs) -> None: ...

    def _filled(self, inputs: Inputs, identity: float) -> torch.Tensor:
        buffer = torch.full((self._size,), identity, dtype=widest_float(self._device), device=self._device)
        values = [moved(sums.read(inputs), self._device) for sums, _ in self._sums]
        return buffer.index_copy(0, self._positions, torch.cat(values) * self._weights) if values else buffer


class GlobalSum(AllReduce):
    """The `ops.total`s with these numbers. The parameters' shares are added in one order, whatever computed them."""

    def __init__(
        self,
        stage: Stage,
        numbers: list[int],
        params: int,
        ranks: Ranks | None,
        batches: Sequence[Batch],
        device: torch.device,
    ) -> None:
        self._numbers, self._params, self._ranks = numbers, params, ranks
        self.positions = [len(GradSummary._fields) + number for number in numbers]  # in `Inputs.shared`
        super().__init__(stage, len(numbers) * params, batches, device)

    def _share(self, index: int, each: Sum) -> tuple[torch.Tensor, float] | None:
        if each.total not in self._numbers:
            return None
        position = torch.tensor([self._numbers.index(each.total) * self._params + index], device="cpu")
        shard = self._ranks.shard(index) if self._ranks else None
        return position, self._ranks.weight(shard.pieces(each.operand) if shard else 1) if self._ranks else 1.0

    def __call__(self, inputs: Inputs) -> None:
        totals = self._filled(inputs, 0.0).view(len(self._numbers), self._params).sum(1)
        if self._ranks:
            self._ranks.add_up(totals)
        for position, total in zip(self.positions, totals.unbind(), strict=True):
            inputs.shared[position] = total


class ShardReduction(AllReduce):
    """The sums of one stage, or else its maxima, of the parameters that are cut over the same ranks."""

    def __init__(self, sums: Sequence[tuple[int, Sum, Shard]], batches: Sequence[Batch], device: torch.device) -> None:
        self._starts, size = dict[tuple[int, str], tuple[int, Shard]](), 0
        for index, each, shard in sums:
            self._starts[index, each.buffer.name] = size, shard
            size += math.prod(each.buffer.level.shape(shard.shape))
        self._is_max, self._groups = each.kind == "max", sums[0][2].groups().values()
        super().__init__(each.stage, size, batches, device)

    @staticmethod
    def all_of(programs: Mapping[int, Program], ranks: Ranks, batches: Sequence[Batch]) -> list["ShardReduction"]:
        """Within a stage they are in the order of their first parameters, which is the same on every rank."""
        wanted: dict[Hashable, list[tuple[int, Sum, Shard]]] = defaultdict(list)
        for index, program in programs.items():
            if program.sums and (shard := ranks.shard(index)):
                groups = tuple(shard.groups())
                for each in program.sums:
                    if each.total is None and shard.pieces(each.operand) > shard.pieces(each.buffer.level):
                        wanted[each.stage, each.kind == "max", groups].append((index, each, shard))
        return [ShardReduction(sums, batches, ranks.device) for sums in wanted.values()]

    def _share(self, index: int, each: Sum) -> tuple[torch.Tensor, float] | None:
        if (index, each.buffer.name) not in self._starts:
            return None
        (start, shard), level = self._starts[index, each.buffer.name], each.buffer.level
        shape = level.shape(shard.shape)
        positions = torch.arange(start, start + math.prod(shape), device="cpu").view(shape)
        positions = (positions if level is Level.TENSOR else shard.cut(positions, level)).reshape(-1).cpu()
        return positions, 1.0 if self._is_max else shard.pieces(each.operand) / shard.pieces(Level.ELEMENT)

    def __call__(self, inputs: Inputs) -> None:
        buffer = self._filled(inputs, IDENTITY["max" if self._is_max else "sum"])
        if self._is_max:  # a collective's maximum may drop a NaN
            both = torch.stack([torch.where(buffer.isnan(), 0, buffer), buffer.isnan().to(buffer.dtype)])
            for group in self._groups:
                torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, group=group)
            buffer = torch.where(both[1] > 0, math.nan, both[0])
        else:
            for group in self._groups:
                torch.distributed.all_reduce(buffer, group=group)
        parts = buffer.index_select(0, self._positions).split([size for _, size in self._sums]) if self._sums else ()
        for (sums, _), part in zip(self._sums, parts, strict=True):
            sums.write(inputs, part)
