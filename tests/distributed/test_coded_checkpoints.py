"""Coded state in torch.distributed.checkpoint: under another sharding, and in another format."""

import copy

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
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import steepest
from steepest.integrations.dcp import LoadPlanner
from tests.distributed.pool import on_ranks, run
from tests.distributed.saving import (
    anywhere,
    go,
    load,
    results,
    save_and_go_on,
    snapshot,
    start,
    state_of,
)
from tests.distributed.support import (
    assert_whole_close,
    make_model,
    square,
    whole,
)
from tests.support import through_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
codes = pytest.mark.parametrize("form", ["int8", "int4"])
ROUNDING = {"int8": 0.02, "int4": 0.3}  # of a slot that is coded once more, by the norm


def assert_recoded(model, optimizer, folder, form):
    saved, _, _ = torch.load(folder / "unbroken.pt")
    for found, expected in zip(snapshot(model, optimizer), saved, strict=True):
        assert (found - expected).norm() <= ROUNDING[form] * expected.norm()
    assert len(optimizer.state[model[2].weight]) == {"int8": 8, "int4": 9}[form]


def reshard(folder, form, flat):
    model, optimizer = start(form, seed=1)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch between saved"):
        load(model, optimizer, folder / "run", flat)
    load(model, optimizer, folder / "run", flat, planner=LoadPlanner)
    assert_recoded(model, optimizer, folder, form)
    go(model, optimizer, range(3, 6))
    assert "not fused" not in optimizer.explain()
    if form == "int8":
        assert_whole_close(results(model, optimizer), torch.load(folder / "unbroken.pt")[2], atol=1e-3)


@codes
@pytest.mark.parametrize(("old", "new", "flat"), [(2, 1, False), (2, 3, True), (3, 2, False), (1, 2, False)])
def test_coded_state_is_resharded(old, new, flat, form, tmp_path):
    anywhere(old, save_and_go_on, tmp_path, form, flat)
    anywhere(new, reshard, tmp_path, form, flat)


def pass_on(folder, form):
    """A script that only converts: it leaves the optimizer's own codes alone, and saves what it has loaded."""
    model, optimizer = start(form, seed=1)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "run", planner=LoadPlanner())
    assert not any(
        map(
            torch.any,
            whole(x for key, x in optimizer.state[model[2].weight].items() if "sq_" in key and "gaps" not in key),
        )
    )
    dcp.save(state, checkpoint_id=folder / "again")
    load(model, optimizer, folder / "again", planner=LoadPlanner)
    assert_recoded(model, optimizer, folder, form)


@codes
@pytest.mark.parametrize("size", [1, 3])
def test_what_the_planner_has_loaded_can_be_saved_as_it_is(size, form, tmp_path):
    run(2, save_and_go_on, tmp_path, form)
    anywhere(size, pass_on, tmp_path, form)


def resume_from_one_file(folder, form):
    saved, state = torch.load(folder / "unbroken.pt")[0], torch.load(folder / "whole.pt")
    for target, is_full in [("float32", False), ("float32", True), (form, False)]:
        model, optimizer = start(target, seed=1)
        set_model_state_dict(model, dict(state["model"]), options=StateDictOptions(full_state_dict=True))
        options = StateDictOptions(full_state_dict=is_full and dist.is_initialized())
        set_optimizer_state_dict(model, optimizer, copy.deepcopy(state["optimizer"]), options=options)
        if target == "float32":
            assert_whole_close(snapshot(model, optimizer), saved, atol=0)
    assert_recoded(model, optimizer, folder, form)


@codes
@pytest.mark.parametrize(("old", "new"), [(2, 1), (2, 3), (1, 2)])
def test_it_is_resharded_and_decoded_exactly_from_one_file(old, new, form, tmp_path):
    anywhere(old, save_and_go_on, tmp_path, form)
    dcp_to_torch_save(tmp_path / "run", tmp_path / "whole.pt")
    anywhere(new, resume_from_one_file, tmp_path, form)


