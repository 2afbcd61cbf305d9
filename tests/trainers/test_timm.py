"""Our names in timm's factory."""

import argparse
import copy

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2, optimizer_kwargs
from timm.scheduler import CosineLRScheduler
from torch.testing import assert_close

import steepest
from tests.support import make_params, set_grads
from tests.table import TABLE


@pytest.fixture(autouse=True)
def _registered():
    steepest.integrations.timm.register()


def make_model():
    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=32, depth=2, num_classes=3)


def fit(model, optimizer, steps=3):
    scheduler = CosineLRScheduler(optimizer, t_initial=steps)
    for step, images in enumerate(torch.randn(steps, 2, 3, 32, 32, generator=torch.Generator().manual_seed(0))):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.to(model.head.weight)), torch.tensor([0, 2])).backward()
        optimizer.step()
        scheduler.step(step + 1)
    return list(model.parameters())


@pytest.mark.parametrize("name", ["adamw", "sgd", "momentum", "rmsprop", "adagrad", "lookahead_adam"])
def test_with_the_prefix_a_name_trains_as_timms_own(name):
    ours, theirs = make_model().double(), make_model().double()
    wrapper, _, plain = name.rpartition("_")
    flags = argparse.Namespace(opt=name, lr=0.01, weight_decay=0.05, momentum=0.8, opt_eps=1e-3, layer_decay=0.7)
    expected = fit(theirs, create_optimizer_v2(theirs, **optimizer_kwargs(flags)))
    flags.opt = f"{wrapper}_steepest_{plain}".lstrip("_")
    optimizer = create_optimizer_v2(ours, **optimizer_kwargs(flags))
    assert isinstance(getattr(optimizer, "_base_optimizer", optimizer), steepest.Optimizer)
    assert_close(fit(ours, optimizer), expected, rtol=1e-9, atol=1e-9)


def shared_names():
    names = timm.optim.list_optimizers()
    return [name for name in names if f"steepest_{name}" in names]


@pytest.mark.parametrize("settings", [{}, {"lr": 0.01, "weight_decay": 0.05, "betas": (0.8, 0.9)}], ids=str)
def test_every_name_that_timm_has_too_gives_its_results(settings):
    """Some of the shapes are large enough for Adafactor's factors and for Muon, and some are not."""
    shapes = [(18, 20, 2, 2), (20, 24), (3, 18, 20), (3, 40), (24,)]
    assert {"adafactor", "lamb", "lars", "lion", "muon", "sgd"} <= set(shared_names())
    for name in shared_names():
        start, ours, theirs = (
            torch.nn.ParameterList(make_params(dtype=torch.float64, shapes=shapes)) for _ in range(3)
        )
        for model, prefix in (ours, "steepest_"), (theirs, ""):
            optimizer = create_optimizer_v2(model, prefix + name, **settings)
            for step in range(4):
                set_grads(model, step)
                optimizer.step()
        for found, expected, first in zip(ours, theirs, start, strict=True):
            tolerance = 0.06 if name == "muon" else 1e-6  # timm's multiplies in bfloat16
            assert (found - expected).norm() <= tolerance * (expected - first).norm(), (name, found.shape)


@pytest.mark.parametrize("name", TABLE)
def test_every_optimizer_has_a_name_and_takes_our_options(name):
    model = make_model()
    before = copy.deepcopy(model.head.weight)
    optimizer = create_optimizer_v2(model, f"steepest_{name}", lr=0.01, max_grad_norm="1e-3", backend="torch")
    assert type(optimizer) is timm.optim.get_optimizer_class(f"steepest_{name}", False) is getattr(steepest, name)
    fit(model, optimizer, steps=2)
    assert optimizer.last_step.clipped
    assert not model.head.weight.equal(before)


def test_normuon_gets_the_hidden_matrices_and_keeps_timms_decay_and_layers():
    model = make_model()
    settings = {"lr": 0.02, "weight_decay": 0.05, "layer_decay": 0.5, "eps": 1e-6, "fallback_list": ["*.fc2.*"]}
    ours, timms = (create_optimizer_v2(model, name, **settings) for name in ("steepest_normuon", "adamw"))

    def by_parameter(optimizer, *keys):
        return {param: [group[key] for key in keys] for group in optimizer.param_groups for param in group["params"]}

    assert by_parameter(ours, "lr", "lr_scale", "weight_decay") == by_parameter(timms, "lr", "lr_scale", "weight_decay")
    hidden = {name for group in ours.param_groups if group["use_muon"] for name in group["param_names"]}
    assert hidden == {f"blocks.{i}.{layer}.weight" for i in (0, 1) for layer in ("attn.qkv", "attn.proj", "mlp.fc1")}
    assert (ours.defaults["eps"], ours.defaults["adamw_eps"]) == (1e-7, 1e-6)


def test_timms_own_names_stay_and_an_unknown_one_of_ours_is_an_error():
    steepest.integrations.timm.register()
    assert type(create_optimizer_v2(make_model(), "adamw")) is torch.optim.AdamW
    with pytest.raises(ValueError, match="steepest_adan not found"):
        create_optimizer_v2(make_model(), "steepest_adan")


def test_a_version_without_the_registry_is_told(monkeypatch):
    monkeypatch.delattr("timm.optim._optim_factory.default_registry")
    with pytest.raises(RuntimeError, match="has no registry"):
        steepest.integrations.timm.register()


def test_groups_of_the_users_own_keep_their_keys():
    model = make_model()
    qkv, proj = model.blocks[0].attn.qkv.weight, model.blocks[0].attn.proj.weight
    groups = [{"params": [qkv], "split": 3}, {"params": [proj], "use_muon": False}]
    optimizer = create_optimizer_v2(model, "steepest_muon", param_group_fn=lambda _: groups)
    assert [(group["use_muon"], group["split"]) for group in optimizer.param_groups] == [(True, 3), (False, 1)]
    optimizer = create_optimizer_v2(model, "steepest_muon", param_group_fn=torch.nn.Module.parameters)
    assert [group["use_muon"] for group in optimizer.param_groups] == [True, False]
    optimizer = create_optimizer_v2([{"params": [proj], "use_fallback": True}], "steepest_muon")
    assert not optimizer.param_groups[0]["use_muon"]


def test_a_generator_of_parameters_one_epsilon_for_two_and_the_other_name():
    assert len(create_optimizer_v2(torch.nn.Linear(2, 2).parameters(), "steepest_rprop").param_groups[0]["params"]) == 2
    assert create_optimizer_v2(make_model(), "steepest_adafactor", eps=1e-6).defaults["eps"] == (1e-6, 1e-3)
    assert type(create_optimizer_v2(make_model(), "steepest_adamwschedulefree")) is steepest.ScheduleFreeAdamW
