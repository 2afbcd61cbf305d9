"""Helpers for the tests of low precision: the stored format as docs/memory.md gives it, and a gauge of memory."""

from itertools import accumulate

import torch

BLOCK = 256
POWERS = {"positive": 2, "squared": 4}


def decode(codes, scales, holds):
    """The flat float64 values of 8-bit state."""
    codes = codes.cpu().reshape(-1).double()
    scales = scales.cpu().double().repeat_interleave(BLOCK)[: len(codes)]
    if holds == "signed":
        return scales * codes * codes.abs() / 126.99**2
    power, codes = POWERS[holds], codes % 256
    t = (2 - 1 / power) * codes / 254.99
    exponent = t.log2().floor()
    y = power * (exponent + t / 2**exponent - 2) + 1
    return torch.where(codes == 0, 0, scales * 2 ** y.floor() * (1 + y - y.floor()))


def slot(state, name, holds):
    return decode(state[f"{name}_codes"], state[f"{name}_scales"], holds)


def block_max(values):
    return torch.stack([block.abs().max() for block in values.reshape(-1).split(BLOCK)])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(*(t.detach().reshape(-1).view(torch.uint8) for t in (a, b)))


def snapshot(optimizer):
    """A copy of every weight and every entry of the state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    entries = [{"param": param, **optimizer.state.get(param, {})} for param in params]
    return {(index, key): value.detach().clone() for index, each in enumerate(entries) for key, value in each.items()}


def assert_identical(a, b):
    assert a.keys() == b.keys()
    assert [key for key in a if not same_bits(a[key], b[key])] == []


def peak_bytes(work):
    """The most bytes that torch's allocators held during `work()`, beyond what they held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
