"""`clip_by="tensor"`: each gradient is clipped, or left out, by its own norm."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import steepest
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.support import make_params, set_grads, through_file
from tests.table import EVERY

JUDGED = {"clip_by": "tensor", "max_grad_norm": 2.0, "skip_above": 100.0}


def by_hand(params):
    """What `JUDGED` asks for, with torch's clipping."""
    for param in params:
        if param.grad is not None and not nn.utils.clip_grad_norm_([param], 2.0) <= 100:
            param.grad = None


def assert_as_by_hand(make, backend, params, scales):
    twins = [nn.Parameter(param.detach().clone()) for param in params]
    ours, plain = make(params, backend=backend, **JUDGED), make(twins, backend=backend)
    for step, factors in enumerate(scales):
        for side in (params, twins):
            set_grads(side, step)
            for param, factor in zip(side, factors, strict=True):
                param.grad = None if factor is None else param.grad * factor
        by_hand(twins)
        ours.step()
        plain.step()
        assert_close(params, twins, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_optimizer_steps_as_after_clipping_and_dropping_by_hand(quick_backend, case):
    params = make_params(quick_backend.device, torch.float64, [(6, 6)] * 3)
    scales = [(1, 0.1, 3), (0.1, math.nan, 1), (1e3, 1, None), (1, 1, math.inf), (1, 0.1, 1)]
    assert_as_by_hand(case.ours, quick_backend.name, params, scales)


@pytest.mark.parametrize("name", ["AdamW", "Prodigy", "Muon"])
def test_clipping_by_tensor_is_right_when_the_first_step_skips_a_tensor(backend, name):
    params = make_params(backend.device, torch.float64, [(6, 6)] * 2)
    assert_as_by_hand(getattr(steepest, name), backend.name, params, [(1, math.nan), (1, 1), (0.1, 1)])


@settings(max_examples=5)
@given(
    st.lists(
        st.tuples(st.integers(0, 70_000), st.sampled_from([torch.float32, torch.float64, torch.complex64])),
        min_size=1,
        max_size=4,
    )
)
def test_clipping_by_tensor_is_right_for_any_sizes_and_dtypes(quick_backend, kinds):
    params = [make_params(quick_backend.device, dtype, [(size,)])[0] for size, dtype in kinds]
    make = lambda params, **options: steepest.SGD(params, lr=1.0, **options)  # noqa: E731
    assert_as_by_hand(make, quick_backend.name, params, [[0.1] * len(params), [1.0] * len(params)])


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_sparse_gradient_is_judged_by_its_summed_rows(backend, is_turned):
    table = torch.zeros(2, 4, device=backend.device).mT if is_turned else torch.zeros(4, 2, device=backend.device)
    dense = torch.zeros(1, device=backend.device)
    values = torch.tensor([[1.0, 4.0], [2.0, 0.0]])
    table.grad = torch.sparse_coo_tensor([[1, 1]], values, (4, 2), check_invariants=True).to(backend.device)
    dense.grad = torch.ones_like(dense)
    steepest.SGD([table, dense], lr=1.0, backend=backend.name, **JUDGED).step()
    assert_close([table[1].tolist(), dense.item()], [[-1.2, -1.6], -1.0], rtol=1e-5, atol=0)


def test_the_report_tells_of_any_gradient(backend):
    params = [torch.zeros(1, device=backend.device) for _ in range(2)]
    optimizer = steepest.SGD(params, backend=backend.name, **JUDGED)
    for grads, clipped, skipped in [((1.5, 1.5), False, False), ((3, 1), True, False), ((1, 200), False, True)]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.full_like(param, grad)
        optimizer.step()
        report = optimizer.last_step
        assert (report.clipped.item(), report.skipped.item()) == (clipped, skipped)
        assert report.grad_norm.item() == pytest.approx(math.hypot(*grads))
        assert [report.grad_norms[param].item() for param in params] == list(grads)
    optimizer.zero_grad()
    optimizer.step()
    assert (optimizer.last_step.grad_norms, optimizer.last_step.skipped.item()) == ({}, False)


def test_under_a_loss_scaler_the_norms_are_unscaled_and_an_overflow_skips_all(backend):
    params = [torch.zeros(1, device=backend.device, requires_grad=True) for _ in range(2)]
    optimizer = steepest.SGD(params, lr=1.0, fused=True, backend=backend.name, **JUDGED)
    scaler = torch.amp.GradScaler(backend.device)
    for slope in (4.0, math.inf):
        optimizer.zero_grad()
        scaler.scale(params[0] + slope * params[1]).backward()
        scaler.step(optimizer)
        scaler.update()
        assert [param.item() for param in params] == pytest.approx([-1, -2])
        assert optimizer.last_step.skipped == (slope == math.inf)


def test_stepping_in_backward_gives_the_same_steps_and_reports(backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(backend.device)
    sides = [(each, steepest.AdamW(each, backend=backend.name, **JUDGED)) for each in (model, copy.deepcopy(model))]
    handle, flags = steepest.step_in_backward(sides[0][1]), []
    for step, (scale, spike) in enumerate([(0.01, 0), (5, 0), (0.01, 1e3), (0.01, 0), (0.01, math.nan)]):
        inputs = torch.randn(3, 4, device=backend.device)
        if step == 4:
            handle.remove()
        for each, optimizer in sides:
            (scale * each(inputs).sum() + spike * each[0].bias.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_identical(*(snapshot(optimizer) for _, optimizer in sides))
        reports = [optimizer.last_step for _, optimizer in sides]
        assert_close(*([x.grad_norm, x.clipped, x.skipped, *x.grad_norms.values()] for x in reports), equal_nan=True)
        flags.append((reports[0].clipped.item(), reports[0].skipped.item()))
    assert flags == [(False, False), (True, False), (False, True), (False, False), (False, True)]


def test_with_it_adamw_trains_in_under_3_6_bytes_a_parameter():
    def train():
        model = nn.Sequential(*(nn.Linear(256, 256, dtype=torch.bfloat16) for _ in range(12)))
        optimizer = steepest.AdamW(model, state_dtype=torch.int4, **JUDGED)
        with steepest.step_in_backward(optimizer):
            for _ in range(2):
                model(torch.randn(1, 256, dtype=torch.bfloat16)).sum().backward()
                optimizer.step()

    assert 3 < peak_bytes(train) / (12 * 256 * 257) < 3.6


def test_it_is_saved_only_where_it_is_on_and_comes_back():
    judged, plain = steepest.SGD(make_params(), **JUDGED), steepest.SGD(make_params(), clip_by="model")
    assert "clip_by" not in plain.state_dict()["param_groups"][0]
    judged.load_state_dict(through_file(plain.state_dict()))
    plain.load_state_dict(through_file(judged.state_dict()))
    assert plain.param_groups[0]["clip_by"] == "tensor"


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([{}], {"clip_by": "layer", "max_grad_norm": 1}, "must be 'model' or 'tensor', got 'layer'"),
        ([{}], {"clip_by": None, "max_grad_norm": 1}, "must be 'model' or 'tensor'"),
        ([{}], {"clip_by": "tensor"}, "nothing to judge by"),
        ([{}, {"clip_by": "tensor"}], {"max_grad_norm": 1}, "every group must have the same"),
    ],
)
def test_what_cannot_take_effect_is_refused(groups, options, message):
    with pytest.raises(ValueError, match=message):
        steepest.SGD([group | {"params": make_params()} for group in groups], **options)
