"""The modern optimizers against their papers and peers, and what is particular to each."""

import copy
import inspect
import math
import pkgutil

import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import functional, rules
from tests.support import BITWISE, MATRICES, make_params, set_grads, train
from tests.table import MODERN, MODERN_CASES, TABLE, WHOLE, Case

pytestmark = pytest.mark.usefixtures("float64_default")
TIGHT = {"rtol": 1e-9, "atol": 1e-9}
STEPS = range(30)
OBLONG = ((8, 5), (3, 9), (8, 5), (4, 3, 2, 2))
needs_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def doubles(shapes=MATRICES, device="cpu"):
    return make_params(device, torch.float64, shapes)


def shapes_for(case):
    if case.name == "SOAP":  # its first basis is unique only for a square gradient
        return (*MATRICES, (3,))
    return (*OBLONG, (3,), ()) if case.row.vectors else OBLONG


def by_the_paper(case, shapes):
    """The weights after each step of `train`."""
    params, grads = doubles(shapes), []
    for step in STEPS:
        set_grads(params, step)
        grads.append([param.grad for param in params])
    return case.by_the_paper(params, grads)


def assert_follows_its_paper(case, shapes, device="cpu", **options):
    params = doubles(shapes, device)
    optimizer = case.ours(params, **options)
    for step, expected in enumerate(by_the_paper(case, shapes)):
        train(optimizer, [step])
        assert_close(params, expected, check_device=False, **TIGHT)


@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize("case", MODERN_CASES, ids=str)
def test_each_follows_its_paper(case, name):
    assert_follows_its_paper(case, shapes_for(case), backend=name)


def test_ademamix_decays_the_weights():
    assert_follows_its_paper(Case("AdEMAMix", {"lr": 0.1, "weight_decay": 0.3}), [(5,)])


@pytest.mark.parametrize("case", [case for case in MODERN_CASES if case.row.peer], ids=str)
def test_each_agrees_with_its_peer(case):
    ours, theirs = doubles(shapes_for(case)), doubles(shapes_for(case))
    for optimizer in (case.ours(ours), pkgutil.resolve_name(case.row.peer)(theirs, **case.arguments)):
        getattr(optimizer, "train", int)()
        train(optimizer, STEPS)
    assert_close(ours, theirs, **TIGHT)


@pytest.mark.parametrize("name", ["Lion", "ScheduleFreeAdamW", "LARS", "Prodigy"])
def test_arguments_have_the_authors_names_order_and_defaults(name):
    ours, theirs = (
        inspect.signature(cls).parameters.values()
        for cls in (getattr(steepest, name), pkgutil.resolve_name(TABLE[name].peer))
    )
    shared = [(p.name, p.default) for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "foreach"]
    differing = {"always_adapt": None}  # or LARS(model) would be plain SGD
    assert shared == [(p.name, differing.get(p.name, p.default)) for p in theirs][: len(shared)]


@pytest.mark.parametrize("name", ["Adafactor", pytest.param("Muon", marks=needs_torchs_muon)])
def test_signature_and_groups_are_torchs(name):
    classes = getattr(steepest, name), getattr(torch.optim, name)
    ours, torchs = (inspect.signature(cls).parameters for cls in classes)
    assert {key: (ours[key].default, ours[key].kind) for key in torchs} == {
        key: (entry.default, entry.kind) for key, entry in torchs.items()
    }
    positional = [key for key, entry in ours.items() if entry.kind is entry.POSITIONAL_OR_KEYWORD]
    assert positional == list(torchs)[: len(positional)]
    ours, torchs = (cls(doubles([(2, 2)])) for cls in classes)
    assert torchs.defaults.items() <= ours.defaults.items()


def handed_over(case, params, libraries):
    """Three steps with each library's class, which gets its settings and state from the one before."""
    optimizer = getattr(libraries[0], case.name)(params, **case.arguments)
    for turn, library in enumerate(libraries):
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = getattr(library, case.name)(params)
        optimizer.load_state_dict(saved)
        train(optimizer, range(3 * turn, 3 * turn + 3))
    return params


