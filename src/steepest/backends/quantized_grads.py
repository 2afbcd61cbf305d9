"""A gradient in 8 bits, as every back end reads it.

One allocation has an int8 code for each element, in row-major order and padded to whole blocks, and then a float32
scale for each block. So the address of the codes is all that a kernel needs. A value is its scale times the signed
square of its code. The codes beyond `TOP` are the infinities and NaN.
"""

import math
from collections.abc import Sequence

import torch

from steepest import ops
from steepest.trace import bits, graph
from steepest.trace.graph import BLOCK, Buffer, Level, Value
from steepest.trace.passes import Pass, Reduction

SCALES = Buffer("<grad scales>", torch.float32, Level.BLOCK)
"""The last buffer of a program whose gradient is int8. A table has no field for its address."""
TOP = 126
_LEAST_SCALE = 2.0**-108  # never 0, which would make NaN of an infinity, even once a loss scale is taken out


def empty(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Codes, with room for their scales."""
    size = math.prod(shape)
    memory = torch.empty(-(-size // BLOCK) * (BLOCK + SCALES.dtype.itemsize), dtype=torch.int8, device=device)
    return memory[:size].view(tuple(shape))


def scales_of(codes: torch.Tensor) -> torch.Tensor:
    blocks = -(-codes.numel() // BLOCK)
    return codes.as_strided((blocks * SCALES.dtype.itemsize,), (1,), blocks * BLOCK).view(SCALES.dtype)


def decode(codes: Value, scales: Value) -> Value:
    code = bits.to_float(codes)
    return code * ops.where(abs(code) > TOP, (code + 128) * math.inf, abs(code)) * bits.spread(scales, code)


def encode(x: Value, uniform: Value) -> tuple[Value, Value]:
    """Codes and scales. With noise that is `uniform` between 0 and 1, they stand for `x` on average."""
    is_finite = abs(x) < math.inf
    scales = ops.maximum(bits.block_max(ops.where(is_finite, x, 0)) * TOP**-2, _LEAST_SCALE)
    square = abs(x) * bits.spread(1 / scales, x)
    square = ops.where(square < TOP**2, square, TOP**2)
    below = ops.floor(ops.sqrt(square))
    size = ops.where(uniform * (2 * below + 1) < square - below * below, below + 1, below)
    size = ops.where(is_finite, size, ops.where(x == x, TOP + 1, TOP + 2))
    return bits.of_float(ops.where(x < 0, -size, size) + 3 * 2.0**22), scales  # there a float's low bits are the code


def _squares() -> Pass:
    codes = Buffer("", torch.int8, Level.ELEMENT)
    values = decode(graph.load(codes), graph.load(SCALES))
    total = Reduction(Buffer("<squares>", torch.float64, Level.TENSOR), "squares", values)
    return Pass((codes, SCALES), {}, None, torch.float32, (total,))


SQUARES = graph.within(None, _squares)
"""The pass that adds up the squares of such a gradient, for its norm."""
