"""Between a slot's values and the tensors that code them, outside a step."""

from collections.abc import Iterator, Sequence

import torch

from steepest.backends.torch.operations import loaded
from steepest.formats import codecs
from steepest.formats.codecs import Codec
from steepest.formats.entries import Form
from steepest.trace import bits
from steepest.trace.graph import BLOCK, Value

_PIECE = 1024 * BLOCK  # elements converted at a time, which bounds the temporaries


def zeros(form: Form, param: torch.Tensor) -> dict[str, torch.Tensor]:
    """Every codec decodes these as 0."""
    return {x.key: torch.zeros(x.shape(param.shape), dtype=x.dtype, device=param.device) for x in form}


def encoded(
    form: Form, value: torch.Tensor, param: torch.Tensor, divisor: tuple[torch.Tensor, Codec | None] | None = None
) -> dict[str, torch.Tensor]:
    """Rounded to nearest. A `form` that has a `divisor` needs that one's values, and its codec."""
    entries, codec, spec = zeros(form, param), form[0].codec, form[0].divisor
    assert codec is not None
    sizes = divisor[0].expand(value.shape).reshape(-1).split(_PIECE) if divisor else ()
    for index, (piece, *targets) in enumerate(_pieces(value, form, list(entries.values()))):
        piece = piece.to(param.device, torch.float32)
        if divisor and spec:
            parts: Sequence[Value] = codecs.encode_ratio(piece, sizes[index].to(piece), spec.holds, divisor[1], None)
        else:
            parts = codec.encode(piece, None)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(bits.packed(part) if target.dtype == torch.uint8 else part)
    return entries


def decoded(form: Form, parts: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The reverse. Ratios stay ratios."""
    value, codec = torch.empty(shape, dtype=dtype, device=parts[0].device), form[0].codec
    assert codec is not None
    for piece, *coded in _pieces(value, form, parts):
        values = [bits.unpacked(x, piece.shape) if x.dtype == torch.uint8 else loaded(x, torch.float32) for x in coded]
        piece.copy_(codec.decode(*values))
    return value


def unit(form: Form, divisor: torch.Tensor) -> torch.Tensor:
    """What the ratios of `form` count in, from the values of its divisor."""
    assert form[0].divisor is not None
    found: torch.Tensor = codecs.unit(divisor.float(), form[0].divisor.holds)
    return found


def _pieces(value: torch.Tensor, form: Form, parts: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching pieces of a slot's values and of the entries that code them."""
    lengths = [_PIECE, *(_PIECE // (entry.span or 1) for entry in form)]
    return zip(*(whole.reshape(-1).split(n) for whole, n in zip((value, *parts), lengths, strict=True)), strict=True)