ORDERS = pytest.mark.parametrize(
    "libraries", [[steepest, torch.optim, steepest], [torch.optim, steepest, torch.optim]], ids=["ours", "torchs"]
)


@ORDERS
@pytest.mark.parametrize("case", [case for case in MODERN_CASES if case.name == "Adafactor"], ids=str)
def test_adafactors_checkpoints_pass_to_torchs_class_and_back(case, libraries):
    expected = doubles(shapes_for(case))
    train(case.torchs(expected), range(9))
    assert_close(handed_over(case, doubles(shapes_for(case)), libraries), expected, **TIGHT)


def test_adafactor_floors_tiny_gradients_as_torch_does():
    ours, theirs = (make_params(shapes=[(5, 7), (3,), (400, 401)]) for _ in range(2))
    for params, optimizer in ((ours, steepest.Adafactor(ours)), (theirs, torch.optim.Adafactor(theirs))):
        for step, scale in enumerate([0, 1e-9, 1e-7, 1e-4, 1]):
            set_grads(params, step, scale)
            optimizer.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["LAMB", "LARS", "Adafactor"])
def test_tensors_larger_than_the_cache_follow_the_paper(name):
    params, starts = (doubles([(700, 801), (2, 300, 501)]) for _ in range(2))
    optimizer, grads = getattr(steepest, name)(params, lr=0.1, weight_decay=0.1), []
    for step in range(2):
        train(optimizer, [step])
        grads.append([param.grad for param in params])
    for param, start, *own in zip(params, starts, *grads, strict=True):
        *_, expected = TABLE[name].paper(start.detach(), own, lr=0.1, weight_decay=0.1)
        assert_close(param, expected, **TIGHT)


def test_lamb_moves_weights_that_are_zero():
    param = torch.zeros(4)
    param.grad = torch.ones(4)
    steepest.LAMB([param], lr=0.1, eps=0).step()
    assert_close(param, torch.full((4,), -0.1))


SCHEDULE_FREE = Case("ScheduleFreeAdamW", {"lr": 0.1, "warmup_steps": 4, "weight_decay": 0.1})


def test_schedule_free_evaluates_the_average_and_trains_on():
    params = doubles()
    optimizer = SCHEDULE_FREE.ours(params)
    for switch in (optimizer.eval, optimizer.train):
        switch()
        assert_close(params, doubles(), **BITWISE)
    cases = (Case(SCHEDULE_FREE.name, SCHEDULE_FREE.arguments | {"average": flag}) for flag in (False, True))
    ys, xs = (by_the_paper(case, MATRICES) for case in cases)
    for step in STEPS:
        train(optimizer, [step])
        for switch, expected in [(optimizer.eval, xs)] * 2 + [(optimizer.train, ys)] * 2:
            switch()
            assert_close(params, expected[step], **TIGHT)


def test_schedule_free_saves_its_mode_and_does_not_step_in_eval_mode():
    params, expected = doubles(), doubles()
    train(SCHEDULE_FREE.ours(expected), range(6))
    first, resumed = SCHEDULE_FREE.ours(params), SCHEDULE_FREE.ours(params)
    train(first, range(3))
    first.eval()
    resumed.load_state_dict(first.state_dict())
    before = copy.deepcopy(params)
    with pytest.raises(RuntimeError, match=r"eval mode.*train\(\)"):
        train(resumed, [3])
    assert_close(params, before, **BITWISE)
    resumed.train()
    train(resumed, range(3, 6))
    assert_close(params, expected, **TIGHT)


def test_a_group_added_to_schedule_free_takes_the_current_mode():
    optimizer = SCHEDULE_FREE.ours(doubles())
    optimizer.eval()
    optimizer.add_param_group({"params": doubles()})
    assert [group["train_mode"] for group in optimizer.param_groups] == [False, False]


