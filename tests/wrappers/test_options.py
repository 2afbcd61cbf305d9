"""Wrappers as an option: names, groups, schedules, checkpoints, and everything else beside them."""

import copy
import pickle
import pickletools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steepest
from steepest import Slot, functional, ops, rules, wrappers
from steepest.optim import group_reader
from tests.support import assert_same, make_params, params_of, program_of, set_grads, through_file, train
from tests.table import EVERY, Case

STACK = ["cautious_decay", "mars", "cautious", "schedule_free", "lookahead", "langevin"]
SETTINGS = {"wrappers": STACK, "lookahead_k": 2, "langevin_temperature": 1e-4, "lr": 0.01}


@dataclass(frozen=True)
class GradEMA(steepest.Wrapper):
    """A user's, with a direction, a field and a slot."""

    decay: float = 0.5

    def slots(self):
        return {"mean": Slot()}

    def direction(self, inner, param, grad, state, step):
        mean = ops.lerp(grad, state["mean"], self.decay)
        return inner.direction(param, mean), {"mean": mean}


def doubles():
    return make_params(dtype=torch.float64)


def trained(optimizer, steps=range(5)):
    train(optimizer, steps)
    return params_of(optimizer)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: steepest.Lion(p, wrappers=[wrappers.Cautious(), wrappers.Lookahead(k=2)]),
        lambda p: steepest.Lion(p, wrappers=["cautious", wrappers.Lookahead(k=9)], lookahead_k=2),
        lambda p: steepest.create("lion", p, wrappers=" Cautious, look-ahead", lookahead_k="2"),
        lambda p: steepest.Lion(p, wrappers="lookahead", caution="true", lookahead_k=2),
        lambda p: steepest.Lion([{"params": p, "wrappers": ["cautious", "lookahead"]}], lookahead_k=2),
        lambda p: steepest.Lion([{"params": p, "lookahead_k": "2"}], wrappers=["cautious", "lookahead"]),
        lambda p: steepest.Optimizer(p, steepest.wrap(rules.Lion(), wrappers.Cautious(), wrappers.Lookahead(2))),
        lambda p: steepest.Optimizer(p, steepest.wrap(rules.Lion(caution=True), wrappers.Lookahead()), lookahead_k=2),
        lambda p: steepest.Optimizer(
            p, steepest.wrap(rules.Lion(), wrappers.Cautious()), wrappers=[wrappers.Lookahead(2)]
        ),
    ],
)
def test_every_way_to_ask_gives_the_functional_forms_result(build):
    rule, params = steepest.wrap(rules.Lion(), wrappers.Cautious(), wrappers.Lookahead(k=2)), doubles()
    optimizer, state = build(doubles()), functional.init(rule, params)
    for step in range(5):
        set_grads(params, step)
        functional.update_(rule, params, [param.grad for param in params], state)
    assert_close(trained(optimizer), params, rtol=1e-12, atol=1e-12)
    assert optimizer.param_groups[0]["lookahead_k"] == rule.lookahead_k == 2
    assert_close([own["lookahead_slow"] for own in optimizer.state.values()], state.slots["lookahead_slow"])


def test_a_users_wrapper_gets_the_rules_decay_and_a_groups_rate(backend):
    params, expected = make_params(backend.device), make_params(backend.device)
    groups = [{"params": params[:1], "grad_ema_decay": 0.25}, {"params": params[1:], "lr": 0}]
    optimizer = steepest.AdamW(groups, lr=0.1, weight_decay=0.5, wrappers=[GradEMA()], backend=backend.name)
    peer, mean = torch.optim.AdamW(expected[:1], lr=0.1, weight_decay=0.5), 0
    for step in range(4):
        train(optimizer, [step])
        expected[0].grad = mean = 0.25 * mean + 0.75 * params[0].grad
        peer.step()
    assert_close(params, expected)


def test_groups_and_muons_two_parts_may_differ():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9)).double()

    both = steepest.NorMuon(model(), wrappers=["hyperball"], adamw_wrappers=[wrappers.Lookahead(2)])
    matrices, rest = (steepest.NorMuon(model(), wrappers=x) for x in (["hyperball"], [wrappers.Lookahead(2)]))
    assert [group["wrappers"] for group in both.param_groups] == [("hyperball",), ("lookahead",)]
    assert_same(trained(both), trained(matrices)[:1] + trained(rest)[1:])
    assert steepest.Muon(model(), wrappers=["hyperball"], adamw_wrappers=()).param_groups[1]["wrappers"] == ()


def test_a_schedule_of_any_field_rebuilds_nothing():
    optimizer = steepest.AdamW(make_params(), wrappers=["mars", "lookahead"])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    train(optimizer, [0])
    with mock.patch.object(group_reader, "pipeline_of", side_effect=AssertionError):
        for step in range(1, 6):
            scheduler.step()
            optimizer.param_groups[0]["lookahead_alpha"] = 1 / step
            train(optimizer, [step])
    optimizer.param_groups[0]["lookahead_alpha"] = 2.0
    with pytest.raises(ValueError, match="lookahead_alpha must be between 0 and 1"):
        optimizer.step()


