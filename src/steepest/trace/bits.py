"""Operations on 32-bit integers and on blocks of elements, for storage formats. They are not for rules.

Integers wrap around, and take `+ - * & | ^ <<` as operators. As tensors they are int32.
"""

import math
from collections.abc import Sequence

import torch

from steepest.trace.graph import BLOCK, Node, Value, apply


def word(value: int) -> int:
    """A constant of up to 32 bits, as the signed number that an int32 tensor takes."""
    return (value + 2**31) % 2**32 - 2**31


def of_float(x: Value) -> Value:
    """The bits of `x` as a float32."""
    return apply("to_bits", x) if isinstance(x, Node) else x.detach().float().view(torch.int32)


def as_float(x: Value) -> Value:
    """The float32 whose bits are `x`."""
    return apply("from_bits", x) if isinstance(x, Node) else x.view(torch.float32)


def to_int(x: Value) -> Value:
    """The low 32 bits of a whole number."""
    return apply("to_int", x) if isinstance(x, Node) else x.long().int()


def to_float(x: Value) -> Value:
    """The value of a signed integer."""
    return apply("to_float", x) if isinstance(x, Node) else x.float()


def shift_right(x: Value, count: int) -> Value:
    """With zeros coming in."""
    return apply("shr", x, count) if isinstance(x, Node) else (x >> count) & ((1 << (32 - count)) - 1)


def mixed(x: Value) -> Value:
    """The finaliser of Appleby's MurmurHash3: each input bit flips each output bit half the time."""
    x = (x ^ shift_right(x, 16)) * word(0x85EBCA6B)
    x = (x ^ shift_right(x, 13)) * word(0xC2B2AE35)
    return x ^ shift_right(x, 16)


def choose(condition: Node, a: Value, b: Value) -> Node:
    """`ops.where` for integers."""
    return apply("where", condition, a, b)


def samples(grad: torch.Tensor, count: int) -> torch.Tensor:
    """The values of so many nodes `graph.sample`."""
    flat = grad.reshape(-1) if grad.numel() else grad.new_zeros(1)
    return torch.stack([flat[(2 * part + 1) * flat.shape[0] // (2 * count)] for part in range(count)])


def block_max(x: Value) -> Value:
    """The largest size in each run of `BLOCK` elements, in row-major order. NaN wins."""
    if isinstance(x, Node):
        return apply("block_max", abs(x))
    return torch.nn.functional.pad(x.abs().reshape(-1), (0, -x.numel() % BLOCK)).view(-1, BLOCK).amax(1)


def spread(per_block: Value, like: Value) -> Value:
    """Each block's value at each of its elements."""
    if isinstance(per_block, Node):
        return per_block
    return per_block[:, None].expand(-1, BLOCK).reshape(-1)[: like.numel()].view(like.shape)


def unpacked(pairs: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The elements in a tensor of `NIBBLES`."""
    return torch.stack((pairs & 15, pairs >> 4), -1).view(-1)[: math.prod(shape)].view(shape).int()


def packed(x: torch.Tensor) -> torch.Tensor:
    """The reverse, of the low 4 bits. A spare half of a byte is 0."""
    low, high = torch.nn.functional.pad(x.reshape(-1).to(torch.uint8), (0, x.numel() % 2)).view(-1, 2).unbind(1)
    return (low & 15) | (high << 4)
