"""What goes wrong on one rank, or cannot go right under FSDP1, does not pass in silence."""

import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard

import steepest
from tests.distributed.pool import on_ranks
from tests.distributed.support import CLIP, SETTINGS, assert_whole_close, fit, make_model, spread, square, whole
from tests.optim.test_interrupts import FAILURES, Failing, fail

LAYOUTS = {"cut twice": [Shard(0), Shard(1)], "HSDP": [Replicate(), Shard(0)], "replicas": None}


def with_a_seven(layout):
    params = [spread(torch.zeros(4, size), square(), LAYOUTS[layout]) for size in (2, 4, 6)]
    for param, value in zip(params, (1, 7, 1), strict=True):
        param.grad = torch.full_like(param, value)
    return params, steepest.Optimizer(params, Failing(), replica_group=None if LAYOUTS[layout] else dist.group.WORLD)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4)
def test_an_exception_in_a_whole_function_is_raised_on_every_rank(layout):
    params, optimizer = with_a_seven(layout)
    FAILURES[:] = [fail]
    with pytest.raises((ArithmeticError, RuntimeError), match=r"a 7|checked has raised an exception") as raised:
        optimizer.step()
    assert "stepped no parameter" in raised.value.__notes__[0]
    assert not any(map(torch.any, whole(params)))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_a_signal", [True, False])
@on_ranks(4)
def test_ctrl_c_on_one_rank_waits_until_all_have_stepped(is_a_signal):
    params, optimizer = with_a_seven("cut twice")
    FAILURES[:] = [(lambda: signal.raise_signal(signal.SIGINT)) if is_a_signal else interrupt]
    before, interrupts = signal.signal(signal.SIGINT, signal.default_int_handler), torch.zeros(())
    try:
        optimizer.step()
    except KeyboardInterrupt:
        interrupts += 1
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    dist.all_reduce(interrupts)
    assert interrupts == 1
    assert_whole_close(params, [-param.grad for param in params], atol=0)


def wrapped(original, **options):
    return FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), use_orig_params=original, **options)


@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_what_needs_whole_tensors_refuses_fsdp1(original):
    model = wrapped(original)
    for refused in (
        *(getattr(steepest, name) for name in ("Muon", "NorMuon", "roles", "SOAP", "Adafactor", "LAMB", "LARS")),
        lambda model: steepest.Muon(model.parameters()),
        lambda model: steepest.param_groups(model, 0.1, 0.1),
        lambda model: steepest.AdamW(model, caution=True),
        lambda model: steepest.Adagrad(model, rowwise=True),
        lambda model: steepest.AdamW(model, max_grad_norm=1.0, clip_by="tensor"),
    ):
        with pytest.raises(ValueError, match="FSDP1"):
            refused(model)


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
@on_ranks(2)
def test_fsdp1s_ranks_share_the_norm_and_the_totals_unasked(name, original):
    ours, plain = wrapped(original), make_model()
    settings = SETTINGS | {"max_grad_norm": CLIP} if name == "AdamW" else {"d0": 1e-3}
    fit(ours, getattr(steepest, name)(ours, **settings), range(5))
    fit(plain, getattr(steepest, name)(plain, **settings), range(5), (0, 1))
    with FullyShardedDataParallel.summon_full_params(ours):
        assert_whole_close(ours.parameters(), plain.parameters(), atol=1e-4 if name == "Prodigy" else 2e-6)


@on_ranks(2)
def test_beside_other_parameters_they_need_norm_group():
    model = wrapped(True)
    optimizer = steepest.AdamW([*model.parameters(), torch.zeros(2)], max_grad_norm=CLIP)
    with pytest.raises(ValueError, match=r"FSDP1's shards.*norm_group"):
        fit(model, optimizer, [0])
