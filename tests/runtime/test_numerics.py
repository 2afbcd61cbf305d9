"""Counts, extreme values, the options and 16-bit weights, against float64 references."""

import math
import platform
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest.backends.llvm.job import CHUNK
from steepest.compiler.cutting import Cutter
from tests.runtime.twins import wide
from tests.support import FLOAT64_ROUNDING, make_params, set_grads, train
from tests.table import OPTIMIZERS, Case

ROUNDING = {"rtol": 1e-5, "atol": 1e-5}
ADAM = Case("Adam", {"lr": 0.1})
MOMENTUM = Case("SGD", {"lr": 0.1, "momentum": 0.9})  # unlike Adam, it shows a wrongly scaled gradient
every_optimizer = pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
every_nonfinite = pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])


def assert_near(actual, expected, tolerance=ROUNDING):
    assert_close([wide(tensor) for tensor in actual], [wide(tensor) for tensor in expected], **tolerance)


def pair(case, backend, dtype=torch.float32, **options):
    """Parameters with our optimizer, and float64 copies with torch's."""
    params = make_params(backend.device, dtype)
    copies = [wide(param) for param in params]
    return params, case.ours(params, backend=backend.name, **options), copies, case.torchs(copies)


def snapshot(optimizer, params):
    tensors = [{"param": param, **optimizer.state.get(param, {})} for param in params]
    return [{key: value.detach().clone() for key, value in entries.items()} for entries in tensors]


@every_optimizer
def test_a_parameter_without_a_gradient_rests_and_keeps_its_own_count(case, backend, float64_default):
    params, ours, copies, torchs = pair(case, backend, torch.float64)
    for step, resting in enumerate([[1], [], [1], [0, 1], [0], []]):
        for tensors in (params, copies):
            set_grads(tensors, step)
            for index in resting:
                tensors[index].grad = None
        before = snapshot(ours, [params[index] for index in resting])
        ours.step()
        torchs.step()
        assert_close(snapshot(ours, [params[index] for index in resting]), before, rtol=0, atol=0)
    assert_near(params, copies, FLOAT64_ROUNDING)
    assert [ours.state[param]["step"].item() for param in params] == [4, 3]


@every_optimizer
def test_a_bfloat16_default_dtype_leaves_counts_and_coefficients_right(case, quick_backend, float64_default):
    params, ours, copies, torchs = pair(case, quick_backend, max_grad_norm=1.0)
    for step in range(3):
        set_grads(params, step)
        set_grads(copies, step)
        torch.nn.utils.clip_grad_norm_(copies, 1.0)
        torchs.step()
        torch.set_default_dtype(torch.bfloat16)
        ours.step()
        torch.set_default_dtype(torch.float64)
    assert_near(params, copies)


