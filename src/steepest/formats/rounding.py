"""Values in 16 bits, written once for every rule and back end: rounding, its noise, and compensation."""

import torch

from steepest import ops
from steepest.trace import bits
from steepest.trace.graph import Kind, Node, Value, apply, sample

_SMALLEST_NORMAL_HALF = 2.0**-14
_SIGN = bits.word(0x80000000)
_GOLDEN = bits.word(0x9E3779B1)  # a prime near 2**32 over the golden ratio
_SAMPLES = 8


class Noise:
    """Draws up to 16 bits for each element: a hash of its parameter's seed, its index, the step and the draw.

    A new optimizer counts from 1 again, so the gradient goes in too: the element's own, and a few others, because
    its own may be 0 or one of a few 16-bit values. Ranks and resumed runs have the same gradients.
    """

    def __init__(self, seed: Value, step: Value, index: Value, grad: Value) -> None:
        self._seed, self._step, self._index, self._grad = seed, step, index, grad
        self._draws = 0
        self._of_tensor: Value = None
        self._spread: Value = None  # under the first key
        self._hash: Value = None

    def draw(self, width: int = 16) -> Value:
        self._draws += 1
        if self._draws % 2 == 0:
            return bits.shift_right(self._hash, 32 - width)
        if self._draws == 1:
            self._of_tensor = bits.mixed(bits.mixed(bits.to_int(self._step)) + self._seed)
            for part in range(_SAMPLES):
                self._of_tensor = (self._of_tensor ^ bits.of_float(sample(part, _SAMPLES))) * _GOLDEN
            self._spread = self._index * _GOLDEN + self._key(1) + bits.of_float(self._grad)
        # The key is well mixed and the rest is one-to-one, so an element's noise is uniform however little it mixes.
        spread = self._spread if self._draws == 1 else self._spread + (self._key(self._draws) - self._key(1))
        self._hash = (spread ^ bits.shift_right(spread, 16)) * bits.word(0x85EBCA6B)
        return self._hash & ((1 << width) - 1)

    def _key(self, draw: int) -> Value:
        return bits.mixed(self._of_tensor + draw)


def _to_bfloat16(x: Value, push: Value) -> Value:
    """The stored bits of `x`, cut off after adding `push` to the 16 bits that are dropped."""
    return bits.shift_right(bits.choose(x != x, -1, bits.of_float(x) + push), 16)  # all ones are a NaN too


def _half_offset(size: Value) -> Value:
    """Added to a float16 subnormal, it gives a number whose neighbours are as far apart, with 13 bits to drop."""
    return ops.where(size >= _SMALLEST_NORMAL_HALF, 0, _SMALLEST_NORMAL_HALF)


def with_sign_of(x: Value, size: Value) -> Value:
    return bits.as_float(bits.of_float(size) ^ (bits.of_float(x) & _SIGN))


def _to_float16(x: Value, push: Value) -> tuple[Value, Value]:
    """As `_to_bfloat16`, but as a value; and what was cut off, in float32's last places."""
    offset = _half_offset(abs(x))
    exact = bits.of_float(abs(x) + offset)
    cut = (exact + bits.shift_right(push, 3)) & -0x2000
    return ops.where(x != x, x, with_sign_of(x, bits.as_float(cut) - offset)), exact - cut


def round_stochastically(x: Node, dtype: torch.dtype, noise: Noise, differentiable: bool) -> Value:
    """What to store for `x` in 16 bits: one of its two neighbours, with the mean `x`, and perhaps its derivative."""
    stored = _to_bfloat16(x, noise.draw()) if dtype == torch.bfloat16 else _to_float16(x, noise.draw())[0]
    if not differentiable:
        return stored
    rounded = bits.as_float(stored << 16) if dtype == torch.bfloat16 else stored
    return x + apply("detach", ops.where(rounded == x, 0, rounded - x))


def as_stored(x: Node, dtype: torch.dtype) -> Value:
    """The value that a tensor of `dtype` holds once `x`, which may be its bits, has been stored there."""
    if x.kind is Kind.BITS:
        return bits.as_float(x << 16)
    if dtype.itemsize > 2:
        return x
    odd = bits.shift_right(bits.of_float(x), 16 if dtype == torch.bfloat16 else 13) & 1  # a tie goes to the even one
    if dtype == torch.bfloat16:
        return bits.as_float(_to_bfloat16(x, odd + 0x7FFF) << 16)
    return _to_float16(x, (odd + 0xFFF) << 3)[0]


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
    return ops.where(size != size, weight, with_sign_of(weight, size))
