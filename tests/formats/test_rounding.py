"""Rounding to 16 bits or fewer: nothing small is lost."""

import math
from dataclasses import dataclass

import pytest
import torch

import steepest
from steepest import Optimizer, Rule, Slot
from tests.compact import (
    BLOCK,
    SIZE,
    assert_identical,
    compact_run,
    exact,
    filled,
    snapshot,
)
from tests.support import make_params, set_grads

HALVES = [torch.bfloat16, torch.float16]
COMPACT = [torch.bfloat16, torch.int8]
SMALLEST_HALF = 2.0**-24


def nudge(optimizer, param, amount, steps=1):
    """Takes `amount` from each weight, a step at a time, by SGD's rate."""
    optimizer.param_groups[0]["lr"] = amount
    param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()


# Stochastic rounding


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_updates_under_half_a_last_place_add_up_without_bias(backend, dtype):
    place, param = torch.finfo(dtype).eps, filled(backend, [1.5, -1.5], dtype)
    nudge(steepest.SGD([param], backend=backend.name), param, place / 8, steps=8)
    moves = (torch.tensor([[1.5], [-1.5]]) - exact(param)) / place
    assert moves.mean(1).tolist() == pytest.approx([1, 1], abs=0.06)
    assert moves.var(1).tolist() == pytest.approx([7 / 8, 7 / 8], abs=0.1)  # binomial: each step draws anew


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_to_nearest_loses_small_updates(backend, dtype):
    param = filled(backend, 1.5, dtype, size=100)
    nudge(steepest.SGD([param], rounding="nearest", backend=backend.name), param, torch.finfo(dtype).eps / 8, steps=8)
    assert (param == 1.5).all()


def test_weight_decay_under_half_a_last_place_adds_up(backend):
    param = filled(backend, 1.5, torch.bfloat16)
    param.grad = torch.zeros_like(param)
    optimizer = steepest.AdamW([param], lr=0.01, weight_decay=0.1, backend=backend.name)
    for _ in range(6):
        optimizer.step()
    assert 1.5 - exact(param).mean().item() == pytest.approx(1.5 * (1 - 0.999**6), rel=0.06)


@pytest.mark.parametrize("state_dtype", COMPACT, ids=str)
@pytest.mark.parametrize("grad", [0.0, 2.0])
def test_a_second_moment_follows_beta2_of_0_999(backend, state_dtype, grad):
    param = filled(backend, 0.0, torch.float32, size=2 * SIZE)
    optimizer = steepest.Adam([param], state_dtype=state_dtype, backend=backend.name)
    start = torch.rand(param.shape, device=param.device) / 2 + 0.5
    optimizer.state[param] = {"step": 5000, "exp_avg": torch.zeros_like(start), "exp_avg_sq": start}
    optimizer.load_state_dict(optimizer.state_dict())
    second_moment = lambda: exact(optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]).mean().item()  # noqa: E731
    before = second_moment()
    param.grad = torch.full_like(param, grad)
    for _ in range(6):
        optimizer.step()
    assert second_moment() - before == pytest.approx((grad**2 - before) * (1 - 0.999**6), rel=0.08)