@pytest.mark.parametrize("start", [256, 2**24, 2**32])
@pytest.mark.parametrize("default", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_step_count_keeps_counting(start, default, backend, float64_default):
    params, ours, copies, torchs = pair(Case("Adagrad", {"lr": 1.0, "lr_decay": 1 / start}), backend, torch.float64)
    train(ours, [0])
    train(torchs, [0])
    for state in (*ours.state.values(), *torchs.state.values()):
        state["step"].fill_(start)
    for step in range(1, 4):
        train(torchs, [step])
        set_grads(params, step)
        torch.set_default_dtype(default)
        ours.step()
        torch.set_default_dtype(torch.float64)
    assert [ours.state[param]["step"].item() for param in params] == [start + 3] * 2
    assert_near(params, copies, FLOAT64_ROUNDING)


def test_any_kind_of_number_is_taken_without_a_new_program(backend, monkeypatch):
    params, ours, copies, torchs = pair(Case("Adam", {"lr": 0.5, "betas": (0.5, 0.99)}), backend)
    train(ours, [0])
    train(torchs, [0])
    monkeypatch.delattr(Cutter, "cut")
    rates = [1, np.float32(0.25), np.float64(0.5), np.int64(1), torch.tensor(0.125), torch.tensor([0.25]), 0]
    for step, lr in enumerate(rates):
        ours.param_groups[0].update(lr=lr, betas=(0, np.float64(0.99)) if step % 2 else [0, 0.99])
        torchs.param_groups[0].update(lr=float(lr), betas=(0.0, 0.99))
        train(ours, [step])
        train(torchs, [step])
    assert_near(params, copies)
    train(steepest.Adam(params, lr=np.float32(0.1), betas=(0, 0.99), backend=backend.name), [0])


@every_optimizer
@pytest.mark.parametrize("lr", [0, 0.1])
def test_a_zero_gradient_gives_no_nan(case, lr, quick_backend):
    params, ours, copies, torchs = pair(Case(case.name, case.arguments | {"lr": lr}), quick_backend, max_grad_norm=1.0)
    for tensor in (*params, *copies):
        tensor.grad = torch.zeros_like(tensor)
    for _ in range(2):
        ours.step()
        torchs.step()
    assert_near(params, copies)
    assert all(value.isfinite().all() for state in ours.state.values() for value in state.values())


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="only x86 is slow on subnormals")
@pytest.mark.parametrize("size", [37, 2 * CHUNK + 1])
def test_the_cpu_kernel_flushes_moments_that_decay_into_subnormals(size):
    [param] = make_params(shapes=[(size,)])
    optimizer = steepest.Adam([param], betas=(0.5, 0.5), backend="llvm")
    train(optimizer, [0])
    moments = [optimizer.state[param][key].fill_(3 * 2.0**-126) for key in ("exp_avg", "exp_avg_sq")]
    param.grad.zero_()
    for _ in range(4):
        optimizer.step()
    assert not any(moment.view(torch.int32).any() for moment in moments)


def test_subnormals_still_work_in_every_thread_after_a_step():
    train(ADAM.ours(make_params(shapes=[(4 * CHUNK,)]), max_grad_norm=1.0, backend="llvm"), range(2))
    smallest = sys.float_info.min
    assert smallest / 2 * 2 == smallest
    assert (torch.full((4 * CHUNK,), 2.0**-126) / 2).view(torch.int32).eq(1 << 22).all()


def test_a_process_that_flushes_subnormals_still_does_after_a_step():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        train(ADAM.ours(make_params(), backend="llvm"), [0])
        assert sys.float_info.min / 2 == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e25, 3e38])
def test_gradients_whose_squares_overflow_are_clipped_not_skipped(size, dtype, backend):
    param = torch.nn.Parameter(torch.zeros(64, dtype=dtype, device=backend.device))
    param.grad = torch.full_like(param, size)
    optimizer = steepest.SGD([param], lr=1.0, max_grad_norm=1.0, skip_nonfinite=True, backend=backend.name)
    optimizer.step()
    report = optimizer.last_step
    assert report.grad_norm.item() == pytest.approx(8 * param.grad[0].item(), rel=1e-6)
    assert optimizer.grad_norm().item() == pytest.approx(8 * param.grad[0].item(), rel=1e-6)
    assert (report.clipped.item(), report.skipped.item()) == (True, False)
    assert_near([param], [torch.full((64,), -1 / 8)], {"rtol": 2**-7, "atol": 0})


@every_optimizer
def test_clipping_is_by_one_norm_over_all_groups(case, quick_backend, float64_default):
    params, copies = make_params(quick_backend.device, torch.float64), make_params(dtype=torch.float64)
    ours = case.ours([{"params": [param]} for param in params], max_grad_norm=2.0, backend=quick_backend.name)
    torchs = case.torchs(copies)
    for step, scale in enumerate([1.0, 0.01, 30.0, 0.1]):
        set_grads(params, step, scale)
        set_grads(copies, step, scale)
        grads = [param.grad.clone() for param in params]
        norm = torch.nn.utils.clip_grad_norm_(copies, 2.0).item()
        ours.step()
        torchs.step()
        assert ours.last_step.grad_norm.item() == pytest.approx(norm, rel=1e-12)
        assert ours.last_step.clipped.item() == (norm > 2)
        assert_close([param.grad for param in params], grads, rtol=0, atol=0)
    assert_near(params, copies, FLOAT64_ROUNDING)


