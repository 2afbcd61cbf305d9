"""Tensors and state that change between the steps of a running optimizer."""

import copy
import math

import pytest
import torch

from tests.runtime.twins import ADAM, Twins, assert_near, may_be_unfused, wide
from tests.support import assert_same, make_params, set_grads, train


@pytest.fixture
def running(backend):
    """Twins that have reached their steady state."""
    twins = Twins(make_params(backend.device), backend)
    twins.step()
    twins.step()
    return twins


def test_new_data_is_stepped_and_the_old_is_left(running):
    old = running.params[0].data
    before = old.clone()
    running.params[0].data = torch.ones_like(old)
    running.copies[0].fill_(1)
    running.step()
    assert_same(old, before)


@may_be_unfused
def test_new_strides_at_the_same_address_are_noticed(backend):
    [param] = params = make_params(backend.device, shapes=[(4, 4)])
    twins = Twins(params, backend)
    twins.step()
    param.data = param.data.t()
    twins.copies[0].copy_(param.detach())
    twins.step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_a_model_may_change_dtype_between_steps(dtype, backend):
    model = torch.nn.Linear(3, 5, device=backend.device)
    twins = Twins(list(model.parameters()), backend)
    twins.step()
    model.to(dtype)
    set_grads(twins.params, 0)
    for param, other in zip(twins.params, twins.copies, strict=True):
        other.copy_(param.detach()).grad = wide(param.grad)
    twins.ours.step()
    twins.torchs.step()
    for param, other in zip(twins.params, twins.copies, strict=True):
        assert param.dtype == dtype
        assert_near(param.float() if dtype == torch.float64 else param, other)


def test_new_gradient_tensors_are_read_and_old_ones_are_not(running):
    old = [param.grad.fill_(math.nan) for param in running.params]
    running.step()
    assert all(grad.isnan().all() for grad in old)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_replaced_state_entry_is_used_and_the_old_is_left(through_data, running):
    state = running.ours.state[running.params[0]]
    old = state["exp_avg"].data
    before = old.clone()
    if through_data:
        state["exp_avg"].data = torch.ones_like(old)
    else:
        state["exp_avg"] = torch.ones_like(old)
    running.torchs.state[running.copies[0]]["exp_avg"].fill_(1)
    running.step()
    assert_same(old, before)


CLEARINGS = {
    "all": lambda optimizer, param: optimizer.state.clear(),
    "popped": lambda optimizer, param: optimizer.state.pop(param),
    "emptied": lambda optimizer, param: optimizer.state[param].clear(),
    "new dict": lambda optimizer, param: optimizer.state.update({param: {}}),
}


@pytest.mark.parametrize("how", CLEARINGS)
def test_cleared_state_starts_afresh(how, running):
    CLEARINGS[how](running.ours, running.params[0])
    CLEARINGS[how](running.torchs, running.copies[0])
    running.step()
    running.step()


def test_an_added_group_is_stepped(running, backend):
    [param] = make_params(backend.device, shapes=[(9,)])
    running.params.append(param)
    running.copies.append(wide(param))
    running.ours.add_param_group({"params": [param], "lr": 0.3})
    running.torchs.add_param_group({"params": running.copies[-1:], "lr": 0.3})
    running.step()


def test_loaded_state_replaces_that_of_a_running_optimizer(running):
    saved = [(optimizer, copy.deepcopy(optimizer.state_dict())) for optimizer in (running.ours, running.torchs)]
    running.step()
    old = running.ours.state[running.params[0]]["exp_avg"]
    before = old.clone()
    for optimizer, state_dict in saved:
        optimizer.load_state_dict(state_dict)
    running.step()
    assert_same(old, before)


def shrink_grad(param, state):
    param.grad.data = param.grad.data[:2]


def shrink_state_in_place(param, state):
    state["exp_avg"].data = state["exp_avg"].data[:2]


def grow_param(param, state):
    param.data = param.new_zeros(50)
    param.grad = torch.ones_like(param)


def shrink_state(param, state):
    state["exp_avg"] = param.new_zeros(2)


def move_state(param, state):
    state["exp_avg"] = torch.zeros_like(param, device="meta")


@pytest.mark.parametrize("spoil", [shrink_grad, shrink_state, shrink_state_in_place, grow_param, move_state])
def test_a_misfit_is_named_before_anything_is_written(spoil, backend):
    first, second = make_params(backend.device)
    optimizer = ADAM.ours([("first", first), ("second", second)], backend=backend.name)
    train(optimizer, range(2))
    spoil(second, optimizer.state[second])
    watched = [first, second, *optimizer.state[first].values(), optimizer.state[second]["step"]]
    before = [tensor.detach().clone() for tensor in watched]
    for _ in range(2):
        with pytest.raises(ValueError, match="parameter 'second'"):
            optimizer.step()
    assert_same(watched, before)


def test_backward_through_a_graph_from_before_the_step_is_an_error(running):
    loss = running.params[0].square().sum()
    running.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
