"""Storage formats, written once for every rule and back end: 16-bit rounding, compensation and 8-bit codes."""

from typing import NamedTuple

import torch

from steepest import bits, ops
from steepest.graph import Value

_BFLOAT16_NAN = 0x7FC0
_SMALLEST_NORMAL_HALF = 2.0**-14
_SIGN = bits.word(0x80000000)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _mix(x: Value) -> Value:
    """The finaliser of Appleby's MurmurHash3: each input bit flips each output bit half the time."""
    x = (x ^ bits.shift_right(x, 16)) * bits.word(0x85EBCA6B)
    x = (x ^ bits.shift_right(x, 13)) * bits.word(0xC2B2AE35)
    return x ^ bits.shift_right(x, 16)


class Noise:
    """Draws 16 random bits for each element: a hash of the parameter's place, the step, the draw and the element."""

    def __init__(self, place: Value, step: Value, index: Value) -> None:
        self._place, self._step, self._index = place, step, index
        self._draws = 0
        self._hash: Value = None

    def draw(self) -> Value:
        self._draws += 1
        if self._draws % 2 == 0:
            return bits.shift_right(self._hash, 16)
        key = _mix(_mix(_mix(bits.to_int(self._step)) + self._place) + self._draws)
        self._hash = _mix(self._index + key)
        return self._hash & 0xFFFF


def _to_bfloat16(x: Value, push: Value) -> Value:
    """The stored bits of `x`, cut off after adding `push` to the 16 bits that are dropped."""
    return bits.choose(x != x, _BFLOAT16_NAN, bits.shift_right(bits.of_float(x) + push, 16))


def _half_offset(size: Value) -> Value:
    """Added to a float16 subnormal, it gives a number whose neighbours are as far apart, with 13 bits to drop."""
    return ops.where(size >= _SMALLEST_NORMAL_HALF, 0, _SMALLEST_NORMAL_HALF)


def _with_sign_of(x: Value, size: Value) -> Value:
    return bits.as_float(bits.of_float(size) ^ (bits.of_float(x) & _SIGN))


def _to_float16(x: Value, push: Value) -> tuple[Value, Value]:
    """As `_to_bfloat16`, but as a value; and what was cut off, in float32's last places."""
    offset = _half_offset(abs(x))
    exact = bits.of_float(abs(x) + offset)
    cut = (exact + bits.shift_right(push, 3)) & -0x2000
    return ops.where(x != x, x, _with_sign_of(x, bits.as_float(cut) - offset)), exact - cut


def round_stochastically(x: Value, dtype: torch.dtype, noise: Noise) -> Value:
    """What to store for `x` in 16 bits: one of its two neighbours, with the mean `x`."""
    return _to_bfloat16(x, noise.draw()) if dtype == torch.bfloat16 else _to_float16(x, noise.draw())[0]


def split_weight(x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The nearest 16-bit weight, and an int16 residual that makes it a float32 again."""
    if dtype == torch.bfloat16:
        return _to_bfloat16(x, 0x8000), bits.of_float(x)
    return _to_float16(x, (bits.of_float(x) & 0) | 0x8000)


def join_weight(weight: Value, residual: Value, dtype: torch.dtype) -> Value:
    """A residual is under half a last place of whatever weight is there, so an edited weight stays the truth."""
    if dtype == torch.bfloat16:
        joined = bits.as_float(bits.of_float(weight) + residual)
        return ops.where(joined != joined, weight, joined)  # a step below 0 or beyond inf gives a NaN's bits
    offset = _half_offset(bits.as_float(bits.of_float(abs(weight)) + residual))
    size = bits.as_float(bits.of_float(abs(weight) + offset) + residual) - offset
    return ops.where(size != size, weight, _with_sign_of(weight, size))


class Code(NamedTuple):
    """A value is its block's scale times a power of its 8-bit code: dense near 0, where most values are."""

    roots: int  # square roots from value to code
    signed: bool

    @property
    def _top(self) -> float:
        return 126.99 if self.signed else 254.99  # under the last code, so that no rounding error passes it

    def decode(self, codes: Value, scales: Value) -> Value:
        x = bits.to_float(codes if self.signed else codes & 0xFF)
        for _ in range(self.roots):
            x = x * (abs(x) if self.signed else x)
        return x * self._top ** -(2**self.roots) * bits.spread(scales, x)

    def encode(self, x: Value, noise: Noise | None) -> tuple[Value, Value]:
        """The codes, and each block's largest size. With `noise` the rounding is stochastic."""
        size = abs(x)
        scales = bits.block_max(size)
        largest = ops.maximum(scales, 2.0**-126)
        code = size
        for _ in range(self.roots):
            code, largest = ops.sqrt(code), ops.sqrt(largest)
        code = code * bits.spread(self._top / largest, x)
        if self.signed:
            code = _with_sign_of(x, code)
        else:
            # Rules divide by these. At 3, one is no smaller than the least signed value that is not 0,
            # each relative to its block, so that the neighbours of an outlier cannot take a giant step.
            code = ops.where((code < 3) & (size > 0), 3, code)
        if noise is not None:
            code = code + (bits.to_float(noise.draw()) * 2.0**-16 - (0.5 - 2.0**-17))
        return bits.of_float(code + _ROUNDER), scales


CODES = {"signed": Code(1, signed=True), "positive": Code(1, signed=False), "squared": Code(2, signed=False)}
"""For each `Slot.holds` that may be compact."""