@pytest.mark.parametrize("limit", [None, 0])
def test_a_limit_of_none_or_zero_does_not_clip(limit, backend):
    params, ours, copies, torchs = pair(MOMENTUM, backend, max_grad_norm=limit)
    train(ours, range(2))
    train(torchs, range(2))
    assert_near(params, copies)
    assert ours.last_step.grad_norm is None


@every_optimizer
def test_the_average_starts_from_the_weights_before_the_first_step(case, quick_backend, float64_default):
    params, ours, copies, torchs = pair(case, quick_backend, torch.float64, ema_decay=0.7, ema_warmup=False)
    averages = [wide(other) for other in copies]
    for step in range(4):
        train(ours, [step])
        train(torchs, [step])
        averages = [0.7 * average + 0.3 * other for average, other in zip(averages, copies, strict=True)]
    with ours.ema_weights():
        assert_near(params, averages, FLOAT64_ROUNDING)
    assert_near(params, copies, FLOAT64_ROUNDING)


@every_optimizer
def test_a_run_with_skipped_steps_is_the_run_without_them(case, quick_backend, float64_default):
    options = {"skip_nonfinite": True, "max_grad_norm": 2.0, "ema_decay": 0.7, "ema_warmup": False}
    params, ours, copies, torchs = pair(case, quick_backend, torch.float64, **options)
    averages = [wide(other) for other in copies]
    for step, bad in enumerate([math.nan, None, math.inf, None, -math.inf, None]):
        set_grads(params, step)
        if bad is None:
            set_grads(copies, step)
            torch.nn.utils.clip_grad_norm_(copies, 2.0)
            torchs.step()
            averages = [0.7 * average + 0.3 * other for average, other in zip(averages, copies, strict=True)]
        else:
            params[0].grad[-1, -1] = bad
        before = snapshot(ours, params)
        ours.step()
        assert (ours.last_step.skipped.item(), ours.last_step.clipped.item()) == (bad is not None, bad is None)
        if bad is not None and step:
            assert_close(snapshot(ours, params), before, rtol=0, atol=0)
    assert_near(params, copies, FLOAT64_ROUNDING)
    with ours.ema_weights():
        assert_near(params, averages, FLOAT64_ROUNDING)


def assert_unstepped(optimizer, params, start):
    assert_close(params, start, rtol=0, atol=0)
    assert all(state.get("step", 0) == 0 for state in optimizer.state.values())
    assert not any(state["exp_avg"].any() for state in optimizer.state.values() if state)
    with optimizer.ema_weights():
        assert_close(params, start, rtol=0, atol=0)


@every_nonfinite
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_bad_tail_element_skips_the_very_first_step(bad, dtype, backend):
    params = make_params(backend.device, dtype, [(5,), (67,)])
    optimizer = ADAM.ours(params, skip_nonfinite=True, ema_decay=0.9, backend=backend.name)
    set_grads(params, 0)
    params[1].grad[-1] = bad
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_unstepped(optimizer, params, make_params(backend.device, dtype, [(5,), (67,)]))


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
@pytest.mark.parametrize("spoiled", [0, 1])
def test_fused_and_unfused_parameters_skip_together(spoiled, backend):
    params = make_params(backend.device)
    optimizer = ADAM.ours(params, skip_nonfinite=True, ema_decay=0.9, backend=backend.name)
    set_grads(params, 0)
    params[1].grad = torch.ones(6, device=backend.device)[::2]
    params[spoiled].grad[-1] = math.nan
    optimizer.step()
    assert_unstepped(optimizer, params, make_params(backend.device))


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_step_is_within_one_unit_in_the_last_place(case, dtype, quick_backend, float64_default):
    params, ours, copies, torchs = pair(case, quick_backend, dtype)
    info = torch.finfo(dtype)
    for step in range(3):
        set_grads(params, step)
        for param, other in zip(params, copies, strict=True):  # each step starts from what ours has stored
            other.copy_(param.detach()).grad = wide(param.grad)
            for key, value in ours.state.get(param, {}).items():
                torchs.state[other][key] = wide(value)
        ours.step()
        torchs.step()
        for param, other in zip(params, copies, strict=True):
            unit = info.eps * 2 ** other.abs().clamp(min=info.tiny).log2().floor()
            assert ((wide(param) - other).abs() <= unit + 1e-6).all()  # 1e-6: the float32 arithmetic
    state_dtypes = {value.dtype for state in ours.state.values() for value in state.values() if value.ndim}
    assert state_dtypes == {torch.float32 if dtype == torch.float16 else dtype}


