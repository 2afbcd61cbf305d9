"""One parameter's part in a step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from steepest.backends import quantized_grads
from steepest.formats.entries import GRAD, PARAM
from steepest.trace.graph import AXES, NIBBLES, Level

_ELEMENTS = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
    torch.uint8: NIBBLES,
}


class Axis(NamedTuple):
    """Ranks among which a parameter is cut, or that each have a copy."""

    group: Any
    dim: int | None = None  # counted from the end. None: copies
    lengths: tuple[int, ...] = ()  # of each rank's part
    order: torch.Tensor | None = None  # the positions that the parts hold, if not one after the other

    def cuts(self, level: Level) -> bool:
        """Whether the ranks have different parts of the parameter's values of `level`."""
        return self.dim is not None and level is not Level.OPAQUE and bool(level & AXES.get(self.dim, 1))

    def parts(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        """What each rank has of a value that it cuts."""
        assert self.dim is not None
        whole = whole if self.order is None else whole.index_select(self.dim, self.order.to(whole.device))
        return torch.split(whole, list(self.lengths), self.dim)

    def joined(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """The reverse of `parts`."""
        assert self.dim is not None
        whole = torch.cat(parts, self.dim)
        return whole if self.order is None else whole.index_select(self.dim, self.order.argsort().to(whole.device))


class Shard(Protocol):
    """Leads from this rank's part of a parameter's values of some level to the whole, and back."""

    @property
    def shape(self) -> torch.Size: ...

    def pieces(self, level: Level) -> int:
        """How many different parts there are."""

    def groups(self) -> Mapping[tuple[int, ...], Any]:
        """The process groups over which it is cut, by their members."""

    def axes(self) -> list[Axis]:
        """In the order in which its cuts are undone, and those with copies first."""

    def positions(self) -> tuple[Sequence[int], ...]:
        """Along each dimension, those that this rank has: a `range` where they follow each other."""

    def cut(self, whole: torch.Tensor, level: Level) -> torch.Tensor: ...


class Operands(NamedTuple):
    """The tensors that a step reads and writes for one parameter. Of a sharded one, they are this rank's parts."""

    name: str  # for messages
    param: torch.Tensor
    grad: torch.Tensor
    state: Mapping[str, torch.Tensor]
    group: int = 0
    seed: int = 0  # of the rounding noise: the parameter's index among all
    bucket: int = 0  # the squares of each bucket have a weight of their own in a norm over several ranks
    shard: Shard | None = None

    def dtypes(self) -> dict[str, torch.dtype]:
        """Of the real numbers in each tensor, in the order of a program's buffers."""
        return {key: _ELEMENTS.get(tensor.dtype, tensor.dtype) for key, tensor in self.tensors().items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """By the buffers' names."""
        return by_names(self.grad, self.param, self.state)

    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.shard.shape if self.shard else self.param.shape)

    def size(self) -> int:
        """How many real numbers the parameter has."""
        return self.param.numel() * (1 + self.param.is_complex())


def by_names(grad: torch.Tensor, param: torch.Tensor, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """In the order of a program's buffers."""
    scales = {quantized_grads.SCALES.name: quantized_grads.scales_of(grad)} if grad.dtype == torch.int8 else {}
    return {GRAD: grad, PARAM: param, **state, **scales}