@pytest.mark.parametrize("start", [0, 3, -3, 1023, 1024, 1025], ids=lambda start: f"{start}-places")
def test_float16_subnormals_round_to_a_neighbour_without_bias(backend, start):
    param = filled(backend, start * SMALLEST_HALF, torch.float16)
    nudge(steepest.SGD([param], backend=backend.name), param, SMALLEST_HALF / 4)
    places = exact(param) / SMALLEST_HALF
    assert set(places.tolist()) == {start, start - 1}
    assert places.mean().item() == pytest.approx(start - 0.25, abs=0.03)


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_weight_that_does_not_move_keeps_its_value(backend, dtype, rounding):
    """Every 8th bit pattern, and the extremes. The CPU kernels take what is subnormal in float32 for 0."""
    info = torch.finfo(dtype)
    patterns = torch.arange(-(2**15), 2**15, 8).to(torch.int16).view(dtype)
    edges = torch.tensor([info.max, -info.max, info.tiny * info.eps, math.inf, -math.inf, math.nan], dtype=dtype)
    start = torch.cat([patterns, edges]).to(backend.device)
    start = start.masked_fill(start.float().abs() < torch.finfo(torch.float32).tiny, 0)
    param = torch.nn.Parameter(start.clone())
    param.grad = torch.zeros_like(param)
    optimizer = Optimizer([param], Shift(), rounding=rounding, backend=backend.name)
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(param.detach(), start, rtol=0, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Shift(Rule):
    """Has no product with the weight, which would turn inf into NaN."""

    lr: float = 1.0

    def update(self, param, grad, state, step):
        return param - self.lr * grad, {}


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_overflow_and_nan_reach_the_weight_and_stay(backend, dtype, rounding):
    largest = torch.finfo(dtype).max
    param = filled(backend, [largest, -largest, 1.0, 1.0], dtype, size=64)
    grads = torch.tensor([-largest / 3, largest / 3, math.inf, math.nan], dtype=dtype, device=backend.device)
    param.grad = grads[:, None].repeat(1, 64)
    optimizer = Optimizer([param], Shift(), rounding=rounding, backend=backend.name)
    expected = filled(backend, [math.inf, -math.inf, -math.inf, math.nan], dtype, size=64)
    for _ in range(2):
        optimizer.step()
        torch.testing.assert_close(param, expected, equal_nan=True)
        param.grad.zero_()


# The noise


def coin_flips(backend, step=0, count=1, size=SIZE):
    """For each of `count` parameters, which weights one step of half a last place rounded down."""
    params = [filled(backend, 1.5, torch.bfloat16, size) for _ in range(count)]
    optimizer = steepest.SGD(params, lr=2.0**-8, backend=backend.name)
    for param in params:
        param.grad = torch.ones_like(param)
        optimizer.state[param]["step"] = step
    optimizer.step()
    return [(param < 1.5).cpu() for param in params]


def assert_independent(a, b):
    assert (a == b).double().mean().item() == pytest.approx(0.5, abs=0.04)


def test_the_noise_differs_between_parameters_and_between_neighbours(backend):
    first, second = coin_flips(backend, count=2)
    assert_independent(first, second)
    for lag in (1, 2, 16, BLOCK, 2048):
        assert_independent(first[lag:], first[:-lag])


def test_the_noise_differs_between_slots(backend):
    param = filled(backend, 0.0, torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = Optimizer([param], Copies(), backend=backend.name)
    optimizer.step()
    weight, first, second = (value > 1 for value in (param, *map(optimizer.state[param].get, ("first", "second"))))
    for pair in [(weight, first), (weight, second), (first, second)]:
        assert_independent(*pair)


@dataclass(frozen=True)
class Copies(Rule):
    def slots(self):
        return {"first": Slot(), "second": Slot()}

    def update(self, param, grad, state, step):
        halfway = grad + 2.0**-8
        return halfway, {"first": halfway, "second": halfway}


@pytest.mark.parametrize("step", [2**24, 2**31 - 2, 2**40])
def test_the_noise_keeps_changing_at_high_step_counts(backend, step):
    assert_independent(*coin_flips(backend, step), *coin_flips(backend, step + 1))


def test_the_noise_is_the_same_on_every_back_end(backend):
    assert torch.equal(*coin_flips(backend, 7), *coin_flips(backend._replace(name="torch", device="cpu"), 7))


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.int4], ids=str)
def test_the_thread_count_changes_no_bit(backend, state_dtype):
    if backend.name == "triton" or backend.device != "cpu":
        pytest.skip("does not use the CPU's threads")
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(snapshot(compact_run(backend, size=300_001, state_dtype=state_dtype)))
    finally:
        torch.set_num_threads(before)
    assert_identical(*runs)


def test_torchs_generator_is_neither_read_nor_moved(backend):
    generator = torch.cuda if backend.device == "cuda" else torch
    before = generator.get_rng_state()
    first = snapshot(compact_run(backend))
    assert torch.equal(generator.get_rng_state(), before)
    torch.manual_seed(1)
    assert_identical(snapshot(compact_run(backend)), first)


