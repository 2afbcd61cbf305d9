"""Helpers for the tests of low precision: the stored format as the manual gives it, and a gauge of memory."""

from itertools import accumulate

import torch

import steepest
from tests.support import make_params, train

SIZE = 4096  # the smallest tensor that gets coded state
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


def nibbles(pairs):
    return torch.stack([pairs.cpu() % 16, pairs.cpu() // 16], -1).flatten().double()


def straight_power(y):
    """2 to that power, in straight pieces."""
    return 2 ** y.floor() * (1 + y - y.floor())


def decode_4(state, name, holds):
    """The flat float64 values of 4-bit state, with the spare half of the last byte."""
    codes = nibbles(state.get(f"{name}_codes4", state.get(f"{name}_ratios4")))
    spread = lambda suffix: state[name + suffix].cpu().double().repeat_interleave(BLOCK)[: len(codes)]  # noqa: E731
    if holds != "signed":
        return torch.where(codes == 0, 0, spread("_scales4") * straight_power((codes - 15) * spread("_gaps4") / 2**23))
    share = (codes - 8) / 6.999
    if f"{name}_codes4" in state:
        return spread("_scales4") * share * share.abs()
    if "exp_inf_codes" in state:
        size = slot(state, "exp_inf", "positive")
        return (spread("_scales4") * share)[: len(size)] * (size + 2.0**-63)
    square = slot(state, "exp_avg_sq", "squared")
    exponent = square.log2().floor()
    root = straight_power(torch.where(square == 0, -127, exponent + square / 2**exponent - 1) / 2)
    return (spread("_scales4") * share)[: len(root)] * root


def slot(state, name, holds):
    if name in state:
        return state[name].cpu().double().flatten()
    if f"{name}_scales4" in state:
        return decode_4(state, name, holds)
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


def filled(backend, values, dtype, size=SIZE):
    """A parameter with a row of `size` copies for each value, or one flat row for a single value."""
    rows = torch.tensor(values, dtype=torch.float64)[..., None].expand(*torch.tensor(values).shape, size)
    return torch.nn.Parameter(rows.to(backend.device, dtype).contiguous())


def exact(tensor):
    return tensor.detach().cpu().double()


def distance(a, b):
    return ((exact(a) - exact(b)).norm() / exact(b).norm()).item()


def compact_run(backend, size=SIZE, **options):
    params = make_params(backend.device, torch.bfloat16, [(size,), (3,)])
    optimizer = steepest.AdamW(params, backend=backend.name, **{"state_dtype": torch.int8} | options)
    train(optimizer, range(2))
    return optimizer
