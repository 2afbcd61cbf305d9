"""Wrappers and the newer classes against the packages that they follow."""

import copy

import optimi
import pytest
import schedulefree
import timm.optim
import torch
from torch.testing import assert_close

import steepest
from steepest.wrappers import Hyperball, Lookahead, Mars, ScheduleFree
from tests.support import make_params, set_grads, train

TIGHT = {"rtol": 1e-10, "atol": 1e-10}
ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


def pair(dtype=torch.float64):
    return [make_params(dtype=dtype, shapes=[(5, 7), (3,), (2, 3, 4)]) for _ in range(2)]


def run(*optimizers, steps=range(14)):
    """With a rate that rises and falls."""
    for step in steps:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.05 * min((1 + step) / 4, 1 - step / 20)
            train(optimizer, [step])


@pytest.mark.parametrize("caution", [False, True])
def test_mars_agrees_with_timm(caution):
    ours, theirs = pair()
    wrappers = [Mars(0.1), "cautious"][: 1 + caution]
    run(steepest.AdamW(ours, wrappers=wrappers, **ADAM), timm.optim.Mars(theirs, gamma=0.1, caution=caution, **ADAM))
    assert_close(ours, theirs, **TIGHT)


def test_lookahead_agrees_with_timm_once_that_has_its_slow_weights():
    """timm takes them from the first k fast steps, where the paper takes the first weights."""
    ours, theirs = pair()
    peer = timm.optim.Lookahead(torch.optim.AdamW(theirs, **ADAM), alpha=0.4, k=3)
    slow = [param.detach().clone() for param in theirs]
    optimizer = steepest.AdamW(ours, wrappers=[Lookahead(3, 0.4)], **ADAM)
    run(optimizer, peer, steps=range(2))
    for param, first in zip(theirs, slow, strict=True):
        peer._base_optimizer.state[param]["lookahead_slow_buff"] = first
    run(optimizer, peer, steps=range(2, 14))
    assert_close(ours, theirs, **TIGHT)


@pytest.mark.parametrize("name", ["RMSprop", "AdamW"])
def test_schedule_free_agrees_with_its_authors_wrapper(name):
    ours, theirs = pair()
    optimizer = getattr(steepest, name)(ours, weight_decay=0.1, wrappers=[ScheduleFree(0.8)])
    peer = schedulefree.ScheduleFreeWrapper(getattr(torch.optim, name)(theirs, weight_decay=0.1), momentum=0.8)
    peer.train()
    for param in theirs:  # or torch would take the wrapper's entry for a state of its own
        param.grad = torch.zeros_like(param)
    peer.base.param_groups[0]["lr"] = 0
    peer.base.step()
    for state in peer.base.state.values():
        for value in state.values():
            value.zero_()
    run(optimizer, peer)
    assert_close(ours, theirs, **TIGHT)
    optimizer.eval(), peer.eval()
    assert_close(ours, theirs, **TIGHT)


def test_hyperball_keeps_each_matrix_on_its_sphere_and_lets_zeros_leave():
    params = make_params(dtype=torch.float64, shapes=[(6, 9), (6, 9)])
    params[1].detach().zero_()
    plain, radius = copy.deepcopy(params), params[0].norm().item()
    optimizer = steepest.Muon(params, lr=0.01, weight_decay=0.5, wrappers=[Hyperball()])
    train(optimizer, [0])
    train(steepest.Muon(plain, lr=0.01), [0])
    assert_close(params[1], plain[1], **TIGHT)
    for step in range(1, 6):
        before = params[0].detach().clone()
        train(optimizer, [step])
        assert params[0].norm().item() == pytest.approx(radius, rel=1e-12)
        assert (params[0] - before).norm().item() == pytest.approx(0.01 * radius, rel=0.1)


@pytest.mark.parametrize(
    "flags",
    [
        {"caution": True, "weight_decay": 0.3},
        {"caution": True, "maximize": True},
        {"weight_decay": 0.3, "decoupled": True, "corrected_weight_decay": True},
    ],
    ids=str,
)
def test_adopt_agrees_with_timm(flags):
    ours, theirs = pair()
    run(steepest.ADOPT(ours, lr=0.05, **flags), timm.optim.Adopt(theirs, lr=0.05, **flags))
    assert_close(ours, theirs, **TIGHT)


@pytest.mark.parametrize(
    "flags", [{}, {"decouple_lr": True, "weight_decay": 5e-4}, {"decouple_lr": True, "max_lr": 9}], ids=str
)
@pytest.mark.filterwarnings("ignore:You are using weight_decay")
def test_stable_adamw_agrees_with_optimi(flags):
    """Its decays are computed in float32."""
    ours, theirs = pair()
    optimizers = steepest.StableAdamW(ours, 0.05, **flags), optimi.StableAdamW(theirs, 0.05, **flags)
    run(*optimizers)
    for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
        set_grads(params, 99, scale=100)  # which lowers the rate
        optimizer.step()
    assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("StableAdamW", {"gradient_release": True}, "step_in_backward"),
        ("StableAdamW", {"max_lr": 0.1}, "no effect without decouple_lr"),
        ("StableAdamW", {"kahan_sum": True, "rounding": "nearest"}, "contradicts"),
        ("ADOPT", {"corrected_weight_decay": True}, "needs decoupled"),
    ],
)
def test_an_argument_that_would_have_no_effect_is_refused(name, flags, message):
    with pytest.raises(ValueError, match=message):
        getattr(steepest, name)(make_params(), **flags)


@pytest.mark.parametrize(
    ("kahan_sum", "rounding"), [(None, "compensated"), (True, "compensated"), (False, "stochastic")]
)
def test_kahan_sum_chooses_the_rounding(kahan_sum, rounding):
    assert steepest.StableAdamW(make_params(), kahan_sum=kahan_sum).defaults["rounding"] == rounding
