"""Each gradient's norm, and the average's state dict, of sharded parameters."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import steepest
from tests.distributed.pool import on_ranks
from tests.distributed.support import (
    all_reduces,
    assert_whole_close,
    fit,
    line,
    loss_of,
    make_model,
    sharded,
    spread,
    whole,
)
from tests.optim.test_metrics import assert_tracked
from tests.support import make_params


@on_ranks(2)
def test_a_norm_is_the_whole_gradients_and_costs_nothing_until_it_is_read():
    grads = make_params(shapes=[(5, 3), (1, 4), (3,), (2,), (4,)])
    layouts = [[Shard(1)], [Shard(0)], [Replicate()], None, [Shard(0)]]
    params = [torch.nn.Parameter(spread(grad, line(), layout)) for grad, layout in zip(grads, layouts, strict=True)]
    for param in params[: 5 - dist.get_rank()]:
        param.grad = param.detach().clone()
    optimizer = steepest.SGD(params, max_grad_norm=1.0)
    assert all_reduces(lambda: (optimizer.step(), optimizer.last_step)) == [1]
    expected = [grad.norm() for grad in (*grads[:4], grads[4][:2])][: 5 - dist.get_rank()]
    assert_close(list(optimizer.last_step.grad_norms.values()), expected, check_dtype=False)


@on_ranks(2)
def test_the_averaged_state_dict_is_sharded_like_the_model():
    ours, plain = sharded(make_model()), make_model()
    optimizers = [steepest.SGD(model, lr=0.01, ema_decay=0.9, ema_warmup=True) for model in (ours, plain)]
    fit(ours, optimizers[0], range(3))
    fit(plain, optimizers[1], range(3), (0, 1))
    found, expected = (each.ema_state_dict(model) for each, model in zip(optimizers, (ours, plain), strict=True))
    assert [tensor.placements for tensor in found.values()] == [param.placements for param in ours.parameters()]
    assert_whole_close(found.values(), expected.values())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Prodigy"])
@on_ranks(2)
def test_a_sharded_gradient_is_judged_by_its_whole_norm(name, backend):
    grads = make_params(shapes=[(5, 3), (1, 4), (3,), (2,), (4,)])
    grads[4].detach()[3] = torch.nan  # on one rank
    layouts, sides = [[Shard(1)], [Shard(0)], [Replicate()], None, [Shard(0)]], []
    for placements in (layouts, [None] * 5):
        params = [torch.nn.Parameter(spread(x, line(), layout)) for x, layout in zip(grads, placements, strict=True)]
        options = {"clip_by": "tensor", "max_grad_norm": 1.0, "skip_nonfinite": True, "eps": 0.1, "backend": backend}
        optimizer = steepest.create(name, params, **options)
        for _ in range(2):
            for param, grad, layout in zip(params, grads, placements, strict=True):
                param.grad = spread(grad, line(), layout)
            optimizer.step()
        assert all_reduces(lambda: optimizer.last_step.grad_norms) == []  # noqa: B023
        report = optimizer.last_step
        sides.append([*whole(params), report.clipped, report.skipped, *report.grad_norms.values()])
    assert_close(*sides, equal_nan=True)
    assert report.skipped
    assert not any(weights.isnan().any() for weights in sides[0][:4])


@pytest.mark.parametrize("clip_by", ["model", "tensor"])
@pytest.mark.parametrize("backend_name", ["llvm", "torch"])
@on_ranks(2)
def test_tracked_norms_are_the_whole_tensors_and_one_rank_may_read_them(backend_name, clip_by):
    params = list((model := sharded(make_model())).parameters())
    optimizer = steepest.LAMB(params, track_norms=True, skip_nonfinite=True, clip_by=clip_by, backend=backend_name)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        if step == 1 and torch.distributed.get_rank() == 1:
            params[2].grad.to_local()[0, 0] = torch.nan
        assert_tracked(optimizer, params, optimizer.step)
    assert all_reduces(lambda: (optimizer.metrics(), optimizer.last_skip)) == []
    assert optimizer.last_skip[:2] == (2, "2")
