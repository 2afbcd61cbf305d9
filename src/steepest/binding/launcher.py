"""What a back end is to a plan: it binds passes to parameters, and returns actions."""

import abc
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from steepest.binding.geometry import Geometry
from steepest.binding.inputs import Inputs
from steepest.compiler.operands import Operands
from steepest.compiler.program import Program, Result
from steepest.trace.graph import Buffer, Value

Action: TypeAlias = Callable[[Inputs], object]
"""A part of a step. If it is called again before the next one, as after an interrupt, it only does what is left."""

_WHOLE_BATCH = {"cpu": 1 << 20}  # elements at a time: what stays in the cache, and elsewhere what bounds the memory
_LARGEST_WHOLE_BATCH = 1 << 25
_NO_SHAPE = Geometry((), (), (), False, (), ())


class SparseMode(enum.Enum):
    """How a sparse gradient is stepped, in the words of `explain()`."""

    ROWS = "only the rows that were looked up"
    GATHERED = "copies of the rows that were looked up"
    DENSE = "all rows, from a dense copy of the gradient"


class Route(NamedTuple):
    """The back end that serves a parameter."""

    backend: str
    reason: str = ""  # why it is not fused
    expected: bool = True  # False: the user should be told
    mode: SparseMode | None = None  # None: its gradient is dense


class Record(NamedTuple):
    """What a plan knows of a parameter, beside its addresses."""

    route: Route
    program: Program
    device: torch.device
    size: int
    geometry: Geometry | None
    bucket: int
    group: int
    seed: int

    @staticmethod
    def of(operands: Operands, route: Route, program: Program) -> "Record":
        where = operands.param.device, operands.size(), Geometry.of(operands, program)
        return Record(route, program, *where, operands.bucket, operands.group, operands.seed)


class Norms(NamedTuple):
    """Of the gradients at these indices. Later steps leave them alone."""

    indices: Sequence[int]
    values: torch.Tensor  # 0 where there is no gradient
    present: Iterable[object] | None  # whether there is one. None: everywhere

    def by_index(self) -> dict[int, torch.Tensor]:
        pairs = zip(self.indices, self.values.unbind(), strict=True)
        return dict(pairs if self.present is None else itertools.compress(pairs, self.present))


class Sums(NamedTuple):
    """Some of a batch's reductions, one after the other, each in row-major order."""

    read: Callable[[Inputs], torch.Tensor]
    write: Callable[[Inputs, torch.Tensor], object]


class Batch(abc.ABC):
    """Parameters that go through one program together. With whole functions, they have one group and one shape."""

    def __init__(self, program: Program, records: Mapping[int, Record], must_wait: bool) -> None:
        self.program, self.indices, first = program, list(records), next(iter(records.values()))
        self.device, self.group, self.geometry = first.device, first.group, first.geometry or _NO_SHAPE  # its first's
        self.must_wait = must_wait  # between its passes
        self.lead: tuple[int, ...] = ()  # the further dimension of its `values`, if they have one
        self.has_values = True

    def values(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """By the buffers' names, the arguments and results of its whole functions, among others."""
        found: dict[str, torch.Tensor] = inputs.scratch.setdefault(self, {})
        return found

    def release(self, inputs: Inputs) -> None:
        """The memory of its values then serves the next batch."""
        inputs.scratch.pop(self, {}).clear()

    @abc.abstractmethod
    def passes(self, start: int, stop: int) -> list[Action]:
        """The actions that run these of the program's."""

    def gauging(self) -> list[Action]:
        """Those that put its last pass's gauges into the inputs, unless that does so itself."""
        return []

    @abc.abstractmethod
    def sums(self, wanted: Sequence[tuple[int, Buffer]]) -> Sums:
        """Each is after its parameter's place in the batch."""

    @abc.abstractmethod
    def fitted(self, result: Result, value: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """A whole function's result, as the passes read it."""


class Launcher(abc.ABC):
    """Has the parameters of one back end, device and bucket of the norm."""

    bucket: int
    reads_own_norm = False  # whether its passes find the norm that it has measured, without `share`
    host_norm: "memoryview[Any] | None" = None  # starts with `norm()`, where that can be read without a tensor
    varying: Sequence[int] = ()  # the indices for which its batches depend on whether they have gradients

    @abc.abstractmethod
    def batches(self, inputs: Inputs) -> list[Batch]: ...

    def set_hyperparameters(self, hyperparameters: Sequence[Value]) -> None:  # noqa: B027
        """Those of all groups, one after the other."""

    @abc.abstractmethod
    def first_actions(self, needs_norm: bool, by_tensor: bool) -> list[Action]:
        """They take a step's gradients, and perhaps measure them."""

    @abc.abstractmethod
    def norm(self) -> torch.Tensor:
        """Of all the gradients that it has measured. The next step may overwrite it."""

    @abc.abstractmethod
    def norms(self, by_tensor: bool) -> Norms: ...

    @abc.abstractmethod
    def set_norms(self, norms: Mapping[int, torch.Tensor]) -> None:
        """In place of those that it has measured."""

    def move(self, addresses: np.ndarray) -> None:  # noqa: B027
        """The parameters and their state are now there, and otherwise as they were."""

    def share(self, positions: Sequence[int], inputs: Inputs) -> None:  # noqa: B027
        """Take notice of these of `inputs.shared`."""


def split(
    records: Mapping[int, Record], has_replicas: bool, at_most: Callable[[int, torch.device], int]
) -> Iterator[dict[int, Record]]:
    """Those of one program, in batches of one group and one shape. `at_most` takes the size of a parameter."""
    alike = defaultdict(list)
    for index, record in records.items():
        alike[record.group, record.geometry].append(index)
    for (_, geometry), indices in alike.items():
        first = records[indices[0]]
        # The ranks must agree on when each is sent to its owner, whichever back end has it there.
        is_shared_out = first.program.calls and (has_replicas or (geometry and geometry.is_sharded))
        count = at_most(first.size, first.device) if first.program.is_batchable and not is_shared_out else 1
        for start in range(0, len(indices), count):
            yield {index: records[index] for index in indices[start : start + count]}


def in_a_call(size: int, device: torch.device) -> int:
    """For how many parameters a whole function is called at once."""
    most = max(1, _WHOLE_BATCH.get(device.type, _LARGEST_WHOLE_BATCH) // max(1, size))
    return 1 << most.bit_length() - 1 if device.type == "cpu" else most  # so that its threads get equal shares
