"""Saving and resuming with torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import steepest
from tests.distributed.pool import on_ranks, run
from tests.distributed.support import (
    CLIP,
    SETTINGS,
    assert_whole_close,
    clipped,
    fit,
    make_model,
    one_process,
    sharded,
    square,
    whole,
)
from tests.table import OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "stochastic": (torch.bfloat16, {}),
    "compensated": (torch.bfloat16, {"rounding": "compensated"}),
}


def start(form="float32", seed=0):
    """A model and its optimizer: sharded on ranks, and plain in the test's own process."""
    dtype, options = FORMATS[form]
    model = make_model(seed).to(dtype)
    model = sharded(model) if dist.is_initialized() else model
    return model, steepest.AdamW(model, max_grad_norm=CLIP, ema_decay=0.5, **SETTINGS | options)


def go(model, optimizer, steps):
    fit(model, optimizer, steps, None if dist.is_initialized() else (0, 1))


def anywhere(size, function, *args):
    return function(*args) if size == 1 else run(size, function, *args)


def state_of(model, optimizer, flat=False):
    both = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    return dict(zip(("model", "optimizer"), both, strict=True))


def load(model, optimizer, path, flat=False, partial=False):
    state = state_of(model, optimizer, flat)
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )


def snapshot(model, optimizer):
    """The whole weights and state, with 8-bit slots decoded."""
    states = optimizer.torch_state_dict()["state"]
    return whole([*model.parameters(), *(value for index in sorted(states) for value in states[index].values())])


def results(model, optimizer):
    weights = whole(model.parameters())
    with optimizer.ema_weights():
        return weights + whole(model.parameters())


def save_and_go_on(folder, form, flat=False):
    model, optimizer = start(form)
    go(model, optimizer, range(3))
    dcp.save(state_of(model, optimizer, flat), checkpoint_id=folder / "run")
    saved = snapshot(model, optimizer)
    go(model, optimizer, range(3, 6))
    record = saved, snapshot(model, optimizer), results(model, optimizer)
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(record, folder / "unbroken.pt")


def resume(folder, form, flat, atol):
    saved, final, weights = torch.load(folder / "unbroken.pt")
    model, optimizer = start(form, seed=1)
    load(model, optimizer, folder / "run", flat)
    assert_whole_close(snapshot(model, optimizer), saved, atol=0)
    go(model, optimizer, range(3, 6))
    assert_whole_close(results(model, optimizer), weights, atol=atol)
    if not atol:
        assert_whole_close(snapshot(model, optimizer), final, atol=0)
    assert "not fused" not in optimizer.explain()


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@pytest.mark.parametrize("form", FORMATS)
def test_two_ranks_resume_bit_for_bit(form, flat, tmp_path):
    run(2, save_and_go_on, tmp_path, form, flat)
    run(2, resume, tmp_path, form, flat, 0)


@pytest.mark.parametrize(
    ("form", "flat", "atol"),
    [("float32", False, 2e-6), ("float32", True, 2e-6), ("bfloat16 state", True, 5e-4), ("compensated", False, 5e-3)],
)
def test_two_ranks_resume_on_one_and_on_three(form, flat, atol, tmp_path):
    """The state arrives exactly. Later steps differ by the order of sums, and 16-bit values by their rounding."""
    run(2, save_and_go_on, tmp_path, form, flat)
    for size in (1, 3):
        anywhere(size, resume, tmp_path, form, flat, atol)


def test_one_process_resumes_on_two(tmp_path):
    save_and_go_on(tmp_path, "float32")
    run(2, resume, tmp_path, "float32", False, 2e-6)


def refuse_int8(folder):
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .*exp_avg_scales"):
        load(*start("int8"), folder / "run")


def resume_int8_from_one_file(folder):
    saved, _, weights = torch.load(folder / "unbroken.pt")
    state = torch.load(folder / "whole.pt")
    for form in ("float32", "int8"):
        model, optimizer = start(form, seed=1)
        set_model_state_dict(model, dict(state["model"]), options=StateDictOptions(full_state_dict=True))
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
        if form == "float32":
            assert_whole_close(snapshot(model, optimizer), saved, atol=0)
    assert "exp_avg_codes" in optimizer.state[model[2].weight]
    go(model, optimizer, range(3, 6))
    assert_whole_close(results(model, optimizer), weights, atol=1e-3)


