"""The memory behind a quantized gradient and all its views."""

from collections.abc import Callable

import torch

from steepest.backends import quantized_grads
from steepest.gradients import kernels
from steepest.tensors import layout
from steepest.trace.graph import BLOCK, Value


class Store:
    """It passes for memory in the layout of `like`. The codes are row-major whatever that is.

    Args:
        clock: Gives the parameter's index and its count of steps, so that a resumed run rounds as the first would have.
    """

    def __init__(self, like: torch.Tensor, backend: str, clock: Callable[[], tuple[int, Value]]) -> None:
        self.shape, self.dtype, self.device, self.backend = like.shape, like.dtype, like.device, backend
        self.is_row_major = like.is_contiguous() or not layout.is_dense(like)
        self.strides = layout.dense_strides(like.shape, range(like.ndim)) if self.is_row_major else like.stride()
        self.whole = range(like.numel())
        self.plain: torch.Tensor | None = None  # flat. It takes the place of the codes where values must stay exact
        self._clock, self._writes = clock, 0
        self._allocate()

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self.codes = quantized_grads.empty(self.shape, self.device)
            self.scales = quantized_grads.scales_of(self.codes)

    def span(self, start: int, stop: int) -> range:
        """What must be decoded, and encoded again, to reach these offsets."""
        if self.plain is not None or not self.is_row_major:
            return self.whole
        return self.whole[start // BLOCK * BLOCK : -(-stop // BLOCK) * BLOCK]

    def read(self, span: range) -> torch.Tensor:
        """Flat. If it is `plain` itself, a write needs nothing more."""
        if self.plain is not None:
            return self.plain
        memory = torch.empty(len(span), dtype=self.dtype, device=self.device)
        kernels.run("decode", self._shaped(memory), *self._blocks(span), self.backend)
        return memory

    def write(self, span: range, memory: torch.Tensor) -> None:
        if self.plain is None:
            self.take("encode", self._shaped(memory), span)

    def take(self, job: kernels.Job, values: torch.Tensor, span: range, factor: Value = 1) -> None:
        values = values if layout.is_dense(values) else values.contiguous()
        kernels.run(job, values, *self._blocks(span), self.backend, factor, (*self._clock(), self._writes))
        self._writes += 1

    def zero(self) -> None:
        self._writes = 0
        self.codes.zero_()
        self.scales.fill_(1)

    def hold(self, memory: torch.Tensor) -> None:
        """Keep exact values until the next backward pass. Ranks that have exchanged them must not round apart."""
        if self.plain is None:
            del self.codes, self.scales
        self.plain = memory

    def replaced_by(self, values: torch.Tensor) -> "Store":
        other = Store(values, self.backend, self._clock)
        dense = values.detach() if layout.is_dense(values) else values.detach().contiguous()
        other.hold(dense.as_strided((values.numel(),), (1,)))
        return other

    def quantize(self) -> None:
        if (memory := self.plain) is not None:
            self._allocate()
            self.plain, self._writes = None, 0
            self.write(self.whole, memory)

    def _shaped(self, memory: torch.Tensor) -> torch.Tensor:
        return memory if self.is_row_major else memory.as_strided(self.shape, self.strides)

    def _blocks(self, span: range) -> tuple[torch.Tensor, torch.Tensor]:
        if span == self.whole:
            return self.codes, self.scales
        return self.codes.view(-1)[span.start : span.stop], self.scales[span.start // BLOCK : -(-span.stop // BLOCK)]
