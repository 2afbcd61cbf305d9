"""A value means the same, and is checked alike, however it arrives."""

import json
import math
import warnings

import pytest
import torch
from torch import nn

import steepest
from steepest.compiler.clipping import Clipping, GradSummary
from tests.compact import assert_identical, snapshot
from tests.support import MATRICES, make_params, params_of, through_file, train
from tests.table import TABLE

BAD = [
    ("lr", -1.0),
    ("lr", math.nan),
    ("lr", True),
    ("lr", "True"),
    ("lr", "off"),
    ("lr", torch.tensor(-1.0)),
    ("betas", (0.9, 1.0)),
    ("betas", (0.9,)),
    ("eps", -1e-8),
    ("weight_decay", math.inf),
    ("amsgrad", "perhaps"),
    ("ema_decay", 1.5),
    ("ema_decay", torch.tensor(1.0)),
    ("max_grad_norm", -1.0),
    ("max_grad_norm", torch.tensor(-1.0)),
    ("skip_above", torch.tensor(0.0)),
    ("state_dtype", torch.float16),
    ("rounding", "up"),
]
ALIKE = [
    ("lr", "2e-2", 0.02),
    ("betas", "0.8,0.9", (0.8, 0.9)),
    ("betas", " [0.8, 0.9,] ", (0.8, 0.9)),
    ("amsgrad", "False", False),
    ("state_dtype", "bf16", torch.bfloat16),
    ("max_grad_norm", torch.tensor(0.0), None),
    ("max_grad_norm", "0", None),
    ("ema_decay", torch.tensor(0.25), 0.25),
]


def give(way, optimizer, key, value):
    if way == "checkpoint":
        saved = optimizer.state_dict()
        saved["param_groups"][0][key] = value
        optimizer.load_state_dict(saved)
    else:
        optimizer.param_groups[0][key] = value
    train(optimizer, [2])


@pytest.mark.parametrize(("key", "value"), BAD, ids=str)
def test_a_bad_value_gets_one_message_before_anything_is_written(key, value):
    with pytest.raises(ValueError, match=key) as first:
        steepest.AdamW(make_params(), **{key: value})
    for way in ["edit"] + ["checkpoint"] * (key != "state_dtype"):  # which is not taken from one
        train(optimizer := steepest.AdamW(make_params()), range(2))
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=key) as later:
            give(way, optimizer, key, value)
        assert str(later.value) == str(first.value)
        assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("key", "given", "meant"), ALIKE, ids=str)
def test_another_spelling_gives_the_same_steps(key, given, meant, quick_backend):
    for way in "constructor", "edit", "checkpoint":
        found = []
        for value in given, meant:
            settings = {key: value} if way == "constructor" else {}
            optimizer = steepest.AdamW(make_params(quick_backend.device), backend=quick_backend.name, **settings)
            train(optimizer, range(2))
            if not settings:
                give(way, optimizer, key, value)
            found.append(snapshot(optimizer))
        assert_identical(*found)


def test_a_tensor_that_changes_in_place_is_checked_again():
    train(optimizer := steepest.SGD(make_params(), lr=(lr := torch.tensor(0.1))), range(2))
    lr.fill_(math.nan)
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()


@pytest.mark.parametrize("limit", [0.0, -1.0, math.nan])
def test_a_limit_that_could_not_be_checked_is_off_unless_it_is_above_0(limit):
    clipping = Clipping(max_grad_norm=torch.tensor(limit), skip_above=torch.tensor(limit))
    decision = clipping.decide(GradSummary(torch.tensor(5.0)))
    assert (decision.factor.item(), decision.skipped.item()) == (1, False)


@pytest.mark.parametrize(("key", "near"), [("weight_decy", "weight_decay"), ("LR", "lr"), ("ema_dacay", "ema_decay")])
def test_a_misspelt_key_of_a_group_gets_a_warning(key, near):
    with pytest.warns(UserWarning, match=f"{key!r}; did you mean {near!r}"):
        steepest.AdamW([{"params": make_params(), key: 0.1}])


