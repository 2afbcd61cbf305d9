"""What is not known when an optimizer is built: the shapes of lazy layers, and whether a first step will be taken."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steepest
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.support import MATRICES, make_params, set_grads, train
from tests.table import EVERY


def lazy_network():
    layers = nn.LazyConv1d(4, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(1)
    return nn.Sequential(*layers)


def fit(model, optimizer, device):
    torch.manual_seed(0)
    inputs = torch.randn(6, 3, 4).to(device)
    for _ in range(2):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def materialised(device):
    model = lazy_network().to(device)
    torch.manual_seed(0)
    model.eval()(torch.randn(6, 3, 4).to(device))
    return model.train()


@pytest.mark.parametrize("case", EVERY, ids=str)
@pytest.mark.slow_in_interpreter
def test_an_optimizer_built_before_the_first_forward_pass_steps_like_one_built_after(case, backend):
    models = lazy_network().to(backend.device), materialised(backend.device)
    optimizers = [case.ours(model, backend=backend.name) for model in models]
    assert "lazy: 8 tensors" in optimizers[0].explain()
    assert not optimizers[0].state_dict()["state"]
    for model, optimizer in zip(models, optimizers, strict=True):
        fit(model, optimizer, backend.device)
    assert_identical(*map(snapshot, optimizers))


def test_groups_and_stepping_in_backward_take_lazy_layers_too():
    models = lazy_network(), materialised("cpu")
    optimizers = [steepest.AdamW(steepest.param_groups(model, 0.1, 0.5)) for model in models]
    steepest.step_in_backward(optimizers[0])
    for model, optimizer in zip(models, optimizers, strict=True):
        fit(model, optimizer, "cpu")
    assert_identical(*map(snapshot, optimizers))


def test_what_needs_a_lazy_shape_says_so():
    model, saved = nn.LazyLinear(3), steepest.Adam(nn.Linear(2, 3))
    train(saved, [0])
    with pytest.raises(ValueError, match=r"'weight', which has no shape yet"):
        steepest.Adam(model).load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"ParameterList.0 is lazy.*forward pass first"):
        steepest.param_groups(nn.ParameterList([nn.UninitializedParameter()]), 0.1, 0.1)
    optimizer = steepest.Muon(model.parameters())
    model(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match=r"Muon .*\(3,\).*use_muon=False"):
        optimizer.step()


def skip_a_step(optimizer, params, by):
    set_grads(params, 0, math.inf)
    if by == "scaler":
        optimizer.grad_scale, optimizer.found_inf = None, torch.ones((), device=params[0].device)
    optimizer.step()
    optimizer.found_inf = None


@pytest.mark.parametrize(("by", "resumed"), [("skip_nonfinite", False), ("scaler", False), ("skip_nonfinite", True)])
@pytest.mark.parametrize(
    ("name", "early", "late"),
    [
        ("Rprop", {"lr": 0.0}, {"lr": 0.01}),
        ("Rprop", {"lr": 0.5}, {"lr": 0.0}),
        ("ASGD", {"lr": 0.0}, {"lr": 0.01}),
        ("Adagrad", {"initial_accumulator_value": 0.0}, {"initial_accumulator_value": 9.0}),
    ],
    ids=str,
)
def test_first_values_come_from_the_first_step_that_is_taken(backend, name, early, late, by, resumed):
    params, expected = make_params(backend.device), make_params()
    options = {"fused": True} if by == "scaler" else {"skip_nonfinite": True}
    optimizer = getattr(steepest, name)(params, backend=backend.name, **early, **options)
    for _ in range(2):
        skip_a_step(optimizer, params, by)
    if resumed:
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), getattr(steepest, name)(params, backend=backend.name)
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0].update(late)
    train(optimizer, range(2))
    train(getattr(torch.optim, name)(expected, **late), range(2))
    assert_close(params, expected, check_device=False)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_a_first_step_skipped_at_another_rate_leaves_no_trace_in_any_optimizer(case):
    sides = [make_params(shapes=MATRICES) for _ in range(2)]
    skipping, plain = (case.ours(params, skip_nonfinite=True, ema_decay=0.5) for params in sides)
    skipping.set_lr(0)
    skip_a_step(skipping, sides[0], "skip_nonfinite")
    skipping.param_groups[0]["lr"] = case.arguments["lr"]
    train(skipping, range(3))
    train(plain, range(3))
    assert_identical(snapshot(skipping), snapshot(plain))


def test_first_values_that_the_caller_gave_are_kept(backend):
    param = torch.zeros(2, device=backend.device)
    optimizer = steepest.Rprop([param], skip_nonfinite=True, backend=backend.name)
    optimizer.state[param] = {"step": 0, "prev": torch.zeros_like(param), "step_size": param.new_tensor([1.0, 2.0])}
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert param.tolist() == [-1, -2]


def test_the_first_parameter_of_its_kind_gets_its_state_only_once():
    (param,) = make_params(shapes=[(1013, 97)])  # a shape that no other test has
    set_grads([param], 0)
    assert peak_bytes(steepest.Adam([param]).step) < 2.5 * param.nbytes
