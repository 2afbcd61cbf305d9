"""The options and layouts that the shared tests check against torch's classes, for the optimizers that have no twin."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.support import BITWISE, MATRICES, make_params, set_grads, train
from tests.table import MODERN

pytestmark = pytest.mark.parametrize("case", MODERN, ids=str)
TIGHT = {"rtol": 1e-9, "atol": 1e-9}


def doubles(shapes=MATRICES):
    return make_params(dtype=torch.float64, shapes=shapes)


@pytest.mark.parametrize("name", ["llvm", "torch"])
def test_clipping_skipping_and_averaging_follow_the_paper_on_the_clipped_finite_gradients(case, name):
    params, kept = doubles(), []
    options = {"max_grad_norm": 2.0, "skip_nonfinite": True, "ema_decay": 0.7, "ema_warmup": False, "backend": name}
    optimizer = case.ours([{"params": params[:1]}, {"params": params[1:]}], **options)
    for step, scale in enumerate([math.nan, 1, 0.1, math.inf, 30, 0.01, math.nan, 1]):
        set_grads(params, step, scale if math.isfinite(scale) else 1)
        if math.isfinite(scale):
            norm = torch.cat([param.grad.flatten() for param in params]).norm()
            kept.append([param.grad * min(1, 2 / (norm + 1e-6)) for param in params])
        else:
            params[1].grad.view(-1)[-1] = scale
        before = copy.deepcopy([params, optimizer.state_dict()["state"]])
        optimizer.step()
        assert optimizer.last_step.skipped == (not math.isfinite(scale))
        if step and not math.isfinite(scale):
            assert_close([params, optimizer.state_dict()["state"]], before, **BITWISE)
    averages = doubles()
    for weights in case.by_the_paper(averages, kept):
        averages = [0.7 * average + 0.3 * new for average, new in zip(averages, weights, strict=True)]
    assert_close(params, weights, **TIGHT)
    with optimizer.ema_weights():
        assert_close(params, averages, **TIGHT)


def test_a_loss_scaler_unscales_and_skips(case):
    params, expected = doubles(), doubles()
    optimizer = case.ours(params, fused=True)
    for step, overflowed in [(0, True), (0, False), (1, False), (2, True), (2, False)]:
        set_grads(params, step, math.inf if overflowed else 8)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(float(overflowed))
        optimizer.step()
    train(case.ours(expected), range(3))
    assert_close(params, expected, **TIGHT)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {}, 0.05),
        (torch.float32, {"state_dtype": torch.bfloat16}, 0.1),
        (torch.float32, {"state_dtype": torch.int8}, 0.2),
        (torch.bfloat16, {"rounding": "compensated", "state_dtype": torch.float32}, 0.05),
        (torch.bfloat16, {}, 0.15),
        (torch.float16, {}, 0.05),
    ],
    ids=["float32", "bfloat16-state", "int8-state", "compensated", "bfloat16", "float16"],
)
def test_compact_formats_stay_near_float64_and_resume_exactly(case, dtype, options, tolerance):
    (param,) = params = make_params(dtype=dtype, shapes=[(64, 64)])
    start, grads = param.detach().double(), []
    optimizer = case.ours(params, **options)
    for step in range(6):
        train(optimizer, [step])
        grads.append(param.grad.double())
    *_, expected = case.row.paper(start, grads, **case.arguments)
    assert (param - expected).norm() < tolerance * (expected - start).norm()
    if case.name != "Adafactor":  # its rows and columns are never compact
        dtypes = {value.dtype.itemsize for value in optimizer.state[param].values()}
        assert options.get("state_dtype", torch.float64).itemsize in dtypes
    copies = copy.deepcopy(params)
    resumed = case.ours(copies, **options)
    resumed.load_state_dict(optimizer.state_dict())
    train(optimizer, [6, 7])
    train(resumed, [6, 7])
    assert_close(copies, params, **BITWISE)


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
@pytest.mark.parametrize("like_the_parameter", [False, True])
def test_odd_layouts_step_like_contiguous_copies(case, like_the_parameter):
    buffer = torch.full((6, 12), 512.0, dtype=torch.float64)
    expected = doubles([(6, 6), (6, 6), (8, 2, 2, 2), (6, 6)])
    gaps, transposed, image, plain = (param.detach().clone() for param in expected)
    params = [buffer[:, 3:9].copy_(gaps), transposed.T.contiguous().T, image.to(memory_format=torch.channels_last)]
    params.append(plain)
    optimizer, twin = case.ours(params), case.ours(expected)
    for step in range(4):
        train(twin, [step])
        for param, other in zip(params, expected, strict=True):
            param.grad = torch.empty_like(param).copy_(other.grad) if like_the_parameter else other.grad
        optimizer.step()
    assert_close(params, expected, **TIGHT)
    assert (buffer == 512).sum() == 36


@pytest.mark.parametrize("name", ["llvm", "torch"])
def test_empty_parameters_and_zero_gradients_give_no_nan(case, name):
    params = make_params(shapes=[(0, 3), (1, 1), (2, 0), (5, 7)])
    optimizer = case.ours(params, max_grad_norm=1.0, backend=name)
    for step, scale in enumerate([0, 0, 0, 1, 1]):
        set_grads(params, step, scale)
        optimizer.step()
    assert all(param.isfinite().all() for param in params)
    assert all(value.isfinite().all() for param in params[1::2] for value in optimizer.state[param].values())


def test_a_parameter_without_a_gradient_rests_and_keeps_its_own_count(case):
    if case.row.coupled:
        pytest.skip("it has one count for all")
    params, grads = doubles(), [[], [], []]
    optimizer = case.ours(params)
    for step, resting in enumerate([[2], [], [2], [0, 1, 2], [0], []]):
        set_grads(params, step)
        for index, param in enumerate(params):
            param.grad = None if index in resting else param.grad
            grads[index] += [] if index in resting else [param.grad]
        optimizer.step()
    for param, start, own in zip(params, doubles(), grads, strict=True):
        *_, expected = case.row.paper(start.detach(), own, **case.arguments)
        assert_close(param, expected, **TIGHT)


def test_stepping_in_backward_gives_the_same_weights(case):
    if case.row.coupled:
        pytest.skip("it needs every gradient first")
    params, expected = doubles(), doubles()
    optimizer, twin = case.ours(params), case.ours(expected)
    with steepest.step_in_backward(optimizer):
        for step in range(3):
            train(twin, [step])
            sum((param * other.grad).sum() for param, other in zip(params, expected, strict=True)).backward()
            optimizer.step()
    assert_close(params, expected, **TIGHT)
