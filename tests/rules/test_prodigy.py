"""What is particular to Prodigy: its estimate, and the numbers that its parameters share."""

import copy
import itertools
import pickle

import prodigyopt
import pytest
import torch
from torch.testing import assert_close

import steepest
from tests.compact import same_bits, snapshot
from tests.interrupting import interrupted
from tests.support import BITWISE, make_params, params_of, through_file

pytestmark = pytest.mark.usefixtures("float64_default")
TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def doubles(device="cpu"):
    return make_params(device, torch.float64, [(5, 7), (3,), (2, 2)])


def descend(optimizer, steps, resting=lambda step: (), scale=1.0):
    """On a bowl, where the estimate grows by orders of magnitude. Returns it for each step."""
    estimates = []
    for step in steps:
        for index, param in enumerate(params_of(optimizer)):
            param.grad = None if index in resting(step) else scale * (param.detach() - 3) * (1 + index)
        optimizer.step()
        estimates.append(float(optimizer.param_groups[-1]["d"]))
    return estimates


def pair(backend, groups=list, **arguments):
    ours = steepest.Prodigy(groups(doubles(backend.device)), backend=backend.name, **arguments)
    return ours, prodigyopt.Prodigy(groups(doubles(backend.device)), **arguments)


def assert_agree(ours, theirs, run):
    estimates = [run(each) for each in (ours, theirs)]
    assert_close(*estimates, rtol=1e-8, atol=0)
    assert_close(params_of(ours), params_of(theirs), **TIGHT)
    return estimates[0]


def test_the_estimate_is_its_authors_while_gradients_come_and_go(backend):
    def resting(step):
        return [0] if step < 5 else [0, 1, 2] if step == 8 else [step % 4]

    optimizers = pair(backend, weight_decay=0.01, use_bias_correction=True, d0=1e-3)
    assert assert_agree(*optimizers, lambda each: descend(each, range(25), resting))[-1] > 3e-3


@pytest.mark.parametrize("safeguard_warmup", [False, True])
def test_the_estimate_is_its_authors_under_a_warm_up_with_a_group_at_lr_zero(quick_backend, safeguard_warmup):
    def groups(params):
        return [{"params": params[:1], "lr": 0.0}, {"params": params[1:2], "weight_decay": 0.1}, {"params": params[2:]}]

    def run(optimizer):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
        return [(*descend(optimizer, [step]), scheduler.step())[0] for step in range(50)]

    assert assert_agree(*pair(quick_backend, groups, safeguard_warmup=safeguard_warmup), run)[-1] > 0.01


def test_nothing_decays_or_counts_before_the_first_gradient_that_is_not_zero(quick_backend):
    optimizers = pair(quick_backend, weight_decay=0.5, use_bias_correction=True, d0=0.01)
    assert_agree(*optimizers, lambda each: descend(each, range(3), scale=0.0) + descend(each, range(9)))


def test_weights_that_are_loaded_after_a_step_at_rate_zero_are_the_start(backend):
    optimizer, theirs = pair(backend, d0=0.01)
    with torch.no_grad():
        torch._foreach_neg_(params_of(optimizer))
        optimizer.param_groups[0]["lr"] = 0.0
        descend(optimizer, [0])
        torch._foreach_neg_(params_of(optimizer))
        optimizer.param_groups[0]["lr"] = 1.0
    assert_agree(optimizer, theirs, lambda each: descend(each, range(8)))


def test_groups_at_different_rates_are_refused_as_by_its_authors():
    first, *others = params = doubles()
    with pytest.raises(RuntimeError, match=r"the same or 0; got \[0.5, 1.0\]"):
        descend(steepest.Prodigy([{"params": [first], "lr": 0.5}, {"params": others}]), [0])
    assert_close(params, doubles(), **BITWISE)


def loaded(optimizer):
    resumed = steepest.Prodigy(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    return resumed


def moved(optimizer):
    """As trainers that offload the state do."""
    resumed = copy.deepcopy(optimizer)
    for state in resumed.state.values():
        state.update({key: value.clone() for key, value in state.items()})
    return resumed


@pytest.mark.parametrize("resume", [loaded, moved, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_the_shared_numbers_survive_though_the_first_parameter_rests(resume):
    def resting(step):
        return [0] if 3 < step < 14 else []

    optimizer = steepest.Prodigy(doubles(), use_bias_correction=True, d0=0.01)
    descend(optimizer, range(10), resting)
    resumed = resume(optimizer)
    assert resumed.param_groups[0]["d"] == optimizer.param_groups[0]["d"] > 0.01
    descend(resumed, range(10, 12), resting)
    resumed = resume(resumed)
    assert descend(resumed, range(12, 18), resting) == descend(optimizer, range(10, 18), resting)[2:]
    assert_close(params_of(resumed), params_of(optimizer), **BITWISE)


def test_a_layer_that_a_checkpoint_lacks_takes_the_runs_estimate_and_starts_from_its_loaded_weights():
    """As after a partial load by torch.distributed.checkpoint, which first takes a step at rate 0 on other weights."""
    optimizer, template = (
        steepest.Prodigy(doubles(), d0=0.01),
        steepest.Prodigy([-p.detach() for p in doubles()], lr=0.0),
    )
    descend(optimizer, range(10), lambda step: [0])
    descend(template, [0], scale=0.0)
    saved, resumed = optimizer.state_dict(), steepest.Prodigy(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(saved | {"state": {0: template.state_dict()["state"][0]} | saved["state"]})
    assert descend(resumed, range(5)) == descend(optimizer, range(5))


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
@pytest.mark.parametrize(("mixed", "stride"), [(False, 5), (True, 97)])
def test_an_interrupted_step_is_taken_by_all_parameters_or_by_none(mixed, stride):
    params = [*doubles()[:2], torch.ones(3, dtype=torch.float32), *([torch.ones(3, 4)[:, ::2]] if mixed else [])]
    optimizer = steepest.Prodigy(params, d0=0.01)
    descend(optimizer, range(3))
    before = snapshot(optimizer)
    optimizer.step()
    after, outcomes = snapshot(optimizer), set()
    for line in itertools.count(step=stride):
        optimizer.step()  # after an interrupt it checks everything anew
        for (index, key), value in before.items():
            (params[index].detach() if key == "param" else optimizer.state[params[index]][key]).copy_(value)
        was_interrupted, found = interrupted(optimizer.step, line), snapshot(optimizer)
        outcomes.add(tuple(all(same_bits(found[key], side[key]) for key in found) for side in (before, after)))
        if not was_interrupted:
            break
    assert outcomes == {(True, False), (False, True)}