@pytest.mark.parametrize("name", TABLE)
def test_the_keys_of_trainers_and_schedulers_get_none(name):
    keys = ["name", "lr_scale", "initial_lr", "max_lr", "max_momentum", "weight_decay_scale", "layer_decay", "layer"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "steepest makes no use")
        optimizer = getattr(steepest, name)([{"params": make_params(shapes=MATRICES), **dict.fromkeys(keys, 1)}])
        copy = type(optimizer)([dict(group) for group in optimizer.param_groups])
    assert copy.param_groups[0]["layer"] == 1


def test_state_under_numbers_as_text_is_loaded():
    train(first := steepest.AdamW(make_params()), range(2))
    saved, second = first.state_dict(), steepest.AdamW(params_of(first))
    groups = json.loads(json.dumps(saved["param_groups"]))
    second.load_state_dict({"state": {str(key): x for key, x in saved["state"].items()}, "param_groups": groups})
    assert_identical(snapshot(second), snapshot(first))


@pytest.mark.parametrize("key", [7, "7", "layer.weight", torch.zeros(1)], ids=repr)
def test_state_of_no_parameter_is_refused(key):
    train(optimizer := steepest.AdamW(make_params()), [0])
    saved = optimizer.state_dict()
    saved["state"][key] = saved["state"].pop(0)
    with pytest.raises(ValueError, match="no parameter of its groups"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("value", [-1.0, math.nan])
@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("AdamW", {}, "exp_avg_sq"),
        ("Adamax", {}, "exp_inf"),
        ("Adagrad", {}, "sum"),
        ("Adagrad", {"rowwise": True}, "sum"),
        ("RMSprop", {"centered": True}, "square_avg"),
        ("Adafactor", {}, "col_var"),
        ("NorMuon", {}, "second_momentum_buffer"),
    ],
)
def test_a_second_moment_that_cannot_be_one_is_refused(name, settings, key, value, state_dtype):
    params = make_params(shapes=[(64, 64)])
    train(first := getattr(steepest, name)(params, backend="torch", **settings), [0])
    saved = through_file(first.state_dict())
    saved["state"][0][key][0, 0] = value
    with pytest.raises(ValueError, match=f"{key!r} of parameter 0 of group 0 has a (negative value|NaN)"):
        getattr(steepest, name)(params, state_dtype=state_dtype, **settings).load_state_dict(saved)


@pytest.mark.parametrize("is_first_named", [True, False])
def test_groups_with_and_without_names_train_and_resume_together(is_first_named):
    def start():
        torch.manual_seed(0)
        first, second = nn.Linear(3, 2), nn.Linear(2, 2)
        optimizer = steepest.AdamW(first if is_first_named else first.parameters())
        optimizer.add_param_group({"params": second.parameters() if is_first_named else second, "lr": 0.1})
        optimizer.add_param_group({"params": torch.zeros(2)})
        return optimizer

    theirs = torch.optim.AdamW([{key: group[key] for key in ("params", "lr")} for group in start().param_groups])
    first, second = start(), start()
    train(theirs, range(3)), train(first, range(2))
    second.load_state_dict(through_file(first.state_dict()))
    for param, other in zip(params_of(second), params_of(first), strict=True):
        param.detach().copy_(other)
    train(second, [2])
    torch.testing.assert_close(params_of(second), params_of(theirs))


def test_text_in_a_group_of_muons_model_lasts_through_a_warm_up_and_a_checkpoint():
    found = []
    for decay in "0.5", 0.5:
        torch.manual_seed(0)
        optimizer = steepest.Muon(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)), ema_decay=0.9)
        for step in range(3):
            optimizer.param_groups[1].update(weight_decay=decay, ema_decay=decay, lr=0.1 * step)
            optimizer.state_dict()
            train(optimizer, [step])
        found.append(snapshot(optimizer))
    assert_identical(*found)