@pytest.mark.parametrize(("old", "new"), [(2, 1), (2, 3), (1, 2)])
def test_int8_state_is_resharded_through_one_file_only(old, new, tmp_path):
    anywhere(old, save_and_go_on, tmp_path, "int8")
    anywhere(new, refuse_int8, tmp_path)
    dcp_to_torch_save(tmp_path / "run", tmp_path / "whole.pt")
    anywhere(new, resume_int8_from_one_file, tmp_path)


@on_ranks(2)
def test_scales_of_one_process_are_not_broadcast_into_shards():
    """This weight has 18 blocks, and each half has 9 others."""
    plain, model = (torch.nn.Linear(67, 66, bias=False) for _ in range(2))
    _, saved = get_state_dict(plain, steepest.AdamW(plain, state_dtype=torch.int8))
    optimizer = steepest.AdamW(sharded(model), state_dtype=torch.int8)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.raises(RuntimeError, match="size"):
        set_optimizer_state_dict(model, optimizer, saved if dist.get_rank() == 0 else {}, options=options)


@on_ranks(4)
def test_int8_state_that_was_cut_twice_resumes_alike_or_names_the_way_out(tmp_path):
    def start_parallel(**options):
        model = torch.nn.Sequential(torch.nn.Linear(67, 68))
        model = sharded(parallelize_module(model, square()["model"], {"0": ColwiseParallel()}), square()["data"])
        return model, steepest.AdamW(model, **options)

    model, optimizer = start_parallel(state_dtype=torch.int8)
    model(torch.randn(3, 67)).square().sum().backward()
    optimizer.step()
    dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path / "int8")
    again = start_parallel(state_dtype=torch.int8)
    load(*again, tmp_path / "int8")
    assert_whole_close(snapshot(*again), snapshot(model, optimizer), atol=0)

    plain = torch.nn.Sequential(torch.nn.Linear(67, 68))
    alone = steepest.AdamW(plain, state_dtype=torch.int8)
    with pytest.raises(ValueError, match=r"another sharding.*state_dtype=torch\.float32"):
        alone.load_state_dict(optimizer.state_dict())
    wide = steepest.AdamW(model, state_dtype=torch.float32)
    wide.load_state_dict(optimizer.state_dict())
    dcp.save(state_of(model, wide), checkpoint_id=tmp_path / "wide")
    resharded = steepest.AdamW(sharded(plain))
    load(plain, resharded, tmp_path / "wide")
    assert_whole_close(snapshot(plain, resharded), snapshot(model, optimizer), atol=0)


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@on_ranks(2)
def test_a_run_of_torchs_class_goes_on(flat, tmp_path):
    model = sharded(make_model())
    theirs = clipped(torch.optim.AdamW(model.parameters(), **SETTINGS))
    go(model, theirs, range(3))
    dcp.save(state_of(model, theirs, flat), checkpoint_id=tmp_path)
    saved = whole(model.parameters())

    model, optimizer = start(seed=1)
    load(model, optimizer, tmp_path, flat, partial=True)
    assert_whole_close(results(model, optimizer), saved + saved, atol=0)
    go(model, optimizer, range(3, 4))
    weights = whole(one_process(4)[0].parameters())
    assert_whole_close(results(model, optimizer), weights + [(a + b) / 2 for a, b in zip(saved, weights, strict=True)])


@on_ranks(2)
def test_the_step_that_makes_the_state_moves_no_weight_and_no_average():
    cases = [(case, "float32") for case in OPTIMIZERS] + [(OPTIMIZERS[4], form) for form in FORMATS]
    for case, form in cases:
        dtype, options = FORMATS[form]
        model = sharded(make_model().to(dtype))
        optimizer = case.ours(model, ema_decay=0.5, max_grad_norm=CLIP, **options)
        before = whole(model.parameters())
        get_state_dict(model, optimizer)
        assert len(optimizer.state) == len(before)
        assert_whole_close(results(model, optimizer), before + before, atol=0)
