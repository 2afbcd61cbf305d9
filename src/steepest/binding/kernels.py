"""Many parameters' steps on the kernels: one launcher for each back end, device and bucket of the norm."""

import importlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from steepest.backends import sparse_rows
from steepest.backends.table import EMPTY, Launcher
from steepest.backends.torch.norms import moved
from steepest.binding.operands import Operands
from steepest.binding.scratch import Row, Scratch, elementwise, split
from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import Program
from steepest.runtime.statistics import Measured
from steepest.trace.graph import Value

_STATS = len(GradSummary._fields)


class _Part(NamedTuple):
    launcher: Launcher
    indices: np.ndarray | slice  # of its rows among all
    bucket: int


class Launched(NamedTuple):
    """A batch that has reductions or whole functions."""

    launcher: Launcher
    number: int  # among the launcher's batches
    scratch: Scratch


def _launcher_class(backend: str, for_sparse_rows: bool) -> type[Launcher]:
    """Imported on first use: LLVM and Triton are slow to load, and Triton may be missing."""
    module = importlib.import_module(
        f"steepest.backends.{backend}.{'sparse_launcher' if for_sparse_rows else 'launcher'}"
    )
    launcher: type[Launcher] = module.Launcher
    return launcher


class Launchers:
    """Holds addresses and none of the caller's tensors, so the caller must keep those alive and in place while it runs.

    Args:
        rows: Each after its index.
        addresses: At each index, the address of the parameter and then those of its state.
        starts: Where each group's numbers start, and lastly how many there are.
        has_replicas: Whether other ranks share the whole functions of plain tensors.
        looked_up: The indices of the tables that are stepped by their lookups. Each has a launcher of its own.
    """

    def __init__(
        self,
        rows: Iterable[tuple[int, Row]],
        addresses: np.ndarray,
        starts: Sequence[int],
        has_replicas: bool = False,
        looked_up: Container[int] = (),
    ) -> None:
        by_launcher: dict[tuple[str, torch.device, int, int | None], dict[Program, dict[int, Row]]]
        by_launcher = defaultdict(lambda: defaultdict(dict))
        for index, row in rows:
            by_launcher[(*row[:3], index if index in looked_up else None)][row.program][index] = row
        self._parts: list[_Part] = []
        self._tables: dict[int, sparse_rows.Launcher] = {}
        self.stopping: list[Launched] = []  # the batches that `run` leaves to the caller, to take from pass to pass
        self._straight: list[tuple[Launcher, int, int, Scratch | None]] = []  # the others, with their numbers of passes
        for (backend, device, bucket, table), by_program in by_launcher.items():
            cls, order, tables, scratches = _launcher_class(backend, table is not None), list[int](), [], []
            for program, alike in by_program.items():
                for own in split(program, alike, has_replicas):
                    scratch = None if program.is_elementwise else Scratch(own, addresses, starts, cls.run_bytes)
                    tables.append(scratch.batch if scratch else elementwise(own, addresses, starts))
                    scratches.append(scratch)
                    order += own
            coupled = max([len(each.totals) + len(each.shared_stores) for each in by_program])
            launcher = cls(tables, starts[-1], torch.zeros(_STATS + coupled, dtype=torch.float64, device=device))
            if table is not None:
                self._tables[table] = cast(sparse_rows.Launcher, launcher)
            for number, scratch in enumerate(scratches):
                if scratch and scratch.must_stop:
                    self.stopping.append(Launched(launcher, number, scratch))
                else:
                    self._straight.append((launcher, number, len(tables[number].launches), scratch))
            is_run = order == list(range(len(order)))  # a slice is quicker to take on every step
            self._parts.append(_Part(launcher, slice(len(order)) if is_run else np.array(order), bucket))
        self.count = len(self._parts)
        self._addresses: np.ndarray | None = None
        self._runs: list[tuple[memoryview, memoryview]] = []

    @staticmethod
    def ready(
        steps: Sequence[tuple[Operands, Row]], hyperparameters: Sequence[Value], looked_up: Container[int] = ()
    ) -> "Launchers":
        """For one use, on parameters of one group."""
        addresses = np.zeros((len(steps), max((len(row.program.buffers) for _, row in steps), default=1)), np.int64)
        for own, (operands, _) in zip(addresses, steps, strict=True):
            tensors = (operands.grad, operands.param, *operands.state.values())
            own[: len(tensors)] = [tensor.data_ptr() or EMPTY for tensor in tensors][: len(own)]
        rows = enumerate(row._replace(group=0) for _, row in steps)
        launchers = Launchers(rows, addresses[:, 1:], [0, len(hyperparameters)], looked_up=looked_up)
        launchers.set_hyperparameters(hyperparameters)
        launchers.set_grads(addresses[:, 0].copy())
        return launchers

    def set_hyperparameters(self, hyperparameters: Sequence[Value]) -> None:
        for part in self._parts:
            part.launcher.set_hyperparameters(hyperparameters)

    def set_grads(self, addresses: np.ndarray) -> None:
        """The address of the gradient at each index, or 0 to leave that row out."""
        if addresses is not self._addresses:  # they usually lie where they did, and NumPy is slow to copy a few
            self._addresses = addresses
            runs = [
                (part.launcher.grads, addresses[part.indices]) for part in self._parts if type(part.indices) is slice
            ]
            self._runs = [(target.data, source.data) for target, source in runs]
        for target, source in self._runs:
            target[:] = source
        for launcher, indices, _ in self._parts if len(self._runs) < self.count else ():
            if type(indices) is not slice:
                launcher.grads[:] = addresses[indices]

    def set_lookups(self, by_index: Mapping[int, sparse_rows.SparseRows]) -> None:
        """Those of every table that has a gradient. The caller keeps them alive."""
        for index, launcher in self._tables.items():
            launcher.take(by_index[index].words() if index in by_index else sparse_rows.NO_WORDS)

    def measure(self, by_rows: bool = False) -> None:
        """Give each launcher the norm of its own gradients, and perhaps that of each one."""
        for part in self._parts:
            part.launcher.measure()
            if by_rows:
                part.launcher.measure_rows()

    def set_norms(self, norms: Mapping[int, torch.Tensor]) -> None:
        """In place of what `measure` found for each row that has a gradient."""
        for launcher, indices, _ in self._parts:
            device, zero = launcher.norms.device, launcher.norms.new_zeros(())
            launcher.norms.copy_(
                torch.stack([moved(norms.get(index, zero), device) for index in np.r_[indices].tolist()])
            )

    def norms(self) -> list[tuple[int, torch.Tensor]]:
        """What `measure` found, each after its bucket."""
        return [(part.bucket, part.launcher.shared[0]) for part in self._parts]

    def measured(self) -> list[Measured]:
        """What `measure` found for each row, before the next step overwrites it."""
        return [Measured(*launcher.measured(), launcher.grads != 0, indices) for launcher, indices, _ in self._parts]

    def share(self, stats: GradSummary, loss_scaled: bool) -> None:
        """Give every launcher a loss scaler's findings, and the norm if that is a tensor."""
        for part in self._parts:
            shared = part.launcher.shared
            for index, value in enumerate(stats):
                if isinstance(value, torch.Tensor):
                    shared[index].copy_(value.reshape(()), non_blocking=not shared.is_cpu)
                elif index and loss_scaled:
                    shared[index].fill_(value)

    def share_coupled(self, start: int, values: torch.Tensor) -> None:
        """Give the launchers that read them some of the totals and shared slots, which follow the statistics."""
        for part in self._parts:
            if len(shared := part.launcher.shared) > _STATS:
                shared[_STATS + start : _STATS + start + len(values)].copy_(values, non_blocking=not shared.is_cpu)

    def stats(self) -> GradSummary:
        """Those of the last run, as tensors of their own."""
        return GradSummary(*self._parts[0].launcher.shared[:_STATS].clone())

    def run(self) -> None:
        for launcher, number, passes, _ in self._straight:
            launcher.run(number, 0, passes)