@pytest.mark.parametrize("name", WHOLE)
def test_rules_with_reductions_refuse_complex_parameters(name):
    with pytest.raises(TypeError, match=f"{name} does not support complex"):
        train(getattr(steepest, name)(make_params(dtype=torch.complex64, shapes=MATRICES)), [0])


@pytest.mark.parametrize("case", [case for case in MODERN if not case.row.sparse], ids=str)
def test_a_sparse_gradient_is_refused(case):
    (param,) = params = doubles([(3, 3)])
    param.grad = torch.eye(3).to_sparse()
    with pytest.raises(RuntimeError, match=f"{case.name} does not support the sparse"):
        case.ours(params).step()


@pytest.mark.parametrize("case", [case for case in MODERN if case.row.differentiable], ids=str)
def test_the_functional_form_has_true_derivatives(case):
    def run(param, lr):
        rule = getattr(rules, case.name)(**case.arguments | {"lr": lr})
        state = functional.init(rule, param)
        for _ in range(2):
            param, state = functional.update(rule, param, (param - 0.3) ** 3, state, differentiable=True)
        return param

    assert torch.autograd.gradcheck(run, [*doubles([(3, 2)]), torch.tensor(0.1, requires_grad=True)], fast_mode=True)


@pytest.mark.parametrize("scales", [[0.0, 1e-3, 1.0], [0.0, 0.0, 0.0]], ids=["some-zero", "all-zero"])
@pytest.mark.parametrize("case", [case for case in MODERN_CASES if case.row.differentiable], ids=str)
def test_meta_gradients_are_finite(case, scales):
    inputs = [*make_params(shapes=[(2, 3)]), torch.tensor(scales, dtype=torch.float32, requires_grad=True)]
    (param, scale), rule = inputs, getattr(rules, case.name)(**case.arguments)
    state = functional.init(rule, param)
    for _ in range(3):
        param, state = functional.update(rule, param, scale * param, state, differentiable=True)
    grads = torch.autograd.grad((param - 1).square().sum(), inputs, materialize_grads=True)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("name", [case.name for case in MODERN])
def test_a_bad_hyperparameter_is_refused_by_name(name):
    decay = {} if name == "SparseAdam" else {"weight_decay": [-1, math.inf]}
    for key, values in (TABLE[name].bad | {"lr": [-1, math.nan, "fast"]} | decay).items():
        for value in values:
            with pytest.raises(ValueError, match=rf"^{key}\b.* got "):
                getattr(steepest, name)(doubles(), **{key: value})


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_lars_adapts_a_group_without_decay_only_if_no_group_has_any(decay, backend):
    params = make_params(backend.device, torch.float64)
    optimizer = steepest.LARS(
        [{"params": params[:1]}, {"params": params[1:], "weight_decay": decay}], backend=backend.name
    )
    start = params[0].detach().clone()
    train(optimizer, [0])
    assert (params[0] - start).norm().item() == pytest.approx(
        params[0].grad.norm().item() if decay else 1e-3 * start.norm().item()
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_parameter": False, "relative_step": False, "lr": 0.03, "weight_decay": 0.1},
        {"relative_step": True, "warmup_init": True, "decay_rate": -0.5},
        {"scale_parameter": True, "beta1": 0.8, "clip_threshold": 0.5, "eps": (1e-4, 2.0), "weight_decay": 0.1},
    ],
    ids=str,
)
def test_adafactor_with_the_arguments_of_transformers_is_its_class(settings, backend):
    import transformers

    shapes = [(5, 7), (3,), (2, 3, 4)]
    ours, theirs = make_params(backend.device, torch.float64, shapes), doubles(shapes)
    train(steepest.Adafactor(ours, backend=backend.name, **settings), range(4))
    train(transformers.Adafactor(theirs, **settings), range(4))
    assert_close(ours, theirs, check_device=False, **TIGHT)
