"""The 8-bit code of a gradient: how near it is, that it is unbiased and repeatable, and what it costs."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compact import peak_bytes
from tests.gradients.support import arrive, assert_within_a_code, gaps, held, is_quantized
from tests.support import BITWISE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_each_value_is_one_of_the_two_codes_around_it(backend, dtype):
    values = (torch.randn(67, 71) * torch.logspace(-3, 2, 67)[:, None]).to(backend.device, dtype)
    _, param = held(values, backend.name)
    assert (param.grad.dtype, param.grad.shape) == (dtype, values.shape)
    assert_within_a_code(param.grad.clone(), values)


@given(st.integers(4096, 140_000), st.integers(-25, 30), st.floats(0, 1), st.integers(0, 99))
def test_at_any_length_and_size_zeros_stay_and_the_norm_is_that_of_the_values(length, exponent, zeros, seed):
    torch.manual_seed(seed)
    values = torch.randn(length) * 10.0**exponent * (torch.rand(length) > zeros)
    optimizer, param = held(values)
    assert_within_a_code(found := param.grad.clone(), values)
    assert not found[values == 0].any()
    torch.testing.assert_close(optimizer.grad_norm(), found.double().norm(), rtol=1e-6, atol=0)


def test_the_same_gradient_on_every_step_is_followed_without_bias(quick_backend):
    values = torch.randn(4096, device=quick_backend.device) ** 3  # some are under the least code
    optimizer, param = held(values, quick_backend.name)
    for _ in range(steps := 400):
        optimizer.step()
        optimizer.zero_grad()
        arrive(param, values)
    errors = (-param.detach() / steps - values) / (gaps(values) / 2 / math.sqrt(steps))  # in standard deviations
    assert errors.abs().max() < 6
    assert abs((errors * values.sign()).mean()) < 4 / math.sqrt(len(values))


def test_small_gradients_add_up_beside_a_large_one(quick_backend):
    values = torch.ones(8192, device=quick_backend.device)
    values[::256] = 2
    _, param = held(values, quick_backend.name)
    for _ in range(100):
        arrive(param, torch.full_like(values, 1e-3))  # a twentieth of the gap there
    assert is_quantized(param)
    assert (param.grad - values).mean().item() == pytest.approx(0.1, rel=0.03)


def test_infinities_and_nan_keep_their_places(backend):
    values = torch.randn(5000, device=backend.device)
    values[512:768], values[[3, 600, 4999, 700]] = 0, torch.tensor([math.inf, -math.inf, math.nan, math.inf]).to(values)
    optimizer, param = held(values, backend.name)
    arrive(param, -values.clamp(-1, 1).nan_to_num() / 2)
    param.grad.mul_(2**-16)
    found = param.grad.clone()
    torch.testing.assert_close(found[~values.isfinite()], values[~values.isfinite()], equal_nan=True)
    assert found[values.isfinite()].isfinite().all()
    assert optimizer.grad_norm().isnan()


def test_the_rounding_depends_on_no_generator_thread_count_or_form_of_zero_grad(threads_restored):
    grads, found = torch.randn(6, 200_000), []
    for threads, set_to_none in (1, True), (2, False):
        torch.set_num_threads(threads)
        generator, (optimizer, param) = torch.get_rng_state(), held(grads[0])
        for step in range(2):
            optimizer.zero_grad(set_to_none)
            for grad in grads[3 * step : 3 * step + 3]:
                arrive(param, grad)
            optimizer.step()
        assert torch.equal(torch.get_rng_state(), generator)
        found.append(param.detach())
    torch.testing.assert_close(*found, **BITWISE)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_adding_clipping_and_stepping_make_no_temporary_of_the_gradients_size(layout):
    values = torch.randn(64, 64, 16, 16).contiguous(memory_format=layout)
    optimizer, param = held(values, max_grad_norm=1.0, momentum=0.9)
    optimizer.step()

    def work():
        param.grad.add_(values)
        torch.nn.utils.clip_grad_norm_([param], 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    assert peak_bytes(work) < values.numel() / 50
    optimizer.zero_grad()
    assert peak_bytes(lambda: (param * values).sum().backward()) < (4 + 1.05) * values.numel()
