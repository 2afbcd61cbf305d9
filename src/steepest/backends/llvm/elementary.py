"""Elementary functions of float32 as plain arithmetic. LLVM would call the C library once for every lane."""

import math
from collections.abc import Callable, Sequence

from steepest import ops
from steepest.trace import bits
from steepest.trace.graph import Value

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 355 / 512  # short enough that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_SIGN = bits.word(0x80000000)
_ROOT_HALF = 0x3F3504F3
_HALF_PI = (201 / 2**7, 2029 / 2**22, 1297 / 2**34)  # in parts so short that their multiples are exact
LARGEST_ANGLE = 8192.0
"""Beyond it they are not."""


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _with_sign(magnitude: Value, source: Value) -> Value:
    return bits.as_float(bits.of_float(magnitude) | (bits.of_float(source) & _SIGN))


def exp(x: Value) -> Value:
    x = ops.clamp(x, -104, 89)
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    rest = _series(x - n * _LN2_HIGH - n * _LN2_LOW, [1 / math.factorial(k) for k in range(8)])
    whole = bits.of_float(shifted)
    half = bits.shift_right(whole, 1)  # 2**n in two factors, as it may itself be out of range
    return rest * bits.as_float((half + 127) << 23) * bits.as_float((whole - half + 127) << 23)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    raw = bits.of_float(ops.where(subnormal, x * 2.0**24, x)) + (0x3F800000 - _ROOT_HALF)
    exponent = bits.to_float(bits.shift_right(raw, 23)) - ops.where(subnormal, 151, 127)
    mantissa = bits.as_float((raw & 0x7FFFFF) + _ROOT_HALF)
    s = (mantissa - 1) / (mantissa + 1)
    result = exponent * math.log(2) + s * _series(s * s, [2 / k for k in range(1, 11, 2)])
    return ops.where(x == 0, -math.inf, ops.where(x < 0, math.nan, ops.where(x < math.inf, result, x)))


def tanh(x: Value) -> Value:
    near_zero = x * _series(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return ops.where(abs(x) < 0.35, near_zero, _with_sign(1 - 2 / (exp(2 * abs(x)) + 1), x))


def atan2(y: Value, x: Value) -> Value:
    low, high = ops.minimum(abs(x), abs(y)), ops.maximum(abs(x), abs(y))
    ratio = ops.where(high == 0, 0, ops.where(low == high, 1, low / high))
    far = ratio > math.tan(math.pi / 8)
    z = ops.where(far, (ratio - 1) / (ratio + 1), ratio)
    angle = z * _series(z * z, [(-1) ** k / (2 * k + 1) for k in range(9)]) + far * (math.pi / 4)
    angle = ops.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign(ops.where(bits.to_float(bits.of_float(x)) < 0, math.pi - angle, angle), y)


def _wave(x: Value, quarters: int) -> Value:
    """The sine of an angle that is so many quarter turns on."""
    shifted = x * (2 / math.pi) + _ROUNDER
    for part in (*_HALF_PI, math.pi / 2 - sum(_HALF_PI)):
        x = x - (shifted - _ROUNDER) * part
    sine, cosine = (_series(x * x, [(-1) ** k / math.factorial(2 * k + odd) for k in range(6)]) for odd in (1, 0))
    quadrant = bits.of_float(shifted) + quarters
    size = ops.where(bits.to_float(quadrant & 1) > 0, cosine, x * sine)
    return bits.as_float(bits.of_float(size) ^ ((quadrant & 2) << 30))


def _is_whole(x: Value) -> Value:
    return (abs(x) >= 2.0**23) | (abs(x) + 2.0**23 - 2.0**23 == abs(x))


def power(base: Value, exponent: Value) -> Value:
    size = ops.where((exponent == 0) | (abs(base) == 1), 1, exp(exponent * log(abs(base))))
    whole = _is_whole(exponent)
    signed = ops.where(whole & ~_is_whole(exponent * 0.5), _with_sign(size, base), size)
    return ops.where((base < 0) & (base > -math.inf) & ~whole, math.nan, signed)


FUNCTIONS: dict[str, Callable[..., Value]] = {"exp": exp, "log": log, "tanh": tanh, "atan2": atan2, "pow": power}
FUNCTIONS |= {"sin": lambda x: _wave(x, 0), "cos": lambda x: _wave(x, 1)}