def test_a_wrapper_may_be_added_during_a_run_and_saved_before_its_first_step():
    optimizer, peer = (steepest.SGD(doubles(), lr=0.1, momentum=0.9) for _ in range(2))
    start = [param.detach().clone() for param in trained(optimizer, range(3))]
    optimizer.param_groups[0]["wrappers"] = [wrappers.Lookahead(k=4, alpha=0.25)]
    resumed = steepest.SGD(params_of(optimizer), wrappers=["lookahead"])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_close(trained(resumed, [3]), [a.lerp(b, 0.25) for a, b in zip(start, trained(peer, range(4)), strict=True)])


@pytest.mark.parametrize("name", ["lookahead", "schedule_free"])
def test_weights_that_are_loaded_after_a_step_at_rate_zero_or_a_skipped_one_are_the_start(backend, name):
    def run(lr, scale, is_loaded):
        params = make_params(backend.device)
        optimizer = steepest.SGD(params, lr=lr, wrappers=[name], skip_nonfinite=True, backend=backend.name)
        for param in params:
            param.detach().mul_(1 + is_loaded)
        set_grads(params, 0, scale)
        optimizer.step()
        for param in params:
            param.detach().div_(1 + is_loaded)
        optimizer.set_lr(0.1)
        return trained(optimizer, range(7))

    for first in (0.0, 1.0), (0.1, torch.inf):
        assert_same(run(*first, True), run(*first, False))


@pytest.mark.parametrize(
    ("dtype", "options", "error"),
    [(torch.float32, {}, 1e-4), (torch.float32, {"state_dtype": torch.int4}, 0.5), (torch.bfloat16, {}, 0.6)],
    ids=["float32", "int4", "bfloat16"],
)
def test_a_stack_with_every_option_stays_near_float64_and_resumes_exactly(quick_backend, dtype, options, error):
    def build(params, **own):
        return steepest.AdamW(params, max_grad_norm=50.0, ema_decay=0.9, backend=quick_backend.name, **SETTINGS | own)

    start = make_params(quick_backend.device, dtype, [(64, 70), (5,)])
    optimizer, exact = build(copy.deepcopy(start), **options), build([nn.Parameter(x.double()) for x in start])
    train(optimizer, range(3))
    pickled, loaded = pickle.loads(pickle.dumps(optimizer)), build(copy.deepcopy(params_of(optimizer)), **options)
    loaded.load_state_dict(through_file(optimizer.state_dict()))
    for each in optimizer, pickled, loaded:
        assert_same(trained(each, range(3, 8)), params_of(optimizer))
    found, expected = params_of(optimizer)[0], trained(exact, range(8))[0]
    assert (found - expected).norm() < error * (expected - start[0]).norm()


def test_schedule_free_saved_in_eval_mode_goes_on_exactly():
    optimizer = steepest.Lion([{"params": [x]} for x in doubles()], lr=0.1, wrappers=["schedule_free"])
    before = copy.deepcopy(trained(optimizer))
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call train\(\) first"):
        optimizer.step()
    resumed = steepest.Lion([{"params": [x]} for x in copy.deepcopy(params_of(optimizer))], wrappers="schedule_free")
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    resumed.train()
    assert_same(params_of(resumed), before)


def test_stepping_in_backward_gives_the_ordinary_loops_weights():
    models = [nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))]
    models.append(copy.deepcopy(models[0]))
    optimizers = [steepest.AdamW(model, **SETTINGS) for model in models]
    steepest.step_in_backward(optimizers[1])
    for batch in torch.randn(4, 3, 4):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*map(params_of, optimizers))


@pytest.mark.parametrize("way", ["vmap", "differentiable", "compiled"])
def test_the_functional_form_has_one_result_under_every_transform(way):
    stack = wrappers.Mars(), GradEMA(), wrappers.Hyperball(), wrappers.Lookahead(2), wrappers.Langevin(0.1)
    rule, start = steepest.wrap(rules.AdamW(lr=0.1), *stack), doubles()[0].detach()

    def run(weights, differentiable=way == "differentiable"):
        state = functional.init(rule, weights)
        for _ in range(2):
            weights, state = functional.update(rule, weights, weights.sin(), state, differentiable=differentiable)
        return weights

    if way == "differentiable":
        assert torch.autograd.gradcheck(run, start[:2, :2].clone().requires_grad_())
    transformed = {"vmap": lambda x: torch.vmap(run)(torch.stack([x, x]))[1], "differentiable": run}
    transformed["compiled"] = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(transformed[way](start), run(start, False))