def test_the_default_dtype_changes_no_bit(backend):
    params = make_params(backend.device, torch.bfloat16, [(SIZE,), (3,)])
    set_grads(params, 0)
    runs = []
    for default in (torch.float32, torch.bfloat16):
        copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
        for copy, param in zip(copies, params, strict=True):
            copy.grad = param.grad
        torch.set_default_dtype(default)
        try:
            optimizer = steepest.AdamW(copies, state_dtype=torch.int8, backend=backend.name)
            optimizer.state[copies[0]].update(step=300, exp_avg=params[0].grad, exp_avg_sq=params[0].grad.square())
            optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)
        assert optimizer.state[copies[0]]["step"].item() == 301  # bfloat16 has no 301
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


# Compensated rounding


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 1.0), (torch.bfloat16, 2.0**-100), (torch.float16, 1.0), (torch.float16, 2.0**-14)],
    ids=str,
)
def test_compensated_weights_are_the_nearest_to_those_of_float32(backend, dtype, scale):
    """Weights and updates are whole multiples of a unit, so that float32 adds them exactly."""
    start = (torch.randint(-255, 256, (2000,)) / 128 * scale).to(dtype)
    param = torch.nn.Parameter(start.to(backend.device, copy=True))
    optimizer = Optimizer([param], Shift(lr=scale * 2.0**-20), rounding="compensated", backend=backend.name)
    grads = torch.randint(-255, 256, (6, 2000)) * 2.0 ** torch.randint(0, 6, (6, 2000))
    reference = start.double()
    for grad in [*grads, *-grads]:
        param.grad = grad.to(backend.device, dtype)
        optimizer.step()
        reference -= scale * 2.0**-20 * grad.double()
        assert torch.equal((exact(param) - reference).abs(), (reference.to(dtype).double() - reference).abs())
    assert torch.equal(param.cpu(), start)
    assert not optimizer.state[param]["param_residual"].any()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_compensation_keeps_updates_that_each_round_away(backend, dtype):
    place, param = torch.finfo(dtype).eps, filled(backend, 1.5, dtype, size=100)
    nudge(steepest.SGD([param], rounding="compensated", backend=backend.name), param, place / 8, steps=8)
    assert (param == 1.5 - place).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weights_loaded_later_are_the_ones_that_are_trained(backend, dtype):
    """Whatever residuals the old weights left, the largest ones too."""
    model = torch.nn.Linear(64, 8, bias=False).to(backend.device, dtype)
    optimizer = Optimizer(model, Shift(), rounding="compensated", backend=backend.name)
    place = torch.finfo(dtype).eps
    torch.nn.init.constant_(model.weight, 1.5)
    model.weight.grad = ((torch.arange(64) - 32) / 64 * place).repeat(8, 1).to(model.weight)
    optimizer.step()
    new = [0.0, -0.0, 1.0, -2.0, 0.3, 100.0, 2.0**-14, 3 * SMALLEST_HALF]
    loaded = filled(backend, new, dtype, size=64).detach()
    model.load_state_dict({"weight": loaded})
    model.weight.grad.zero_()
    optimizer.step()
    assert torch.equal(model.weight, loaded)


def test_rounding_and_state_dtype_may_differ_by_group(backend):
    params = [filled(backend, 1.5, torch.bfloat16) for _ in range(3)]
    groups = [
        {"params": [params[0]], "rounding": "nearest", "state_dtype": torch.float32},
        {"params": [params[1]], "rounding": "compensated"},
        {"params": [params[2]], "state_dtype": torch.int8},
    ]
    optimizer = steepest.SGD(groups, lr=2.0**-10, momentum=0.5, backend=backend.name)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert [{key: value.dtype for key, value in optimizer.state[p].items() if key != "step"} for p in params] == [
        {"momentum_buffer": torch.float32},
        {"momentum_buffer": torch.bfloat16, "param_residual": torch.int16},
        {"momentum_buffer_codes": torch.int8, "momentum_buffer_scales": torch.float32},
    ]
    assert [len(param.unique()) for param in params] == [1, 1, 2]
