"""Gradients in 8 bits, and steps in the backward pass, on two ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

import steepest
from tests.distributed.pool import on_ranks
from tests.distributed.support import (
    BOTH_BACKENDS,
    CLIP,
    assert_replicated,
    assert_whole_close,
    loss_of,
    make_model,
    sharded,
    whole,
)
from tests.gradients.support import is_quantized


def by_layer(model):
    for layer in model[::2]:
        sharded(layer)
    return sharded(model)


def accumulate(model, optimizer, before_step=int, unsynced=contextlib.nullcontext):
    share = (dist.get_rank(), 2) if isinstance(model, DistributedDataParallel) or hasattr(model, "reshard") else (0, 1)
    for step in range(3):
        with unsynced():
            loss_of(model, 2 * step, *share).backward()
        loss_of(model, 2 * step + 1, *share).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def assert_near_one_process(model):
    start, expected = make_model(), make_model()
    accumulate(expected, steepest.SGD(expected, lr=0.1, max_grad_norm=CLIP))
    ours, theirs, first = (whole(each.parameters())[2] for each in (model, expected, start))
    assert 0 < (ours - theirs).norm() < 0.02 * (theirs - first).norm()


@pytest.mark.parametrize("by_torch", [False, True])
@BOTH_BACKENDS
@on_ranks(2)
def test_fsdp2_holds_its_shards_in_8_bits(backend_name, by_torch):
    model = by_layer(make_model())
    options = {"grad_dtype": torch.int8, "backend": backend_name, "max_grad_norm": None if by_torch else CLIP}
    optimizer = steepest.SGD(model, lr=0.1, **options)

    def before_step():
        norm = torch.cat([each.flatten() for each in whole(param.grad for param in model.parameters())]).norm()
        torch.testing.assert_close(optimizer.grad_norm().float(), norm)
        if by_torch:
            torch.testing.assert_close(nn.utils.clip_grad_norm_(model.parameters(), CLIP).full_tensor(), norm)
        assert is_quantized(model[2].weight)
        bias = model[2].bias.grad.to_local()
        assert bias.untyped_storage().nbytes() == bias.nbytes  # and not the buffer that had the weight's too

    accumulate(model, optimizer, before_step)
    assert_near_one_process(model)


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str)
@on_ranks(2)
def test_ddp_leaves_every_rank_the_same_weights(options):
    model = DistributedDataParallel(make_model(), **options)
    accumulate(model, steepest.SGD(model, lr=0.1, max_grad_norm=CLIP, grad_dtype=torch.int8), unsynced=model.no_sync)
    assert_replicated(model.module[2].weight)
    assert_near_one_process(model)


@on_ranks(2)
def test_an_all_reduce_by_hand_is_what_the_step_takes():
    param = nn.Parameter(torch.zeros(5000))
    optimizer = steepest.SGD([param], lr=1, grad_dtype=torch.int8)
    param.backward(torch.randn(5000))
    dist.all_reduce(expected := param.grad.clone())
    dist.all_reduce(param.grad.data, async_op=True).wait()
    param.grad /= 2
    optimizer.step()
    assert torch.equal(param, -expected / 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"ema_decay": 0.9}),
        ("AdamW", {"grad_dtype": torch.int8, "state_dtype": torch.int4, "max_grad_norm": CLIP, "clip_by": "tensor"}),
        ("LAMB", {"max_grad_norm": float("inf")}),
        ("Muon", {}),
    ],
    ids=str,
)
@on_ranks(2)
def test_stepping_in_backward_under_fsdp2_gives_the_ordinary_loops_weights(name, options):
    models = [by_layer(make_model()) for _ in range(2)]
    ours, plain = (getattr(steepest, name)(model, **options) for model in models)

    def before_step():
        assert all(param.grad is None for param in models[0].parameters())

    with steepest.step_in_backward(ours, 2):
        accumulate(models[0], ours, before_step)
    accumulate(models[1], plain)
    assert_whole_close(*[model.parameters() for model in models], atol=0)
    torch.testing.assert_close(ours.last_step.grad_norm, plain.last_step.grad_norm)


@on_ranks(2)
def test_what_would_be_wrong_or_save_nothing_is_refused():
    with pytest.raises(RuntimeError, match="before the ranks have averaged"):
        steepest.step_in_backward(steepest.SGD(DistributedDataParallel(make_model())))
    with pytest.raises(ValueError, match="FSDP1's flat gradient"):
        steepest.SGD(FullyShardedDataParallel(make_model(), device_id=torch.device("cpu")), grad_dtype=torch.int8)
