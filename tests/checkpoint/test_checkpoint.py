"""Checkpoints: resuming, copying, passing to and from torch's classes, and refusing what does not fit."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.support import BITWISE, MATRICES, make_params, params_of, through_file, train
from tests.table import CASES, MODERN, OPTIMIZERS

TIGHT = {"rtol": 1e-11, "atol": 1e-11}
OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9, "ema_warmup": False}


def cloned(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def assert_same_run(a, b):
    assert_close(params_of(a), params_of(b), **BITWISE)
    assert_close(a.state_dict()["state"], b.state_dict()["state"], **BITWISE)


def trained(optimizer):
    train(optimizer, range(3))
    return optimizer


def assert_refused(optimizer, checkpoint, match):
    before = copy.deepcopy(trained(optimizer))
    with pytest.raises(ValueError, match=match):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.state_dict()["param_groups"] == before.state_dict()["param_groups"]
    assert_same_run(trained(optimizer), trained(before))


@pytest.mark.parametrize("case", OPTIMIZERS + MODERN, ids=str)
def test_a_resumed_run_is_bit_identical_schedule_included(case):
    other = {"weight_decay": 0.3} if case.row.coupled else {"lr": 0.03}

    def build(params, **options):
        optimizer = case.ours([{"params": params[:1]}, {"params": params[1:], **other}], **options)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    def run(optimizer, scheduler, steps):
        for step in steps:
            train(optimizer, [step])
            scheduler.step()

    whole = build(make_params(shapes=MATRICES), **OPTIONS)
    run(*whole, range(3))
    resumed = build(cloned(params_of(whole[0])))
    for part, saved in zip(resumed, through_file([part.state_dict() for part in whole]), strict=True):
        part.load_state_dict(saved)
    run(*whole, range(3, 6))
    run(*resumed, range(3, 6))
    assert_same_run(resumed[0], whole[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64], ids=str)
def test_an_optimizer_that_has_stepped_can_be_rolled_back(backend, dtype):
    params = make_params(backend.device, dtype)
    optimizer = trained(steepest.NAdam(params, lr=0.1, backend=backend.name, **OPTIONS))
    weights, saved = through_file([[param.detach() for param in params], optimizer.state_dict()])
    train(optimizer, [3])
    expected = copy.deepcopy(optimizer)
    for param, weight in zip(params, weights, strict=True):
        param.detach().copy_(weight)
    optimizer.load_state_dict(saved)
    train(optimizer, [3])
    assert_same_run(optimizer, expected)


def test_numpy_and_tensor_hyperparameters_load_with_weights_only():
    optimizer = steepest.Adam(make_params(), torch.tensor(0.5), np.array([0.5, 0.75]), max_grad_norm=np.float32(2))
    optimizer.param_groups[0]["eps"] = np.float64(0.25)
    other = steepest.Adam(make_params())
    other.load_state_dict(through_file(trained(optimizer).state_dict()))
    group = other.param_groups[0]
    assert (group["lr"], group["betas"], group["eps"], group["max_grad_norm"]) == (0.5, (0.5, 0.75), 0.25, 2)


@pytest.mark.parametrize(
    ("dtype", "key", "value"),
    [(torch.float16, "exp_avg_sq", 2.0**-40), (torch.bfloat16, "ema", 1 + 2.0**-20)],
    ids=["float16-moment", "bfloat16-average"],
)
def test_state_wider_than_its_parameter_is_loaded_without_rounding(dtype, key, value):
    optimizer = trained(steepest.Adam(make_params(dtype=dtype), ema_decay=0.9))
    saved = through_file(optimizer.state_dict())
    saved["state"][0] |= {key: torch.full((5, 7), value), "step": torch.tensor(2.0**24 + 1, dtype=torch.float64)}
    optimizer.load_state_dict(saved)
    state = optimizer.state[params_of(optimizer)[0]]
    assert_close(state[key], torch.full((5, 7), value), **BITWISE)
    assert state["step"].item() == 2**24 + 1


def test_torchs_float16_state_is_widened():
    theirs = trained(torch.optim.Adam(make_params(dtype=torch.float16)))
    ours = steepest.Adam(make_params(dtype=torch.float16))
    ours.load_state_dict(theirs.state_dict())
    assert_close(
        ours.state_dict()["state"][0]["exp_avg"], theirs.state_dict()["state"][0]["exp_avg"].float(), **BITWISE
    )


def _loaded(optimizer):
    other = steepest.AdamW(cloned(params_of(optimizer)))
    other.load_state_dict(optimizer.state_dict())
    return other


def _pickled(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize("duplicate", [_loaded, copy.deepcopy, _pickled])
def test_a_copy_and_its_original_go_on_independently(duplicate):
    original, expected = (trained(steepest.AdamW(make_params(), torch.tensor(0.1), **OPTIONS)) for _ in range(2))
    other = duplicate(original)
    train(expected, range(3, 6))
    for optimizer in (original, other):
        train(optimizer, range(3, 6))
        optimizer.set_lr(0)
    assert_same_run(original, expected)
    assert_same_run(other, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_a_copy_keeps_its_back_end_and_its_word_to_the_scaler(duplicate):
    other = duplicate(steepest.AdamW(make_params(), backend="torch", fused=True))
    assert other._step_supports_amp_scaling
    assert "backend='torch'" in other.explain()


@pytest.mark.usefixtures("float64_default")
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_training_goes_on_from_torchs_class_to_ours_and_back(case, steps):
    expected, optimizer = (case.torchs(make_params(dtype=torch.float64)) for _ in range(2))
    train(expected, range(steps + 6))
    train(optimizer, range(steps))
    for start, library in ((steps, steepest), (steps + 3, torch.optim)):
        saved = through_file(optimizer.state_dict())
        optimizer = getattr(library, case.name)(params_of(optimizer))
        optimizer.load_state_dict(saved)
        train(optimizer, range(start, start + 3))
    assert_close(params_of(optimizer), params_of(expected), **TIGHT)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_torchs_class_takes_a_checkpoint_that_began_as_ours(case, foreach, steps):
    expected, ours = case.torchs(make_params()), case.ours(make_params(), foreach=foreach)
    train(expected, range(steps + 3))
    train(ours, range(steps))
    theirs = getattr(torch.optim, case.name)(params_of(ours))
    theirs.load_state_dict(through_file(ours.state_dict()))
    train(theirs, range(steps, steps + 3))
    assert_close(params_of(theirs), params_of(expected))


@pytest.mark.usefixtures("float64_default")
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_an_old_checkpoint_of_torch_with_plain_numbers_and_fewer_keys_loads(case):
    theirs = trained(case.torchs(make_params(dtype=torch.float64)))
    saved = through_file(theirs.state_dict())
    for key in ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"):
        saved["param_groups"][0].pop(key, None)
    for state in saved["state"].values():
        state |= {key: (int if key == "step" else float)(value) for key, value in state.items() if not value.ndim}
    ours = getattr(steepest, case.name)(cloned(params_of(theirs)))
    ours.load_state_dict(saved)
    assert_close(params_of(trained(ours)), params_of(trained(theirs)), **TIGHT)


def test_our_options_keep_their_values_under_torchs_checkpoint():
    options = OPTIONS | {"bias_correction": False, "eps_root": 0.5}
    ours = steepest.AdamW(make_params(), **options)
    ours.load_state_dict(trained(torch.optim.AdamW(make_params(), lr=0.25)).state_dict())
    assert (options | {"lr": 0.25}).items() <= ours.param_groups[0].items()
    train(ours, [3])
    expected = [0.9 * start + 0.1 * param for param, start in zip(params_of(ours), make_params(), strict=True)]
    with ours.ema_weights():
        assert_close(params_of(ours), expected)


def test_a_users_group_key_is_not_mistaken_for_another_algorithm():
    saved = trained(torch.optim.AdamW([{"params": make_params(), "lr_decay": 0.9}])).state_dict()
    ours = steepest.AdamW(make_params())
    ours.load_state_dict(saved)
    assert ours.param_groups[0]["lr_decay"] == 0.9
    assert_refused(steepest.RAdam(make_params()), saved, "another algorithm")


def test_a_group_added_after_a_resume_is_clipped_with_the_rest():
    optimizer = steepest.SGD(make_params())
    optimizer.load_state_dict(steepest.SGD(make_params(), max_grad_norm=2.0).state_dict())
    optimizer.add_param_group({"params": make_params()})
    assert [group["max_grad_norm"] for group in optimizer.param_groups] == [2.0, 2.0]


def test_the_layout_is_torchs_with_the_format_in_each_group_and_no_back_end():
    saved = trained(steepest.SGD([{"params": [param]} for param in make_params()], backend="torch")).state_dict()
    assert saved.keys() == {"state", "param_groups"}
    assert all(group["steepest_format"] == 2 and "backend" not in group for group in saved["param_groups"])
    assert_close(saved["state"], {index: {"step": torch.tensor(3.0)} for index in range(2)})


def test_a_newer_format_is_refused():
    saved = steepest.Adam(make_params()).state_dict()
    saved["param_groups"][0]["steepest_format"] += 1
    assert_refused(steepest.Adam(make_params()), saved, "format 3.*upgrade")


@pytest.mark.parametrize(
    ("shapes", "match"),
    [
        (((5, 7), (4,)), "parameter 1 .*shape|shape.*parameter 1"),
        (((7, 5), (3,)), "shape"),
        (((5, 7),), r"\[1\].*\[2\]"),
    ],
)
def test_a_checkpoint_of_other_shapes_is_refused(shapes, match):
    saved = trained(steepest.Adam(make_params(shapes=shapes), lr=0.5)).state_dict()
    assert_refused(steepest.Adam(make_params()), saved, match)


@pytest.mark.parametrize("source", ["ours", "torchs"])
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_a_checkpoint_of_another_algorithm_is_refused(case, source):
    saved = trained(getattr(case, source)(make_params())).state_dict()
    for other in OPTIMIZERS:
        if other.name != case.name and not (source == "torchs" and {case.name, other.name} == {"Adam", "AdamW"}):
            assert_refused(other.ours(make_params()), saved, f"another algorithm: .*{case.name}")


def test_torchs_coupled_decay_is_not_taken_for_adamws():
    saved = torch.optim.Adam(make_params(), weight_decay=0.1).state_dict()
    assert_refused(steepest.AdamW(make_params()), saved, "another algorithm")


def test_a_models_checkpoint_or_a_bad_hyperparameter_is_refused():
    assert_refused(steepest.Adam(make_params()), torch.nn.Linear(1, 1).state_dict(), "param_groups")
    saved = steepest.Adam(make_params()).state_dict()
    saved["param_groups"][0]["lr"] = -1.0
    assert_refused(steepest.Adam(make_params()), saved, "lr.*-1")


def _named(*groups):
    """Parameters of one shape, so that only their names tell them apart."""
    params = iter(make_params(shapes=[(3,)] * 3))
    return [{"params": [(name, next(params)) for name in names]} for names in groups]


@pytest.mark.parametrize("library", [steepest, torch.optim], ids=["ours", "torchs"])
@pytest.mark.parametrize(
    ("groups", "sources", "rates"),
    [
        ((["b", "a"], ["c"]), [1, 0, 2], [0.1, 0.2]),
        ((["c"], ["b", "a"]), [2, 1, 0], [0.2, 0.1]),
        ((["module.b", "module.a"], ["module.c"]), [1, 0, 2], [0.1, 0.2]),
        ((["y", "x"], ["z"]), [0, 1, 2], [0.1, 0.2]),
    ],
    ids=["reordered", "groups-reordered", "prefixed", "renamed"],
)
def test_state_is_matched_by_name_or_else_by_position(library, groups, sources, rates):
    first, second = _named(["a", "b"], ["c"])
    saved = trained(library.Adam([first, second | {"lr": 0.2}], lr=0.1)).state_dict()
    optimizer = steepest.Adam(_named(*groups))
    optimizer.load_state_dict(saved)
    for param, source in zip(params_of(optimizer), sources, strict=True):
        assert_close(optimizer.state[param]["exp_avg"], saved["state"][source]["exp_avg"], **BITWISE)
    assert [group["param_names"] for group in optimizer.param_groups] == list(groups)
    assert [group["lr"] for group in optimizer.param_groups] == rates


def test_the_same_names_in_other_groups_bring_those_groups_unless_they_are_torchs():
    first, second = trained(steepest.Adam(_named(["a", "b"], ["c"]))), steepest.Adam(_named(["a", "c"], ["b"]))
    first.param_groups[1]["lr"] = 0.5
    with pytest.warns(UserWarning, match="splits the model between its groups"):
        second.load_state_dict(first.state_dict())
    assert [(group["param_names"], group["lr"]) for group in second.param_groups] == [(["a", "b"], 1e-3), (["c"], 0.5)]
    saved = trained(torch.optim.Adam(_named(["a", "b"], ["c"]))).state_dict()
    assert_refused(steepest.Adam(_named(["a", "c"], ["b"])), saved, "groups its parameters differently")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps", [0, 1])
def test_weights_loaded_after_the_optimizer_was_built_are_the_ones_trained(backend, dtype, steps):
    model = torch.nn.Linear(3, 2, bias=False).to(backend.device, dtype)
    optimizer = steepest.SGD(model, lr=0.5, ema_decay=0.5, ema_warmup=False, backend=backend.name)
    train(optimizer, range(steps))
    model.load_state_dict({"weight": torch.full((2, 3), 4.0)})
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    assert (model.weight == 3.5).all()
    assert steps or (optimizer.ema_state_dict(model)["weight"] == 3.75).all()


@pytest.mark.parametrize("cls", [steepest.Adam, steepest.Adagrad])
def test_hooks_run_in_order_and_may_replace_the_checkpoint(cls):
    optimizer, calls = cls(make_params(), lr=0.5), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: calls.append(list(saved)))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved.pop("wrapped"))
    optimizer.register_load_state_dict_post_hook(lambda loaded: calls.append(loaded.lr))
    saved = optimizer.state_dict()
    optimizer.set_lr(0.1)
    optimizer.load_state_dict(saved)
    assert calls == ["save", ["wrapped"], 0.5]
    assert list(saved) == ["wrapped"]


def test_a_checkpoint_of_format_1_loads_for_ever():
    """Users have files like this one. Never change it: make the loader read it."""
    saved = {
        "state": {
            0: {
                "step": torch.tensor(2.0, dtype=torch.float64),
                "exp_avg": torch.tensor([0.5, -0.25]),
                "exp_avg_sq": torch.tensor([0.25, 1.0]),
                "ema": torch.tensor([1.5, -1.0]),
            }
        },
        "param_groups": [
            {
                "params": [0],
                "param_names": ["weight"],
                "lr": 0.1,
                "betas": (0.8, 0.9),
                "eps": 0.001,
                "weight_decay": 0.2,
                "amsgrad": False,
                "maximize": False,
                "decoupled_weight_decay": True,
                "bias_correction": True,
                "eps_root": 0.0,
                "foreach": None,
                "capturable": False,
                "differentiable": False,
                "fused": None,
                "max_grad_norm": 1.0,
                "skip_nonfinite": False,
                "ema_decay": 0.75,
                "steepest_format": 1,
                "steepest_algorithm": "AdamW",
                "relative_lr": 0.1,
            }
        ],
    }
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer = steepest.AdamW([("weight", weight)])
    optimizer.load_state_dict(through_file(saved))
    weight.grad = torch.tensor([3.0, 4.0])
    optimizer.step()

    grad = np.array([3, 4]) / (5 + 1e-6)
    mean = (0.8 * np.array([0.5, -0.25]) + 0.2 * grad) / (1 - 0.8**3)
    square = (0.9 * np.array([0.25, 1]) + 0.1 * grad**2) / (1 - 0.9**3)
    expected = np.array([1, -2]) * (1 - 0.1 * 0.2) - 0.1 * mean / (np.sqrt(square) + 0.001)
    assert weight.tolist() == pytest.approx(expected)
    with optimizer.ema_weights():
        assert weight.tolist() == pytest.approx(0.75 * np.array([1.5, -1]) + 0.25 * expected)
