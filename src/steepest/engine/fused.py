"""Many parameters' steps on the kernels: one launcher for each back end, device and bucket of the norm."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.backends.table import EMPTY, Batch, Launcher
from steepest.engine.clipping import GradStats
from steepest.engine.operands import Operands
from steepest.graph import Program, Value


class Row(NamedTuple):
    """What a launcher needs to know of a parameter, beside its addresses."""

    backend: str
    device: torch.device
    bucket: int
    program: Program
    size: int
    group: int
    seed: int

    @staticmethod
    def of(operands: Operands, backend: str, program: Program) -> "Row":
        device = operands.param.device
        return Row(backend, device, operands.bucket, program, operands.size(), operands.group, operands.seed)


class _Part(NamedTuple):
    launcher: Launcher
    indices: np.ndarray | slice  # of its rows among all
    bucket: int


def _launcher_class(backend: str) -> type[Launcher]:
    """Imported on first use: LLVM and Triton are slow to load, and Triton may be missing."""
    launcher: type[Launcher] = importlib.import_module(f"steepest.backends.{backend}.launcher").Launcher
    return launcher


class Launchers:
    """Holds addresses and no tensor, so the caller must keep the tensors alive and in place while it runs.

    Args:
        rows: Each after its index.
        addresses: At each index, the address of the parameter and then those of its state.
        starts: Where each group's numbers start, and lastly how many there are.
    """

    def __init__(self, rows: Iterable[tuple[int, Row]], addresses: np.ndarray, starts: Sequence[int]) -> None:
        by_launcher: dict[tuple[str, torch.device, int], dict[Program, dict[int, tuple[int, ...]]]]
        by_launcher = defaultdict(lambda: defaultdict(dict))
        for index, (backend, device, bucket, program, size, group, seed) in rows:
            by_launcher[backend, device, bucket][program][index] = size, 0, starts[group], seed
        self._parts: list[_Part] = []
        for (backend, device, bucket), by_program in by_launcher.items():
            batches = [
                Batch.of(program, list(heads.values()), addresses.take(list(heads), 0))
                for program, heads in by_program.items()
            ]
            shared = torch.zeros(len(GradStats._fields), dtype=torch.float64, device=device)
            launcher = _launcher_class(backend)(batches, starts[-1], shared)
            order = [index for heads in by_program.values() for index in heads]
            is_run = order == list(range(len(order)))  # a slice is quicker to take on every step
            self._parts.append(_Part(launcher, slice(len(order)) if is_run else np.array(order), bucket))
        self.count = len(self._parts)

    @staticmethod
    def ready(steps: Sequence[tuple[Operands, Row]], numbers: Sequence[Value]) -> "Launchers":
        """For one use, on parameters of one group."""
        addresses = np.zeros((len(steps), max((len(row.program.columns) for _, row in steps), default=1)), np.int64)
        for own, (operands, _) in zip(addresses, steps, strict=True):
            tensors = (operands.grad, operands.param, *operands.state.values())
            own[: len(tensors)] = [tensor.data_ptr() or EMPTY for tensor in tensors][: len(own)]
        rows = enumerate(row._replace(group=0) for _, row in steps)
        launchers = Launchers(rows, addresses[:, 1:], [0, len(numbers)])
        launchers.set_numbers(numbers)
        launchers.set_grads(addresses[:, 0])
        return launchers

    def set_numbers(self, numbers: Sequence[Value]) -> None:
        for part in self._parts:
            part.launcher.set_numbers(numbers)

    def set_grads(self, addresses: np.ndarray) -> None:
        """The address of the gradient at each index, or 0 to leave that row out."""
        for launcher, indices, _ in self._parts:
            launcher.grads[:] = addresses[indices]

    def measure(self) -> None:
        """Give each launcher the norm of its own gradients."""
        for part in self._parts:
            part.launcher.measure()

    def norms(self) -> list[tuple[int, torch.Tensor]]:
        """What `measure` found, each after its bucket."""
        return [(part.bucket, part.launcher.shared[0]) for part in self._parts]

    def share(self, stats: GradStats, loss_scaled: bool) -> None:
        """Give every launcher a loss scaler's findings, and the norm if that is a tensor."""
        for part in self._parts:
            shared = part.launcher.shared
            for index, value in enumerate(stats):
                if isinstance(value, torch.Tensor):
                    shared[index].copy_(value.reshape(()), non_blocking=not shared.is_cpu)
                elif index and loss_scaled:
                    shared[index].fill_(value)

    def stats(self) -> GradStats:
        """Those of the last run, as tensors of their own."""
        return GradStats(*self._parts[0].launcher.shared.clone())

    def run(self) -> None:
        for part in self._parts:
            part.launcher.run()