@pytest.mark.parametrize("size", [1e-4, 6e4])
def test_float16_gradients_whose_squares_do_not_fit_take_a_full_step(size, backend):
    param = torch.nn.Parameter(torch.zeros(9, dtype=torch.float16, device=backend.device))
    param.grad = torch.full_like(param, size)
    steepest.Adam([param], lr=0.5, backend=backend.name).step()
    assert_near([param], [torch.full((9,), -0.5)], {"rtol": 2**-10, "atol": 0})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_average_of_16_bit_weights_is_float32(dtype, backend):
    params = make_params(backend.device, dtype)
    optimizer = MOMENTUM.ours(params, ema_decay=0.999, ema_warmup=False, backend=backend.name)
    expected = [wide(param) for param in params]
    for step in range(3):
        train(optimizer, [step])
        expected = [0.999 * average + 0.001 * wide(param) for average, param in zip(expected, params, strict=True)]
    optimizer.step()  # which takes in the third step's weights
    averages = [optimizer.state[param]["ema"] for param in params]
    assert {average.dtype for average in averages} == {torch.float32}
    assert_near(averages, expected, {"rtol": 3e-5, "atol": 3e-5})


def scaled_backward(scaler, params, step):
    """Leave the gradients of `set_grads`, times the scale."""
    set_grads(params, step)
    loss = sum((param * param.grad).sum() for param in params)
    for param in params:
        param.grad = None
    scaler.scale(loss).backward()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale", [(False,) * 3, (True,) * 3, (False, True, False)], ids=["never", "always", "once"])
@pytest.mark.parametrize("limit", [None, 2.0, 100.0])
def test_scaled_gradients_are_unscaled_once_and_before_clipping(fused, unscale, limit, backend):
    params, ours, copies, torchs = pair(MOMENTUM, backend, fused=fused, max_grad_norm=limit)
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024.0, growth_interval=1)
    for step, by_hand in enumerate(unscale):
        scaled_backward(scaler, params, step)
        if by_hand:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        set_grads(copies, step)
        if limit:
            norm = torch.nn.utils.clip_grad_norm_(copies, limit).item()
            assert ours.last_step.grad_norm.item() == pytest.approx(norm, rel=1e-6)
            assert ours.last_step.clipped.item() == (norm > limit)
        torchs.step()
    assert_near(params, copies)


@every_nonfinite
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_an_overflow_under_a_scaler_changes_nothing_and_training_goes_on(bad, fused, unscale, backend):
    params, ours, copies, torchs = pair(ADAM, backend, fused=fused, ema_decay=0.9)
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024.0)
    scaled_backward(scaler, params, 0)
    params[0].grad[-1, -1] = bad
    if unscale:
        scaler.unscale_(ours)
    scaler.step(ours)
    scaler.update()
    assert scaler.get_scale() == 512
    assert ours.last_step.skipped.item() == bool(fused)  # otherwise the scaler never calls step()
    assert_unstepped(ours, params, make_params(backend.device))

    scaled_backward(scaler, params, 1)
    scaler.step(ours)
    train(torchs, [1])
    assert not ours.last_step.skipped
    assert_near(params, copies)


def test_a_step_without_the_scaler_forgets_its_scale(backend):
    params, ours, copies, torchs = pair(MOMENTUM, backend, fused=True)
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024.0)
    scaled_backward(scaler, params, 0)
    scaler.step(ours)
    train(ours, [1])
    train(torchs, range(2))
    assert_near(params, copies)