def test_pickles_name_only_public_classes():
    rule = steepest.wrap(rules.AdamW(), wrappers.Cautious(), wrappers.Lookahead(k=3))
    assert pickle.loads(pickle.dumps(rule)) == rule == copy.deepcopy(rule)
    for each in rule, steepest.AdamW(make_params(), wrappers=STACK):
        texts = {text for _, text, _ in pickletools.genops(pickle.dumps(each)) if str(text).startswith("steepest.")}
        assert texts <= {"steepest.rules", "steepest.wrappers"}


@pytest.mark.parametrize(
    ("saved", "own"),
    [(["lookahead"], []), ([], ["lookahead"]), (["cautious"], ["hyperball"]), (STACK[:2], STACK[1::-1])],
)
def test_a_checkpoint_of_other_wrappers_is_refused(saved, own):
    train(first := steepest.AdamW(make_params(), wrappers=saved), [0])
    optimizer = steepest.AdamW(make_params(), wrappers=own)
    with pytest.raises(ValueError, match=rf"has the wrappers \[{', '.join(saved)}\]"):
        optimizer.load_state_dict(first.state_dict())
    assert not optimizer.state


def test_a_stack_of_elementwise_wrappers_is_one_pass():
    stack = ["cautious_decay", GradEMA(), "schedule_free", "lookahead", "langevin"]
    options = {"state_dtype": torch.int8, "max_grad_norm": 1.0, "ema_decay": 0.9}
    assert len(program_of(Case("AdamW", {"wrappers": stack}), **options).parts) == 1


@pytest.mark.parametrize("name", ["Muon", "Prodigy"])
def test_asking_the_rule_twice_computes_nothing_twice(name):
    plain, both = (program_of(Case(name, {"wrappers": x}), shape=(8, 8)) for x in ([], ["cautious_decay", "hyperball"]))
    assert (len(both.calls), len(both.totals)) == (len(plain.calls), len(plain.totals))


@dataclass(frozen=True)
class Momentum(GradEMA):
    pass


@dataclass(frozen=True)
class Ema(GradEMA):
    pass


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {"wrappers": ["lookahead", wrappers.Lookahead(3)]}, "Lookahead is given twice"),
        ("AdamW", {"wrappers": ["cautious"], "caution": True}, "Cautious is given twice"),
        ("SGD", {"wrappers": ["cautious"], "caution": True}, "Cautious is given twice"),
        ("ASGD", {"wrappers": [GradEMA()]}, "GradEMA cannot wrap ASGD, which defines no direction"),
        ("Rprop", {"caution": True}, "Cautious cannot wrap Rprop"),
        ("SGD", {"cautious_weight_decay": True}, "has no decoupled weight decay"),
        ("AdamW", {"wrappers": ["lookahead", "hyperball"]}, r"cannot wrap Lookahead\(AdamW\)"),
        ("AdamW", {"wrappers": ["lokahead"]}, "did you mean 'lookahead'"),
        ("AdamW", {"wrappers": [wrappers.Lookahead]}, "must be an instance of a Wrapper"),
        ("AdamW", {"wrappers": [steepest.Wrapper()]}, r"must define update\(\) or direction\(\)"),
        ("AdamW", {"lookahead_k": 3}, "lookahead_k is of a wrapper that no group has"),
        ("AdamW", {"wrappers": ["lookahead"], "lookahead_k": 2.5}, "lookahead_k must be a whole number"),
        ("AdamW", {"wrappers": ["lookahead"], "lookahead_kk": 2}, "did you mean 'lookahead_k'"),
        ("AdamW", {"wrappers": ["lookahead"], "lazy": True}, "cannot be lazy"),
        ("AdamW", {"wrappers": ["langevin"], "lazy": True}, "cannot be lazy"),
        ("SGD", {"wrappers": [Momentum()], "momentum": 0.9}, "'momentum_buffer' would pass for one of Momentum"),
        ("SGD", {"wrappers": [Ema()]}, "'ema_decay', which every group uses"),
    ],
)
def test_what_cannot_work_is_refused_when_the_optimizer_is_built(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(steepest, name)(make_params(), **options)


def test_wrap_refuses_too_also_for_a_subclass_that_has_outgrown_its_direction():
    halved = type("Halved", (rules.SGD,), {"update": lambda self, param, *_: (param / 2, {})})
    for rule in rules.ASGD(), halved():
        with pytest.raises(ValueError, match="defines no direction"):
            steepest.wrap(rule, wrappers.Hyperball())


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_maximize_is_the_step_of_the_negated_gradient(case):
    up, down = (make_params(dtype=torch.float64, shapes=[(6, 6)]) for _ in range(2))
    optimizers = case.ours(up, maximize=True, backend="torch"), case.ours(down, maximize=False, backend="torch")
    for step in range(3):
        for optimizer, params, sign in zip(optimizers, (up, down), (-1, 1), strict=True):
            set_grads(params, step, sign)
            optimizer.step()
    assert_same(up, down)
