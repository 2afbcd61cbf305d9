"""Tensors in any placement on a mesh step as the whole ones do in one process."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import steepest
from tests.distributed.pool import on_ranks
from tests.distributed.support import (
    BOTH_BACKENDS,
    CLIP,
    SETTINGS,
    all_reduces,
    assert_replicated,
    assert_whole_close,
    clipped,
    line,
    spread,
    square,
    whole,
)
from tests.support import make_params, set_grads
from tests.table import CASES


class Mixture:
    """Parameters in every placement on a 2 x 2 mesh, on its dimensions, on all ranks in a line, and plain."""

    def __init__(self, dtype=torch.float32):
        self.layouts = [
            ((67, 71), square(), [Shard(0), Shard(1)]),
            ((5, 3), square(), [Replicate(), Shard(0)]),
            ((3, 3), square(), [Shard(0), Shard(0)]),
            ((1, 5), square(), [Shard(0), Replicate()]),
            ((67, 71), square(), [Replicate(), Replicate()]),
            ((7,), square()["model"], [Shard(0)]),
            ((5,), line(), [Shard(0)]),
            ((300,), None, None),
        ]
        self.theirs = make_params(dtype=dtype, shapes=[shape for shape, *_ in self.layouts])
        self.ours = list(map(nn.Parameter, self._spread(self.theirs)))

    def _spread(self, tensors):
        return [spread(tensor, *layout[1:]) for tensor, layout in zip(tensors, self.layouts, strict=True)]

    def set_grads(self, step):
        set_grads(self.theirs, step)
        for param, grad in zip(self.ours, self._spread([param.grad for param in self.theirs]), strict=True):
            param.grad = grad

    def train(self, steps, *optimizers):
        for step in steps:
            self.set_grads(step)
            for optimizer in optimizers:
                optimizer.step()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@BOTH_BACKENDS
@on_ranks(4)
def test_each_element_counts_once(backend_name):
    mixture = Mixture(torch.float64)
    ours = steepest.AdamW(mixture.ours, max_grad_norm=CLIP, backend=backend_name, **SETTINGS)
    theirs = clipped(torch.optim.AdamW(mixture.theirs, **SETTINGS))
    mixture.train(range(10), ours, theirs)
    assert_whole_close(mixture.ours, mixture.theirs, atol=1e-12)
    torch.testing.assert_close(ours.last_step.grad_norm, theirs.norms[-1], rtol=1e-12, atol=0)
    ours.scale_grads(0.5)
    torch.testing.assert_close(ours.grad_norm(), theirs.norms[-1] / 2, rtol=1e-12, atol=0)


@on_ranks(2)
def test_every_optimizer_steps_shards():
    for case in CASES:
        theirs = make_params(dtype=torch.float64, shapes=[(5, 7), (1,)])
        ours = [nn.Parameter(spread(param, line(), [Shard(0)])) for param in theirs]
        optimizers = case.ours(ours, max_grad_norm=1.0), clipped(case.torchs(theirs), 1.0)
        for step in range(3):
            set_grads(theirs, step)
            for param, other in zip(ours, theirs, strict=True):
                param.grad = spread(other.grad, line(), [Shard(0)])
            for optimizer in optimizers:
                optimizer.step()
        assert_whole_close(ours, theirs, atol=1e-6)


@on_ranks(4)
def test_one_small_all_reduce_for_each_mesh_dimension_and_only_when_needed():
    for options, dimensions in [
        ({}, 0),
        ({"ema_decay": 0.9}, 0),
        ({"max_grad_norm": 1}, 2),
        ({"skip_nonfinite": 1}, 2),
    ]:
        mixture = Mixture()
        optimizer = steepest.AdamW(mixture.ours[:6] + mixture.ours[7:], **options)
        for step in range(2):
            mixture.set_grads(step)
            with CommDebugMode() as collectives:
                assert all_reduces(optimizer.step) == [1] * dimensions
            assert collectives.get_total_counts() == dimensions


@on_ranks(4)
def test_an_inf_on_one_rank_stops_every_rank():
    mixture = Mixture()
    optimizer = steepest.AdamW(mixture.ours, skip_nonfinite=True, ema_decay=0.9)
    mixture.train(range(1), optimizer)
    tensors = [*mixture.ours, *(value for state in optimizer.state.values() for value in state.values())]
    before = [local(tensor).clone() for tensor in tensors]
    for param in mixture.ours:
        mixture.set_grads(1)
        if dist.get_rank() == 1:
            local(param.grad).view(-1)[0] = math.inf
        optimizer.step()
        assert optimizer.last_step.skipped
    assert_whole_close(map(local, tensors), before, atol=0)


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
@on_ranks(4)
def test_replicas_round_alike_whatever_their_seeds(state_dtype):
    mixture = Mixture(torch.bfloat16)
    optimizer = steepest.AdamW(mixture.ours, max_grad_norm=1.0, state_dtype=state_dtype)
    before = whole(mixture.ours)
    mixture.train(range(10), optimizer)
    large = before[4].abs() > 1  # rounding to nearest would lose every update of these
    assert (local(mixture.ours[4]) != before[4])[large].any()
    for index, group in [(1, square().get_group("data")), (4, None), (5, square().get_group("data")), (7, None)]:
        for tensor in (mixture.ours[index], *optimizer.state[mixture.ours[index]].values()):
            assert_replicated(local(tensor), group)


@pytest.mark.parametrize(
    ("dtype", "options", "atol"),
    [
        (torch.float32, {}, 1e-6),
        (torch.float32, {"state_dtype": torch.int8}, 5e-3),  # the weights move by up to 0.05
        (torch.bfloat16, {"state_dtype": torch.float32, "rounding": "compensated"}, 1e-6),
    ],
    ids=["float32", "int8", "compensated"],
)
@on_ranks(4)
def test_storage_and_the_average_follow_one_process(dtype, options, atol):
    mixture = Mixture(dtype)
    options = options | {"lr": 0.01, "max_grad_norm": 1.0, "ema_decay": 0.5}
    ours, theirs = steepest.AdamW(mixture.ours, **options), steepest.AdamW(mixture.theirs, **options)
    mixture.train(range(5), ours, theirs)
    assert "not fused" not in ours.explain()
    # A shard is below the size at which state is coded, and its parameter is above.
    assert [list(state) for state in ours.state.values()] == [list(state) for state in theirs.state.values()]
    assert_whole_close(*([state["ema"] for state in each.state.values()] for each in (ours, theirs)), atol=atol)
    before = whole(mixture.ours)
    with ours.ema_weights(), theirs.ema_weights():
        assert_whole_close(mixture.ours, mixture.theirs, atol=atol if dtype == torch.float32 else 2**-6)
    assert_whole_close(mixture.ours, before, atol=0)


@pytest.mark.parametrize("placement", [Replicate(), Shard(0)], ids=str)
@on_ranks(2)
def test_partial_gradients_are_reduced_first(placement):
    (theirs,) = make_params(shapes=[(5, 7)])
    ours = nn.Parameter(spread(theirs, line(), [placement]))
    optimizers = steepest.SGD([ours], lr=0.1, max_grad_norm=CLIP), clipped(torch.optim.SGD([theirs], lr=0.1))
    for step in range(3):
        parts = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(step))
        ours.grad, theirs.grad = DTensor.from_local(parts[dist.get_rank()].clone(), line(), [Partial()]), parts.sum(0)
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(ours.grad.to_local(), parts[dist.get_rank()])
    assert_whole_close([ours], [theirs])
    assert "llvm: 1 shards" in optimizers[0].explain()


@on_ranks(2)
def test_a_gradient_that_turns_partial_and_a_shard_that_is_replaced_are_noticed():
    param = nn.Parameter(spread(torch.zeros(3), line(), [Replicate()]))
    optimizer = steepest.SGD([param], lr=1.0)
    for placement, expected in [(Replicate(), -1), (Partial(), -3), (Replicate(), -4)]:
        param.grad = DTensor.from_local(torch.ones(3), line(), [placement])
        optimizer.step()
        assert param.to_local().tolist() == [expected] * 3
    param._local_tensor = torch.zeros(3)  # as FSDP does when it pads or pins a shard
    optimizer.step()
    assert param.to_local().tolist() == [-1] * 3


@on_ranks(2)
def test_a_rank_with_no_gradient_takes_part():
    (theirs,) = make_params(shapes=[(5, 7)])
    ours = nn.Parameter(spread(theirs, line(), [Shard(0)]))
    optimizer, reference = steepest.SGD([ours], lr=0.1, max_grad_norm=CLIP), clipped(torch.optim.SGD([theirs], lr=0.1))
    for step, idle in enumerate([1, None, 1, 1, 0, None]):
        set_grads([theirs], step)
        if idle is not None:
            theirs.grad.chunk(2)[idle].zero_()
        ours.grad = None if idle == dist.get_rank() else spread(theirs.grad, line(), [Shard(0)])
        optimizer.step()
        reference.step()
        for norm in (optimizer.last_step.grad_norm, optimizer.grad_norm()):
            torch.testing.assert_close(norm.float(), reference.norms[-1])
    assert_whole_close([ours], [theirs])


@on_ranks(4)
def test_pipeline_stages_that_are_sharded_too():
    theirs = make_params(shapes=[(5, 7), (3,)])
    stage, mesh = theirs[square().get_local_rank("model")], square()["data"]
    ours = nn.Parameter(spread(stage, mesh, [Shard(0)]))
    optimizer = steepest.SGD([ours], lr=0.1, max_grad_norm=CLIP, norm_group=square().get_group("model"))
    set_grads(theirs, 0)
    ours.grad = spread(stage.grad, mesh, [Shard(0)])
    assert all_reduces(optimizer.step) == [1, 1]
    clipped(torch.optim.SGD(theirs, lr=0.1)).step()
    assert_whole_close([ours], [stage])


@on_ranks(2)
def test_autograd_notices_a_step_on_shards():
    param = nn.Parameter(spread(torch.ones(5), line(), [Shard(0)]))
    loss = param.square().sum()
    loss.backward(retain_graph=True)
    steepest.SGD([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused():
    param = nn.Parameter(spread(torch.ones(4), line(), [Shard(0)]))
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="differentiable=True cannot follow"):
        steepest.SGD([param], differentiable=True).step()
    with pytest.raises(RuntimeError, match="before the ranks have averaged"):
        steepest.step_in_backward(steepest.SGD([param]))
    partial = nn.Parameter(DTensor.from_local(torch.ones(4), line(), [Partial()]))
    partial.grad = param.grad
    with pytest.raises(ValueError, match="partial sum"):
        steepest.SGD([partial]).step()


@on_ranks(2)
def test_parameters_that_share_memory_on_one_rank_are_stepped_under_a_norm_group():
    first = torch.zeros(2)
    second = first.detach() if dist.get_rank() else torch.zeros(2)
    first.grad, second.grad = torch.ones(2), torch.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        steepest.SGD([first, second], lr=1, max_grad_norm=100, norm_group=dist.group.WORLD).step()
    assert first.tolist() == [-1 - dist.get_rank()] * 2


@on_ranks(2)
def test_a_partial_parameter_is_refused_with_a_partial_gradient_too():
    param, grad = (DTensor.from_local(torch.ones(2), line(), [Partial()]) for _ in range(2))
    param.grad = grad
    with pytest.raises(ValueError, match="partial sum"):
        steepest.SGD([param]).step()