def save_in_the_background(folder, form):
    model, optimizer = start(form)
    go(model, optimizer, range(2))
    writer = {"storage_writer": dcp.FileSystemWriter(folder / "writer")}  # which has another way to stage
    for name, arguments in [("run", {"checkpoint_id": folder / "run"}), ("writer", writer)]:
        dcp.async_save(state_of(model, optimizer), **arguments).result()
        load(*(again := start(form, seed=1)), folder / name)
        assert_whole_close(snapshot(*again), snapshot(model, optimizer), atol=0)
    for copied in (copy.deepcopy, through_file):
        for own, entries in zip(
            optimizer.state.values(), copied(optimizer.state_dict())["state"].values(), strict=True
        ):
            assert {key: type(x) for key, x in entries.items()} == {key: type(own[key]) for key in entries}

    for options in ({"cpu_offload": True}, {"full_state_dict": True}):
        _, saved = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        set_optimizer_state_dict(*again, through_file(saved), options=StateDictOptions(**options))
        assert_whole_close(snapshot(*again), snapshot(model, optimizer), atol=0)


@codes
@pytest.mark.parametrize("size", [1, 2])
def test_the_other_ways_to_save_and_copy_it_see_ordinary_tensors(size, form, tmp_path):
    anywhere(size, save_in_the_background, tmp_path, form)


def load_partly(folder, form, flat, has_stepped):
    model, optimizer = start(form, seed=1)
    go(model, optimizer, range(has_stepped))
    model.zero_grad()
    with pytest.raises(ValueError, match=r"but not its 'exp_avg'.*allow_partial_load.*checkpoint's state_dtype"):
        load(model, optimizer, folder / "run", flat, partial=True)


@pytest.mark.parametrize(("saved", "loader"), [("float32", "int8"), ("int8", "float32"), ("int8", "int4")])
@pytest.mark.parametrize(("size", "flat", "has_stepped"), [(1, False, True), (2, False, False), (2, True, False)])
def test_a_partial_load_of_another_format_is_caught(saved, loader, size, flat, has_stepped, tmp_path):
    anywhere(size, save_and_go_on, tmp_path, saved, flat)
    anywhere(size, load_partly, tmp_path, loader, flat, has_stepped)


def test_a_partial_load_of_a_run_of_torchs_class_is_caught(tmp_path):
    model = make_model()
    go(model, theirs := torch.optim.AdamW(model.parameters()), range(3))
    dcp.save(state_of(model, theirs), checkpoint_id=tmp_path / "run")
    load_partly(tmp_path, "int4", flat=False, has_stepped=False)


@codes
def test_a_partial_load_of_the_same_format_and_a_count_that_was_edited_pass(form, tmp_path):
    save_and_go_on(tmp_path, form)
    model, optimizer = start(form, seed=1)
    load(model, optimizer, tmp_path / "run", partial=True)
    assert_whole_close(snapshot(model, optimizer), torch.load(tmp_path / "unbroken.pt")[0], atol=0)
    saved = optimizer.state_dict()
    for entries in saved["state"].values():
        entries["step"].fill_(1000)
    optimizer.load_state_dict(saved)
    assert optimizer.state[model[2].weight]["step"] == 1000


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.int4], ids=str)
@pytest.mark.parametrize(("rows", "dim"), [(68, 0), (70, 0), (72, 1)])
@on_ranks(4)
def test_state_that_was_cut_twice_is_resharded_both_ways(rows, dim, state_dtype, tmp_path):
    """By FSDP2 over tensor parallelism."""

    def start_parallel():
        model = torch.nn.Sequential(torch.nn.Linear(*(67, rows)[:: -1 if dim else 1], bias=False))
        model = parallelize_module(model, square()["model"], {"0": RowwiseParallel() if dim else ColwiseParallel()})
        fully_shard(model, mesh=square()["data"], shard_placement_fn=lambda _: Shard(dim))
        return model, steepest.AdamW(model, state_dtype=state_dtype)

    plain = torch.nn.Sequential(torch.nn.Linear(*(67, rows)[:: -1 if dim else 1], bias=False))
    alone, (_, optimizer) = steepest.AdamW(plain), start_parallel()
    plain[0].weight.grad = grad = torch.randn(plain[0].weight.shape, generator=torch.Generator().manual_seed(0))
    alone.step()
    optimizer.load_state_dict(alone.state_dict())
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": alone}, checkpoint_id=tmp_path, planner=LoadPlanner())
    error = alone.state[plain[0].weight]["exp_avg"] - 0.1 * grad
    assert 0 < error.norm() < ROUNDING[str(state_dtype)[6:]] * (0.1 * grad).norm()
