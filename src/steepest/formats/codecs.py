"""State in 8 and 4 bits: a code for each element and a scale for each block, written once for every back end."""

import abc
import struct
from collections.abc import Callable
from typing import Protocol

import torch

from steepest import ops
from steepest.formats.rounding import Noise, with_sign_of
from steepest.rules.base import INT4
from steepest.trace import bits
from steepest.trace.graph import Level, Value

QUANTIZED = (INT4, torch.int8)
"""The values of `state_dtype` that select a codec."""
_HALF_A_CODE = 0x2000
_TINY = 2.0**-126
_ONE, _INFINITY = 0x3F800000, 0x7F800000  # the bits of these floats


def _whole(code: Value, push: Value, zero: int = 0) -> Value:
    """A code in (-128, 255) plus `zero`, cut off after adding `push`, in the low byte."""
    return bits.shift_right(bits.of_float(code + (768.0 + zero)) + push, 14)  # there a float32 has 14 bits of fraction


def _push(noise: Noise | None) -> Value:
    return _HALF_A_CODE if noise is None else noise.draw(14)


class Codec(Protocol):
    """Stores a slot's values in other tensors. As in `steepest.bits`, it takes and gives integers as int32."""

    description: str

    @property
    def parts(self) -> tuple[tuple[str, Level, torch.dtype], ...]:
        """For each tensor, what its key adds to the slot's name, its level and its dtype."""

    @property
    def decode(self) -> Callable[..., Value]:
        """From a value for each part."""

    def encode(self, x: Value, noise: Noise | None) -> tuple[Value, ...]:
        """A value for each part. Without `noise` it rounds to nearest."""


class ByteCode(abc.ABC):
    description = "int8 codes and float32 scales"
    parts = (("_codes", Level.ELEMENT, torch.int8), ("_scales", Level.BLOCK, torch.float32))
    _roots = 1  # how many square roots lie between a value and its code

    @abc.abstractmethod
    def _code(self, x: Value, largest: Value) -> Value:
        """Before rounding. `largest` is above 0, and no size in its block is above it."""

    def encode(self, x: Value, noise: Noise | None) -> tuple[Value, Value]:
        scales = bits.block_max(x)
        code = self._code(x, ops.maximum(scales, _TINY))
        return _whole(code, _push(noise)), scales

    def amend(self, x: Value, noise: Noise, idle: Value) -> tuple[Value, Value]:
        """As `encode`, where the `idle` elements have only been decoded, and may be again on any number of steps.

        Idle state does not decay, so new roundings would add up. Between these scales codes double or halve exactly,
        so an idle value is rounded only by a scale that is larger than any before.
        """
        largest, rung = bits.block_max(x), 1 << 23 + self._roots
        scales = ops.where(largest < 2.0**120, bits.as_float((bits.of_float(largest) + (rung - 1)) & -rung), largest)
        code = self._code(x, ops.maximum(scales, _TINY))
        return _whole(code, bits.choose(idle, _HALF_A_CODE, noise.draw(14))), scales


class SignedCode(ByteCode):
    """A value is its block's largest size times the signed square of its code: dense near 0, where most are."""

    _TOP = 126.99  # under the last code, so that no rounding error passes it

    def decode(self, codes: Value, scales: Value) -> Value:
        code = bits.to_float(codes)
        return code * abs(code) * bits.spread(scales * self._TOP**-2, code)

    def _code(self, x: Value, largest: Value) -> Value:
        root = with_sign_of(x, ops.sqrt(abs(x)))
        return root * bits.spread(self._TOP / ops.sqrt(largest), x)


class PositiveCode(ByteCode):
    """A value is its block's largest times about the 2nd or 4th power of its code.

    Shifting a float's bits halves its logarithm. That gives a root, in straight pieces, which one instruction
    takes and one undoes; true roots would keep the processor's divider busy for longer than the memory.
    """

    _TOP = 254.99

    def __init__(self, roots: int) -> None:
        self._roots = roots
        (root_of_one,) = struct.unpack("f", struct.pack("I", 0x3F800000 >> roots))
        self._unit: float = root_of_one / self._TOP
        # Rules divide by these, so none that is above 0 may fall under about code 6. That is as small beside its
        # block as signed code 3, the size of that code's noise, so the neighbours of an outlier take no giant step.
        self.least = (6 / self._TOP) ** (2**roots)

    def decode(self, codes: Value, scales: Value) -> Value:
        root = bits.to_float(codes & 0xFF) * self._unit
        return bits.as_float(bits.of_float(root) << self._roots) * bits.spread(scales, root)

    def _code(self, x: Value, largest: Value) -> Value:
        share, least = x * bits.spread(1 / largest, x), ops.where(x > 0, self.least, 0)
        root = bits.as_float(bits.shift_right(bits.of_float(ops.where(share > least, share, least)), self._roots))
        return root * (1 / self._unit)


