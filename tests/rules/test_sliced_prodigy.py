"""`Prodigy(slice_p=...)`, and so slots that have a value only for some elements."""

import copy

import prodigyopt
import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import functional, rules
from tests.support import assert_same, make_params, params_of, through_file

SHAPES = [(37, 61), (6, 5, 3, 4), (7, 9), (7, 9), (3,), (), (0, 2)]
SETTINGS = {"d0": 1e-3, "weight_decay": 0.1, "slice_p": 11}


def descend(optimizer, steps):
    """On a bowl, where the estimate grows."""
    for _ in range(steps):
        for param in params_of(optimizer):
            param.grad = (param.detach() - 5).tanh() + param.detach() / 9
        optimizer.step()
    return params_of(optimizer)


@pytest.mark.parametrize("every", [2, 11, 5000])
@pytest.mark.slow_in_interpreter
def test_it_agrees_with_prodigyopt_in_any_layout(backend, every):
    ours, theirs = (make_params(backend.device, torch.float64, SHAPES) for _ in range(2))
    ours[1].data = ours[1].contiguous(memory_format=torch.channels_last)
    settings = SETTINGS | {"slice_p": every}
    optimizer, peer = steepest.Prodigy(ours, backend=backend.name, **settings), prodigyopt.Prodigy(theirs, **settings)
    assert_close(descend(optimizer, 6), descend(peer, 6), rtol=1e-9, atol=1e-9)
    assert float(optimizer.param_groups[0]["d"]) == pytest.approx(peer.param_groups[0]["d"], rel=1e-9)
    assert peer.param_groups[0]["d"] > 2e-3
    assert_close([optimizer.state[x]["s"] for x in ours], [peer.state[x]["s"] for x in theirs])
    assert "not fused" not in optimizer.explain() or backend.name == "torch"


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 4.4), (torch.int8, 2.5)])
def test_bfloat16_has_its_authors_memory_and_the_estimate_of_float32(quick_backend, state_dtype, size):
    params = make_params(quick_backend.device, torch.bfloat16, [(300, 301)])
    exact = steepest.Prodigy([torch.nn.Parameter(params[0].float())], **SETTINGS)
    optimizer = steepest.Prodigy(params, state_dtype=state_dtype, backend=quick_backend.name, **SETTINGS)
    descend(optimizer, 12), descend(exact, 12)
    assert float(optimizer.param_groups[0]["d"]) == pytest.approx(float(exact.param_groups[0]["d"]), rel=0.1)
    assert sum(x.nbytes for x in optimizer.state[params[0]].values()) < size * params[0].numel()
    resumed = steepest.Prodigy(copy.deepcopy(params), state_dtype=state_dtype, backend=quick_backend.name)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(descend(resumed, 2), descend(optimizer, 2))


@pytest.mark.parametrize("differentiable", [False, True])
def test_the_functional_form_agrees(differentiable):
    rule, params = rules.Prodigy(**SETTINGS), make_params(dtype=torch.float64, shapes=SHAPES)
    expected, state = descend(steepest.Prodigy(copy.deepcopy(params), **SETTINGS), 4), functional.init(rule, params)
    for _ in range(4):
        grads = [(param - 5).tanh() + param / 9 for param in params]
        params, state = functional.update(rule, params, grads, state, differentiable=differentiable)
    assert_close(params, expected)


def test_state_for_other_samples_is_refused():
    descend(whole := steepest.Prodigy(make_params()), 1)
    with pytest.raises(ValueError, match=r"state '(s|p0)' of parameter 0 .* must have the shape \(4,\)"):
        steepest.Prodigy(make_params(), slice_p=11).load_state_dict(whole.state_dict())
