"""`skip_above`, and each gradient's norm."""

import dataclasses
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.compact import assert_identical, snapshot
from tests.sparse.support import lookups
from tests.support import MATRICES, make_params, set_grads, through_file, train
from tests.table import EVERY


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_a_spike_changes_nothing(case, quick_backend):
    params = make_params(quick_backend.device, shapes=MATRICES)
    optimizer = case.ours(params, skip_above=20.0, max_grad_norm=1.0, ema_decay=0.9, backend=quick_backend.name)
    train(optimizer, range(2))
    assert not optimizer.last_step.skipped
    before = snapshot(optimizer)
    set_grads(params, 2, scale=10.0)
    optimizer.step()
    assert optimizer.last_step.skipped
    assert not optimizer.last_step.clipped
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("norm", "skipped"), [(5.0, False), (5.001, True), (math.inf, True), (math.nan, True)])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_limit_is_on_the_unscaled_norm_and_itself_passes(norm, skipped, scale, backend):
    param = torch.zeros(1, device=backend.device)
    optimizer = steepest.SGD([param], lr=1.0, skip_above=5, backend=backend.name, fused=True)
    param.grad = torch.full_like(param, norm * (scale or 1))
    if scale:
        optimizer.grad_scale, optimizer.found_inf = (torch.tensor(x, device=backend.device) for x in (scale, 0.0))
    optimizer.step()
    assert (optimizer.last_step.skipped.item(), param.item()) == (skipped, 0 if skipped else -5)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_limit_may_change_on_every_step(in_place):
    param, limit, found = torch.zeros(1), torch.tensor(0.5), []
    optimizer, param.grad = steepest.SGD([param], skip_above=limit), torch.ones(1)
    for value in 0.5, 2.0, 0.5, 3.0:
        optimizer.param_groups[0]["skip_above"] = limit.fill_(value) if in_place else value
        optimizer.step()
        found.append(optimizer.last_step.skipped.item())
    assert found == [True, False, True, False]


def test_it_is_a_key_only_where_given_and_survives_either_checkpoint():
    plain, limited = (steepest.AdamW(make_params(), skip_above=limit) for limit in (None, 3.0))
    assert "skip_above" not in plain.param_groups[0]
    limited.load_state_dict(through_file(plain.state_dict()))
    plain.load_state_dict(through_file(limited.state_dict()))
    plain.add_param_group({"params": make_params()})
    assert [group["skip_above"] for group in plain.param_groups] == [3.0, 3.0]


def test_a_bad_limit_groups_that_disagree_and_stepping_in_backward_are_refused():
    for limit in 0, -1, math.nan, True, "high":
        with pytest.raises(ValueError, match="skip_above must be"):
            steepest.SGD(make_params(), skip_above=limit)
    with pytest.raises(ValueError, match="every group must have the same"):
        steepest.SGD([{"params": make_params()}, {"params": make_params(), "skip_above": 1.0}])
    with pytest.raises(ValueError, match="skip_above"):
        steepest.step_in_backward(steepest.SGD(make_params(), skip_above=1.0))


@pytest.mark.filterwarnings("ignore:steepest steps .* view with gaps")
@pytest.mark.parametrize("scale", [None, 4.0])
def test_each_gradient_has_its_own_norm(scale, backend):
    """Tensors of several chunks, of none, of two dtypes, without a gradient, with a sparse one, and not fused."""
    params = make_params(backend.device, shapes=[(70_000,), (0,), (3,), (4,), (9, 2), (5, 4)])
    params += [*make_params(backend.device, torch.bfloat16, [(7,)]), params.pop().detach()[:, ::2]]
    optimizer = steepest.SGD([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=1.0, backend=backend.name)
    train(optimizer, [0])
    set_grads(params, 1)
    params[2].grad, params[4].grad = None, lookups(params[4], 0)
    expected = {
        param: param.grad.to_dense().double().norm() / (scale or 1) for param in params if param.grad is not None
    }
    if scale:
        optimizer.grad_scale, optimizer.found_inf = (torch.tensor(x, device=backend.device) for x in (scale, 0.0))
    optimizer.step()
    report = optimizer.last_step
    train(optimizer, [2])  # a report is not read at once
    assert list(map(id, report.grad_norms)) == list(map(id, expected))
    assert_close(list(report.grad_norms.values()), list(expected.values()), rtol=1e-6, atol=0)
    assert_close(torch.stack(list(report.grad_norms.values())).norm(), report.grad_norm)


def test_gradient_norms_belong_to_their_parameters_where_muon_reorders_them():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
    optimizer = steepest.Muon(steepest.roles(model, {"0.*": {"decay": False}}), skip_nonfinite=True)
    train(optimizer, [0])
    for param, norm in optimizer.last_step.grad_norms.items():
        assert norm.item() == pytest.approx(param.grad.norm().item())


def test_there_are_none_when_no_norm_was_taken():
    optimizer = steepest.SGD(make_params())
    assert optimizer.last_step.grad_norms is None
    train(optimizer, [0])
    assert optimizer.last_step.grad_norms is None
    optimizer = steepest.SGD(make_params(), max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.last_step.grad_norms == {}


def test_a_report_that_is_logged_or_pickled_has_just_its_three_values():
    train(optimizer := steepest.SGD(make_params(shapes=[(100, 100)]), max_grad_norm=1.0), [0])
    report = optimizer.last_step
    assert report.grad_norms is report.grad_norms
    assert vars(report).keys() == dataclasses.asdict(report).keys() == {"grad_norm", "clipped", "skipped"}
    assert len(pickled := pickle.dumps(report)) < 5000
    assert pickle.loads(pickled) == report