class SignedNibble:
    """Seven sizes on each side of 0, up to the block's largest: evenly spaced, or with `is_curved` as their squares."""

    description = "4-bit codes in uint8, and float32 scales"
    _TOP = 6.999

    def __init__(self, suffix: str, is_curved: bool) -> None:
        self.parts = ((suffix, Level.ELEMENT, torch.uint8), ("_scales4", Level.BLOCK, torch.float32))
        self._is_curved = is_curved

    def decode(self, codes: Value, scales: Value) -> Value:
        code = bits.to_float(codes) - 8
        if self._is_curved:
            return code * abs(code) * bits.spread(scales * self._TOP**-2, code)
        return code * bits.spread(scales * (1 / self._TOP), code)

    def encode(self, x: Value, noise: Noise | None, bound: Value = None) -> tuple[Value, Value]:
        """The scales are those of `bound`, if given, which is nowhere smaller in size."""
        scales = bits.block_max(x if bound is None else bound)
        largest = ops.maximum(scales, 8 * _TINY)
        if self._is_curved:
            x, largest = with_sign_of(x, ops.sqrt(abs(x))), ops.sqrt(largest)
        return _whole(x * bits.spread(self._TOP / largest, x), _push(noise), zero=8), scales


class PositiveNibble:
    """Code 0 is 0. The others go from the block's smallest value above 0 to its largest, by equal ratios.

    A float's bits stand for its logarithm, so a block's gap between two codes is a difference of bits. No value
    is stored as less than `least` times the largest: rules divide by it.
    """

    description = "4-bit codes in uint8, float32 scales and int32 gaps"
    parts = (
        ("_codes4", Level.ELEMENT, torch.uint8),
        ("_scales4", Level.BLOCK, torch.float32),
        ("_gaps4", Level.BLOCK, torch.int32),
    )

    def __init__(self, least: float) -> None:
        self.least = least

    def decode(self, codes: Value, scales: Value, gaps: Value) -> Value:
        share = bits.as_float(codes * bits.spread(gaps, codes) + bits.spread(_ONE - 15 * gaps, codes))
        return ops.where(bits.to_float(codes) > 0, share, 0) * bits.spread(scales, codes)

    def encode(self, x: Value, noise: Noise | None) -> tuple[Value, Value, Value]:
        scales, is_positive = bits.block_max(x), x >= _TINY
        inverse = 1 / ops.maximum(scales, _TINY)
        lowest = _mirrored(bits.block_max(ops.where(is_positive, _mirrored(x), 0))) * inverse
        gaps = bits.to_int(_below_one(_between(lowest, self.least, 0.999)) * (1 / 14))
        code = 15 - _below_one(x * bits.spread(inverse, x)) * bits.spread(1 / bits.to_float(gaps), x)
        return _whole(ops.where(is_positive, _between(code, 1, 15), 0), _push(noise)), scales, gaps


def _between(x: Value, low: float, high: float) -> Value:
    """Unlike `ops.clamp`, it keeps no NaN, which takes fewer instructions."""
    x = ops.where(x > low, x, low)
    return ops.where(x < high, x, high)


def _mirrored(x: Value) -> Value:
    """Reverses the order of positive floats, and undoes itself."""
    return bits.as_float(_INFINITY - bits.of_float(x))


def _below_one(x: Value) -> Value:
    """By how many last places."""
    return bits.to_float(_ONE - bits.of_float(x))


def encode_ratio(x: Value, divisor: Value, holds: str, codec: Codec | None, noise: Noise | None) -> tuple[Value, Value]:
    """`x` as a `RATIO` to a divisor that `codec` is about to store.

    That is not yet rounded, so its rounding leaves the step as it is. But where it will be lifted to its floor, the
    ratio shrinks to match. The scale does not wait for that, which would take another pass over the block.
    """
    own = unit(divisor, holds)
    ratio = shrunk = x / own
    if isinstance(codec, PositiveCode | PositiveNibble):
        share = own * bits.spread(1 / unit(bits.block_max(divisor) * codec.least, holds), own)
        shrunk = ratio * ops.where(share < 1, share, 1)
    return RATIO.encode(shrunk, noise, bound=ratio)


def unit(divisor: Value, holds: str) -> Value:
    """What a momentum is divided by before it becomes a `RATIO`: about what its rule divides it by, and never 0."""
    if holds == "squared":
        return bits.as_float(bits.shift_right(bits.of_float(divisor), 1) + (_ONE >> 1))
    return divisor + 2.0**-63


BYTES: dict[str, Codec] = {"signed": SignedCode(), "positive": PositiveCode(1), "squared": PositiveCode(2)}
"""By what a slot holds."""
RATIO = SignedNibble("_ratios4", is_curved=False)
"""For a momentum in units of its divisor. Those of a block are of one size however its gradients differ."""
NIBBLES: dict[str, Codec] = {
    "signed": SignedNibble("_codes4", is_curved=True),
    "positive": PositiveNibble(2.0**-10),
    "squared": PositiveNibble(2.0**-20),
}
CAUTIOUS_NIBBLES = NIBBLES | {"positive": PositiveNibble(2.0**-4), "squared": PositiveNibble(2.0**-8)}
"""Beside 4-bit signed codes that are no ratios. Their least step is 1/49 of the scale, and may be divided by these."""
