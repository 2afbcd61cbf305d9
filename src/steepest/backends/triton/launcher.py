"""Runs programs over a table on a GPU, without ever waiting for it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from steepest.backends import table
from steepest.backends.triton import emit, runtime

_captured: list[object] = []  # a CUDA graph holds only addresses, and there is no telling when it is last replayed
_prologue, _body, _squares = functools.cache(emit.prologue), functools.cache(emit.body), functools.cache(emit.squares)


class _Call(NamedTuple):
    """A launch. The addresses of parts of the head go between its arguments."""

    launch: runtime.Launch
    before: tuple[int, ...]
    offsets: tuple[int, ...]
    after: tuple[int, ...]


class Launcher(table.Launcher):
    def __init__(self, batches: Sequence[table.Batch], numbers: int, shared: torch.Tensor) -> None:
        if runtime.interpreting() and not shared.is_cpu:
            raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot read a GPU's memory by address")
        super().__init__(batches, numbers, shared)
        self._device, self._batches = shared.device, batches
        self._grad_offsets = list(
            itertools.accumulate((8 * len(batch.rows) for batch in batches[:-1]), initial=8 * numbers)
        )
        self._buffers = [shared]
        self._on_device: list[tuple[int, torch.Tensor]] = []
        self._sent = shared  # the device's copy of the head, once there is one
        self._sent_bytes = b""
        self._stream: int | None = None

    def set_numbers(self, numbers: Sequence[float | torch.Tensor]) -> None:
        """A number on a GPU is copied there, before each launch, so that a replayed graph follows it."""
        self._on_device = [
            (index, number.detach().reshape(()))
            for index, number in enumerate(numbers)
            if isinstance(number, torch.Tensor) and not number.is_cpu
        ]
        on_host = list(numbers)
        for index, _ in self._on_device:
            on_host[index] = 0.0
        super().set_numbers(on_host)

    def measure(self) -> None:
        self._on_its_device(lambda: self._launch(self._norm_calls))

    def run(self) -> None:
        self._on_its_device(lambda: self._launch(self._step_calls, self._on_device))

    def _on_its_device(self, work: Callable[[], None]) -> None:
        if self.shared.is_cpu or torch.cuda.current_device() == self._device.index:
            work()
        else:
            with torch.cuda.device(self._device):
                work()

    def _launch(self, calls: list[_Call], numbers: Sequence[tuple[int, torch.Tensor]] = ()) -> None:
        stream, capturing = 0, False
        if not self.shared.is_cpu:
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
            capturing = torch.cuda.is_current_stream_capturing()
            if stream != self._stream and not capturing:
                for buffer in self._buffers:
                    buffer.record_stream(torch.cuda.current_stream())
        current = self.head.tobytes()
        if current != self._sent_bytes or capturing or stream != self._stream:
            # Each copy is a new allocation, so none is overwritten while a launch may read it.
            staged = self._staged(self.head)
            self._sent = staged.to(self._device, non_blocking=True)
            if capturing:
                _captured.append((self, staged, self._sent))
            self._sent_bytes, self._stream = (
                b"" if capturing else current,
                stream,
            )  # a captured copy has not happened yet
        if numbers:
            floats = self._sent.view(torch.float64)
            torch._foreach_copy_([floats[index] for index, _ in numbers], [number for _, number in numbers], True)
        head = self._sent.data_ptr()
        for launch, before, offsets, after in calls:
            launch(*before, *[head + offset for offset in offsets], *after, stream=stream)

    def _staged(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.shared.is_cpu else tensor.pin_memory()

    def _kept(self, content: np.ndarray | int) -> int:
        """The address on the device of a copy of `content`, or of room for so many float64 values."""
        if isinstance(content, int):
            self._buffers.append(self.shared.new_empty(content))
        else:
            self._buffers.append(self._staged(content).to(self._device, non_blocking=True))
        self._stream = None
        return self._buffers[-1].data_ptr()

    @functools.cached_property
    def _norm_calls(self) -> list[_Call]:
        tables = [table.chunked(batch.rows[:, : table.ADDRESSES], emit.NORM_CHUNK) for batch in self._batches]
        chunks = sum(len(chunk_rows) for _, chunk_rows in tables)
        partials = address = self._kept(chunks)
        calls = []
        for batch, (rows, chunk_rows), grads in zip(self._batches, tables, self._grad_offsets, strict=True):
            launch = runtime.launch_of(_squares(batch.program.columns[0].dtype), len(chunk_rows), self._device)
            calls.append(_Call(launch, (self._kept(rows), self._kept(chunk_rows)), (grads,), (address,)))
            address += 8 * len(chunk_rows)
        launch = runtime.launch_of(emit.root_of_sum(), 1, self._device)
        return [*calls, _Call(launch, (partials, chunks), (), (self.shared.data_ptr(),))]

    @functools.cached_property
    def _step_calls(self) -> list[_Call]:
        calls = []
        for (program, rows), grads in zip(self._batches, self._grad_offsets, strict=True):
            words, chunk_rows = table.chunked(rows, emit.CHUNK)
            address, coefficients = self._kept(words), self._kept(len(rows) * len(program.coefficients))
            prologue = runtime.launch_of(_prologue(program), -(-len(rows) // emit.PROLOGUE_ROWS), self._device)
            body = runtime.launch_of(_body(program), len(chunk_rows), self._device)
            calls.append(_Call(prologue, (address, len(rows)), (0, grads), (self.shared.data_ptr(), coefficients)))
            calls.append(_Call(body, (address, self._kept(chunk_rows)), (grads,), (coefficients,)))
        return calls
