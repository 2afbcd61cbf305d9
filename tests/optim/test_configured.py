"""Arguments as text, other values for a rule's fields, and what `help()` shows."""

import inspect
from dataclasses import dataclass

import pytest
import torch

import steepest
from tests.support import make_params
from tests.table import CASES, MODERN_CASES, TABLE

SHAPES = [(3, 3)]


def settings_of(optimizer):
    return {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}


@pytest.mark.parametrize("case", CASES + MODERN_CASES, ids=str)
def test_every_class_takes_its_arguments_as_text(case):
    meant = case.arguments | {"state_dtype": torch.bfloat16, "skip_above": 3.0, "skip_nonfinite": False, "fused": True}
    expected = settings_of(case.ours(make_params(shapes=SHAPES), **meant))
    texts, cls = {key: str(value) for key, value in meant.items()}, getattr(steepest, case.name)
    assert settings_of(cls(make_params(shapes=SHAPES), texts.pop("lr"), **texts)) == expected


def test_a_group_takes_settings_as_text_and_its_other_keys_stay_text():
    group = {"params": make_params(), "lr": "1e-4", "betas": ["0.5", 0.6], "state_dtype": "int8", "name": "1"}
    settings = settings_of(steepest.AdamW([group | {"amsgrad": "false", "lazy": "on"}], amsgrad=True))
    expected = {"lr": 1e-4, "betas": (0.5, 0.6), "state_dtype": torch.int8, "name": "1", "amsgrad": False, "lazy": True}
    assert settings.items() >= expected.items()


@dataclass(frozen=True)
class Moded(steepest.Rule):
    lr: float = 1.0
    mode: str | None = None
    skip_above: str = "Never"

    def update(self, param, grad, state, step):
        return param - self.lr * grad, {}


def test_keywords_override_a_rules_fields_and_its_texts_stay():
    optimizer = steepest.Optimizer(make_params(), Moded(), lr="0.25", mode="None", max_grad_norm="2", fused="no")
    expected = {"lr": 0.25, "mode": "None", "skip_above": "Never", "max_grad_norm": 2, "fused": False}
    assert settings_of(optimizer).items() >= expected.items()
    (param, _) = optimizer.param_groups[0]["params"]
    before, param.grad = param.detach().clone(), torch.full_like(param, 0.125)
    optimizer.step()
    torch.testing.assert_close(param.detach(), before - 0.25 * 0.125)


def test_an_override_is_checked_and_an_unknown_one_is_named():
    with pytest.raises(ValueError, match="lr must be"):
        steepest.Optimizer(make_params(), steepest.rules.AdamW(), lr=-1)
    with pytest.raises(TypeError, match="no option 'beta'; did you mean 'betas'"):
        steepest.Optimizer(make_params(), steepest.rules.AdamW(), beta=0.5)


def test_schedule_free_has_the_name_that_trainers_look_for():
    assert steepest.AdamWScheduleFree is steepest.ScheduleFreeAdamW
    assert type(steepest.create("adamwschedulefree", make_params())) is steepest.ScheduleFreeAdamW


@pytest.mark.parametrize("name", TABLE)
def test_help_explains_every_argument_and_option(name):
    cls = getattr(steepest, name)
    for argument in *inspect.signature(cls).parameters, *steepest.settings.options.Options.__annotations__:
        assert f"{argument}: " in cls.__doc__ or f"{argument} (" in cls.__doc__


def test_a_group_of_muon_is_read_before_it_gets_adamws_settings():
    group = {"params": make_params(), "use_muon": "false", "eps": "1e-3", "betas": "(0.5, 0.6)"}
    settings = settings_of(steepest.Muon([group], lr=0.02, adamw_lr=1e-4, adamw_weight_decay=0))
    assert (
        settings.items() >= {"lr": 1e-4, "weight_decay": 0, "eps": 1e-3, "adamw_eps": None, "betas": (0.5, 0.6)}.items()
    )


@pytest.mark.parametrize(("name", "keyword"), [("AdamW", "decoupled_weight_decay"), ("Muon", "use_muon")])
def test_a_class_takes_no_other_field_of_its_rule(name, keyword):
    with pytest.raises(TypeError, match=f"{name} takes no option '{keyword}'"):
        getattr(steepest, name)(make_params(shapes=SHAPES), **{keyword: False})


def test_the_recipes_take_text_and_the_warm_up():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    gan = steepest.recipes.GANOptimizer(first, second, spectral_norm="false", ema_decay="0.9", ema_warmup="true")
    assert [each.defaults.get("ema_warmup") for each in (gan.generator_optimizer, gan.discriminator_optimizer)] == [
        True,
        None,
    ]
    assert not torch.nn.utils.parametrize.is_parametrized(second)
    assert steepest.recipes.PPOOptimizer(first, second, value_lr="1e-3").optimizer.lr == 1e-3
    assert steepest.recipes.bert_optimizer(first, "1e-3", "10", "0", layer_decay="1")[0].lr == 1e-3
    assert steepest.recipes.MetaOptimizer(first, torch.dist, "1e-2", inner_steps="2").optimizer.lr == 1e-2
