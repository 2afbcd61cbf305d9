"""Reductions over shards give one process's results, and move only their own values between the ranks."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import steepest
from steepest import Optimizer, ops
from tests.distributed.pool import on_ranks, run
from tests.distributed.support import (
    CLIP,
    all_reduces,
    assert_replicated,
    assert_whole_close,
    fit,
    line,
    make_model,
    sharded,
    spread,
    square,
    whole,
)
from tests.rules import graphs
from tests.rules.test_reductions import EVERY_AXIS, Finding
from tests.support import make_params, set_grads, train
from tests.table import Case

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CASES = {
    "LAMB": ({"lr": 0.02}, 1),
    "LARS": ({"weight_decay": 0.01, "momentum": 0.9, "trust_coeff": 0.02}, 1),
    "Adafactor": ({}, 3),
    "Prodigy": ({"d0": 0.01, "d_coef": 3.0}, 1),
    "AdamW": ({"lr": 0.01, "caution": True}, 1),
}
"""The arguments, and the all-reduces of a step beside that of the gradients' norm."""


def trains_like_one_process(name, backend):
    case, meetings = Case(name, CASES[name][0] | {"max_grad_norm": CLIP}), CASES[name][1]
    model, expected = sharded(make_model().double()), make_model().double()
    optimizer, twin = case.ours(model, backend=backend), case.ours(expected)
    fit(model, optimizer, range(4))
    fit(expected, twin, range(4), (0, 1))
    assert_whole_close(model.parameters(), expected.parameters(), atol=1e-9)
    for param, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert_whole_close(map(optimizer.state[param].get, twin.state[other]), twin.state[other].values(), atol=1e-9)
        param.grad = torch.ones_like(param)
    with CommDebugMode() as collectives:
        sizes = all_reduces(optimizer.step)
    assert len(sizes) == collectives.get_total_counts() == 1 + meetings
    assert max(sizes) < 200  # the largest matrix has 4,757 elements


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("ranks", "backend"), [(2, "auto"), (2, "torch"), (3, "auto")])
def test_a_fully_sharded_model_trains_like_one_process_and_nothing_is_gathered(name, ranks, backend):
    run(ranks, trains_like_one_process, name, backend)


TREE = ("add", ("multiply", ("total", ("mean", "column", "grad")), ("sorted", ("sum", "row", "param"))), EVERY_AXIS)


def follows_formula(mesh, layouts, backend):
    shapes = [(7, 5), (5, 7), (3, 2, 4, 5), (1, 6), (6, 1), (4, 4)][: len(layouts)]
    plain, grads = make_params(dtype=torch.float64, shapes=shapes), []
    params = [spread(param, mesh, layout) for param, layout in zip(plain, layouts, strict=True)]
    optimizer = Optimizer(params, graphs.Formula(TREE), backend=backend)
    for step in range(2):
        set_grads(plain, step)
        grads.append([param.grad for param in plain])
        for param, grad, layout in zip(params, grads[-1], layouts, strict=True):
            param.grad = spread(grad, mesh, layout)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    for param, expected in zip(params, graphs.expected_states(TREE, plain, grads), strict=True):
        assert_whole_close(map(optimizer.state[param].get, expected), expected.values(), atol=1e-9)


@pytest.mark.parametrize("dim", [0, -1])
@on_ranks(3)
def test_every_kind_of_reduction_holds_along_any_cut_whichever_back_end_each_rank_has(dim):
    layouts = [[Shard(dim % ndim)] for ndim in (2, 2, 4, 2, 2)]
    follows_formula(line(), [*layouts, None], "torch" if dist.get_rank() == 1 else "auto")


@on_ranks(4)
def test_every_reduction_holds_on_a_mesh_of_two_dimensions():
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Shard(2)], [Shard(1), Shard(1)]]
    follows_formula(square(), layouts, "auto")


@on_ranks(2)
def test_a_nan_on_one_rank_wins_the_maximum_on_all():
    for row in (0, 3):
        param, grad = spread(torch.zeros(4, 2), line(), [Shard(0)]), torch.ones(4, 2)
        grad[row, 0] = math.nan
        param.grad, optimizer = spread(grad, line(), [Shard(0)]), Optimizer([param], Finding(ops.amax))
        optimizer.step()
        assert optimizer.state[param]["found"].isnan()


