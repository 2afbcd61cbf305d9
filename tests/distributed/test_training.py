"""Training on several ranks gives what one process gives on the whole batch."""

import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import steepest
from steepest.runtime import routing
from tests.distributed.pool import on_ranks
from tests.distributed.support import (
    BOTH_BACKENDS,
    CLIP,
    SETTINGS,
    all_reduces,
    assert_replicated,
    assert_whole_close,
    clipped,
    fit,
    loss_of,
    make_model,
    one_process,
    sharded,
    square,
)
from tests.support import make_params, set_grads


def assert_matches_one_process(model, optimizer, share=None, inner=None, **shape):
    fit(model, optimizer, range(10), share)
    expected, theirs = one_process(10, **shape)
    assert_whole_close(model.parameters(), expected.parameters())
    report = (inner or optimizer).last_step
    assert report.clipped
    torch.testing.assert_close(report.grad_norm.float(), theirs.norms[-1])
    assert_replicated(report.grad_norm)


@pytest.mark.parametrize("views", [False, True])
@on_ranks(2)
def test_ddp(views):
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=views)
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, **SETTINGS)
    assert_matches_one_process(model, optimizer)
    assert "llvm: 6 tensors" in optimizer.explain()
    loss_of(model, 0).backward()
    assert all_reduces(optimizer.step) == []


def zero(params, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, steepest.AdamW, max_grad_norm=CLIP, **SETTINGS | options)


@pytest.mark.parametrize("views", [False, True])
@on_ranks(2)
def test_zero_redundancy(views):
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=views)
    optimizer = zero(model.parameters(), parameters_as_bucket_view=views)
    assert_matches_one_process(model, optimizer, inner=optimizer.optim)


@on_ranks(2)
def test_zero_redundancy_resumes():
    model = DistributedDataParallel(make_model())
    optimizer = zero(model.parameters())
    fit(model, optimizer, range(3))
    optimizer.consolidate_state_dict()
    file = io.BytesIO()
    torch.save(optimizer.state_dict() if dist.get_rank() == 0 else None, file)
    files = [file.getvalue()]
    dist.broadcast_object_list(files)
    optimizer = zero(model.parameters())
    optimizer.load_state_dict(torch.load(io.BytesIO(files[0])))
    fit(model, optimizer, range(3, 6))
    assert_whole_close(model.parameters(), one_process(6)[0].parameters())


@on_ranks(2)
def test_zero_redundancy_with_a_rank_that_has_no_parameter():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ours, theirs = make_params(shapes=[(5, 7)]), make_params(shapes=[(5, 7)])
    optimizer = ZeroRedundancyOptimizer(ours, steepest.SGD, lr=0.1, max_grad_norm=CLIP, norm_group=dist.group.WORLD)
    reference = clipped(torch.optim.SGD(theirs, lr=0.1))
    for step in range(2):
        for params, each in ((ours, optimizer), (theirs, reference)):
            set_grads(params, step)
            each.step()
    assert_whole_close(ours, theirs)
    torch.testing.assert_close(optimizer.optim.last_step.grad_norm.float(), reference.norms[-1])
    optimizer.consolidate_state_dict()


@BOTH_BACKENDS
@on_ranks(2)
def test_fsdp(backend_name):
    model = sharded(make_model())
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, backend=backend_name, **SETTINGS)
    assert_matches_one_process(model, optimizer)
    size = sum(param.to_local().numel() for param in model.parameters())
    how = "fused" if backend_name == "llvm" else "not fused"
    assert f"{backend_name}: 6 shards, {size:,} parameters, float32 on cpu, {how}" in optimizer.explain()
    assert f"state: {8 * size + 8 * 6:,} bytes" in optimizer.explain()


@on_ranks(2)
def test_fsdp_keeps_its_plan_from_step_to_step():
    model = sharded(make_model())
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, state_dtype=torch.int8)
    fit(model, optimizer, range(1))
    with mock.patch.object(routing, "route", side_effect=AssertionError("a row was checked again")):
        fit(model, optimizer, range(1, 3))
    assert all(state["step"] == 3 for state in optimizer.state.values())


@pytest.mark.parametrize("overflow", [False, True])
@pytest.mark.parametrize("fused", [None, True])
@on_ranks(2)
def test_fsdp_under_a_loss_scaler(fused, overflow):
    model = sharded(make_model())
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, fused=fused, **SETTINGS)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        scaler.scale(loss_of(model, step, dist.get_rank(), 2)).backward()
        if overflow and step == 2 and dist.get_rank() == 1:
            model[0].weight.grad.to_local()[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_whole_close(model.parameters(), one_process(3 - overflow)[0].parameters())


@on_ranks(4)
def test_hybrid_sharding():
    model = sharded(make_model(), square())
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, **SETTINGS)
    assert_matches_one_process(model, optimizer)
    assert "llvm: 6 shards" in optimizer.explain()


@on_ranks(4)
def test_tensor_parallel_inside_fsdp():
    """The last layer is on the data dimension alone. torch needs the width between two parallel layers to divide."""
    model = parallelize_module(
        make_model(width=68), square()["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    optimizer = steepest.AdamW(sharded(model, square()["data"]), max_grad_norm=CLIP, **SETTINGS)
    assert_matches_one_process(model, optimizer, (square().get_local_rank("data"), 2), width=68)
    assert "llvm: 6 shards" in optimizer.explain()


@on_ranks(2)
def test_ddp_replicas_round_alike_whatever_their_seeds():
    model = DistributedDataParallel(make_model().bfloat16())
    fit(model, steepest.AdamW(model, max_grad_norm=CLIP, state_dtype=torch.int8), range(10))
    for param in model.parameters():
        assert_replicated(param)


@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_fsdp1(original):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), use_orig_params=original)
    optimizer = steepest.AdamW(model, max_grad_norm=CLIP, norm_group=dist.group.WORLD, **SETTINGS)
    fit(model, optimizer, range(10))
    with FullyShardedDataParallel.summon_full_params(model):
        assert_whole_close(model.parameters(), one_process(10)[0].parameters())
    assert "not fused" not in optimizer.explain()