@on_ranks(2)
def test_a_rank_without_a_gradient_adds_nothing_and_keeps_no_one_waiting():
    params = [spread(torch.zeros(4, 2), line(), [Shard(0)]) for _ in range(2)]
    optimizer = Optimizer(params, Finding(lambda x: ops.sum(x) + 100 * ops.total(x)))
    for idle, expected in [((0, 1), 804), ((0,), 1204), ((), 1608), ((0,), 1204)]:
        for index, param in enumerate(params):
            param.grad = None if dist.get_rank() == 1 and index in idle else torch.ones_like(param)
        optimizer.step()
        if dist.get_rank() == 0:
            assert optimizer.state[params[0]]["found"] == expected


@on_ranks(2)
def test_prodigy_has_one_estimate_over_ranks_that_hold_different_parameters():
    case, expected = Case("Prodigy", {"d0": 0.1, "d_coef": 50.0}), make_params(dtype=torch.float64)
    own = copy.deepcopy(expected[dist.get_rank()])
    optimizer, twin = case.ours([own], norm_group=dist.group.WORLD), case.ours(expected)
    for step in range(6):
        train(twin, [step])
        own.grad = expected[dist.get_rank()].grad
        optimizer.step()
    assert_close(own, expected[dist.get_rank()])
    assert optimizer.param_groups[0]["d"] > 0.1
    assert_replicated(optimizer.state[own]["d"])


@on_ranks(2)
def test_a_rank_that_has_had_no_gradient_follows_the_estimate_through_a_checkpoint():
    case, expected = Case("Prodigy", {"d0": 0.1, "d_coef": 50.0}), make_params(dtype=torch.float64)
    own, twin = copy.deepcopy(expected[dist.get_rank()]), case.ours(expected)
    optimizer = case.ours([own], norm_group=dist.group.WORLD)
    for step in range(9):
        set_grads(expected, step)
        expected[1].grad = expected[1].grad if step > 5 else None
        own.grad = expected[dist.get_rank()].grad
        twin.step()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(own, expected[dist.get_rank()])


@pytest.mark.parametrize("name", ["LAMB", "Adafactor"])
@on_ranks(4)
def test_experts_on_meshes_of_their_own_keep_their_own_sums(name):
    pair = dist.get_rank() // 2
    plain = make_params(dtype=torch.float64, shapes=[(6, 5), (4, 3 + pair)])
    meshes = line(), square()["model"]
    params = [spread(param, mesh, [Shard(0)]) for param, mesh in zip(plain, meshes, strict=True)]
    optimizer, twin = getattr(steepest, name)(params), getattr(steepest, name)(plain)
    for step in range(2):
        train(twin, [step])
        for param, other, mesh in zip(params, plain, meshes, strict=True):
            param.grad = spread(other.grad, mesh, [Shard(0)])
        optimizer.step()
    assert_whole_close(params, plain, atol=1e-12)


def started(name, seed):
    model = make_model(seed).double()
    model = sharded(model) if dist.is_initialized() else model
    return model, Case(name, CASES[name][0]).ours(model)


def go(model, optimizer, steps):
    fit(model, optimizer, steps, None if dist.is_initialized() else (0, 1))


def save(name, folder, flat):
    go(*(pair := started(name, 0)), range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(dict(zip("mo", get_state_dict(*pair, options=options), strict=True)), checkpoint_id=folder)


def resume(name, folder, flat):
    pair, options = started(name, 1), StateDictOptions(flatten_optimizer_state_dict=flat)
    state = dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*pair, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
    go(*pair, range(3, 6))
    with mock.patch.object(dist, "is_initialized", return_value=False):
        go(*(expected := started(name, 0)), range(6))
    assert_close(whole(pair[0].parameters()), whole(expected[0].parameters()), rtol=0, atol=1e-9)
    assert pair[1].param_groups[0].get("d") == pytest.approx(expected[1].param_groups[0].get("d"))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", ["Prodigy", "Adafactor"])
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(name, flat, tmp_path):
    run(2, save, name, tmp_path, flat)
    run(3, resume, name, tmp_path, flat)
    resume(name, tmp_path, flat)


@pytest.mark.parametrize("name", ["Prodigy", "Adafactor"])
@on_ranks(2)
def test_a_full_state_dict_that_rank_0_broadcasts_resumes(name):
    saving, loading = started(name, 0), started(name, 1)
    go(*saving, range(3))
    model, state = get_state_dict(*saving, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(loading[0], model, options=options)
    set_optimizer_state_dict(*loading, copy.deepcopy(state), options=options)
    for pair in (saving, loading):
        go(*pair, range(3, 5))
    assert_whole_close(saving[0].parameters(), loading[0].parameters(), atol=0)
