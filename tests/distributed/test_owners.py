"""Each matrix has one rank that works on all of it, and the result is the single process's."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import steepest
from steepest.cli.transformer import Transformer
from steepest.distributed.ranks import device_for
from tests.distributed.pool import on_ranks, run
from tests.distributed.support import (
    CLIP,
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
from tests.distributed.test_checkpoints import anywhere, go, load, state_of
from tests.support import make_params, set_grads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
NAMES = pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP"])


def follows_one_process(name, mesh, layouts, keys=(), missing=lambda step, index: False, **options):
    """`layouts` has a shape and its placements for each parameter. Returns the optimizer."""
    theirs = make_params(dtype=torch.float64, shapes=[shape for shape, _ in layouts])
    ours = [spread(param, mesh, layout) for param, (_, layout) in zip(theirs, layouts, strict=True)]
    cls = functools.partial(getattr(steepest, name), lr=0.1, max_grad_norm=1.0)
    optimizer, twin = cls([{"params": ours, **dict(keys)}], **options), cls([{"params": theirs, **dict(keys)}])
    for step in range(4):
        set_grads(theirs, step)
        for index, (param, other) in enumerate(zip(ours, theirs, strict=True)):
            param.grad = spread(other.grad, mesh, layouts[index][1])
            if missing(step, index):
                param.grad = other.grad = None
        optimizer.step()
        twin.step()
    assert_whole_close(ours, theirs, atol=1e-9)
    for param in () if "backend" in options else whole(ours):  # two back ends round differently
        assert_replicated(param)
    return optimizer


@NAMES
@on_ranks(3)
def test_any_cut_holds_whichever_back_end_each_rank_has_and_whichever_gradients_are_missing(name):
    layouts = [
        ((7, 7), [Shard(0)]),
        ((7, 7), [Shard(1)]),
        ((2, 2), [Shard(0)]),
        ((4, 4), [Replicate()]),
        ((3, 3), None),
    ]
    layouts += [((8, 2, 2, 2), [Shard(dim)]) for dim in range(4)]
    backend = "torch" if dist.get_rank() == 1 else "auto"
    follows_one_process(name, line(), layouts, missing=lambda step, index: (step + index) % 3 == 0, backend=backend)


@NAMES
@on_ranks(4)
def test_any_cut_holds_on_a_mesh_of_two_dimensions(name):
    cuts = [Replicate(), Shard(0)], [Shard(0), Replicate()], [Shard(0), Shard(1)], [Shard(1), Shard(1)]
    follows_one_process(name, square(), [((size, size), cut) for cut in cuts for size in (1, 5, 6, 7, 7)])


@pytest.mark.parametrize(("name", "keys"), [("Muon", {"split": 2}), ("NorMuon", {"split": 2}), ("SOAP", {})])
@on_ranks(3)
def test_any_cut_holds_for_stacked_matrices(name, keys):
    layouts = [((count, 4, 4), [Shard(dim)]) for count in (2, 4) for dim in range(3)]
    follows_one_process(name, line(), layouts, keys | {"stacked": True})


@on_ranks(2)
def test_a_large_model_goes_in_several_rounds():
    with mock.patch("steepest.distributed.owners._SHARE", 40):
        optimizer = follows_one_process("Muon", line(), [((6, 6), [Shard(0)])] * 5)
    with CommDebugMode() as collectives:
        optimizer.step()
    assert collectives.get_total_counts() == 1 + 3 * 2  # the norm; and there and back for each pair


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@on_ranks(2)
def test_shards_of_whole_experts_are_not_sent(name):
    optimizer = follows_one_process(name, line(), [((3, 4, 6), [Shard(0)])] * 2, {"stacked": True})
    with CommDebugMode() as collectives:
        optimizer.step()
    assert collectives.get_total_counts() == 1  # the norm


def products(model, name, **options):
    """The operations in the matrix products of a step."""
    optimizer = getattr(steepest, name)(model, **options)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


def does_its_share(name, way):
    build, options = functools.partial(Transformer, 10, 4, 16, 4), {}
    if way == "DDP":
        model, options = DistributedDataParallel(build()), {"replica_group": dist.group.WORLD}
    else:
        model = sharded(build(), square() if way == "HSDP" else line())
    share = products(model, name, **options) / products(build(), name)
    assert share == pytest.approx(1 / dist.get_world_size(), abs=0.01)


@NAMES
@pytest.mark.parametrize(("way", "ranks"), [("FSDP2", 2), ("DDP", 2), ("HSDP", 4)])
def test_each_rank_does_its_share_of_the_products(name, way, ranks):
    run(ranks, does_its_share, name, way)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@on_ranks(3)
def test_ddp_shares_the_matrices_on_request_and_its_replicas_stay_identical(dtype):
    models = [DistributedDataParallel(make_model().to(dtype)) for _ in range(2)]
    for model, group in zip(models, (dist.group.WORLD, None), strict=True):
        fit(model, steepest.NorMuon(model, lr=0.02, max_grad_norm=CLIP, ema_decay=0.9, replica_group=group), range(4))
    assert_whole_close(*(model.parameters() for model in models), atol=0)
    for param in models[0].parameters():
        assert_replicated(param)


@on_ranks(2)
def test_a_skipped_step_is_skipped_by_every_replica():
    params = make_params(shapes=[(4, 4), (4, 4)])
    optimizer = steepest.Muon(params, skip_nonfinite=True, replica_group=dist.group.WORLD)
    set_grads(params, 0, torch.nan)
    optimizer.step()
    assert_whole_close(params, make_params(shapes=[(4, 4), (4, 4)]), atol=0)


@pytest.mark.parametrize("fault", ["other values", "other parameters", "none"])
@on_ranks(2)
def test_replicas_with_different_gradients_are_refused_on_every_rank(fault):
    params, rank = make_params(shapes=[(4, 4)] * 3), dist.get_rank()
    optimizer = steepest.Muon(params, replica_group=dist.group.WORLD)
    set_grads(params, rank if fault == "other values" else 0)
    for param in {"other parameters": [params[1 + rank]], "none": params * rank}.get(fault, ()):
        param.grad = None
    with pytest.raises(RuntimeError, match="ranks of replica_group must have the same gradients"):
        optimizer.step()
    assert_whole_close(params, make_params(shapes=[(4, 4)] * 3), atol=0)


@on_ranks(3)
def test_soaps_square_matrices_are_sent_once_and_not_for_each_rank():
    optimizer = follows_one_process("SOAP", line(), [((6, 6), [Shard(0)])])
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        optimizer.step()
    assert max(call.args[1].numel() for call in spy.call_args_list) <= 2 * 4 * 6  # two results, less the owner's rows


@on_ranks(2)
def test_a_replica_group_that_can_do_nothing_is_refused():
    with pytest.raises(ValueError, match="AdamW has none on plain tensors"):
        steepest.AdamW(make_model(), replica_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="Sharded parameters are shared out without it"):
        steepest.Muon(sharded(make_model()), replica_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="must be a process group"):
        steepest.Muon(make_model(), replica_group=True)


@pytest.mark.parametrize("way", ["HSDP", "tensor parallel"])
@on_ranks(4)
def test_a_model_on_a_mesh_trains_like_one_process(way):
    model, expected = (make_model(width=68).double() for _ in range(2))
    if way == "HSDP":
        model, share = sharded(model, square()), None
    else:  # its first layer's rows are cut twice, and in strides
        parallelize_module(model, square()["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model, share = sharded(model, square()["data"]), (square()["data"].get_local_rank(), 2)
    fit(model, steepest.NorMuon(model, lr=0.02), range(4), share)
    fit(expected, steepest.NorMuon(expected, lr=0.02), range(4), (0, 1))
    assert_whole_close(model.parameters(), expected.parameters(), atol=1e-9)
    if way == "HSDP":
        for param in model.parameters():
            assert_replicated(param.to_local(), square().get_group("data"))


def start(seed):
    model = make_model(seed).double()
    model = sharded(model) if dist.is_initialized() else model
    return model, steepest.NorMuon(model, lr=0.02)


def save(folder):
    go(*(training := start(0)), range(2))
    dcp.save(state_of(*training), checkpoint_id=folder)


def resume(folder):
    load(*(training := start(1)), folder)
    go(*training, range(2, 4))
    expected = make_model().double()
    fit(expected, steepest.NorMuon(expected, lr=0.02), range(4), (0, 1))
    assert_whole_close(training[0].parameters(), expected.parameters(), atol=1e-9)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_checkpoint_of_two_ranks_reshards(ranks, tmp_path):
    run(2, save, tmp_path)
    anywhere(ranks, resume, tmp_path)


@on_ranks(4)
def test_fsdp2_over_tensor_parallelism_has_other_sizes_than_torchs_even_cut():
    """It cuts each part of tensor parallelism by itself."""
    for rows in 9, 10, 11, 13, 14:
        torch.manual_seed(0)
        plain = torch.nn.Sequential(torch.nn.Linear(6, rows, bias=False)).double()
        model = parallelize_module(copy.deepcopy(plain), square()["model"], {"0": ColwiseParallel()})
        weight, expected = sharded(model, square()["data"])[0].weight, plain[0].weight
        data, tensor = square().get_coordinate()

        def own(values):
            return values.chunk(2)[tensor].chunk(2)[data]  # noqa: B023

        assert torch.equal(weight.to_local(), own(expected))
        ours, theirs = (steepest.Muon([x], lr=0.1, wrappers=["langevin"]) for x in (weight, expected))
        for step in range(2):
            expected.grad, weight.grad = torch.randn_like(expected), torch.zeros_like(weight)
            weight.grad._local_tensor = own(expected.grad).clone()
            if step:
                ours.load_state_dict(theirs.state_dict())
            ours.step()
            theirs.step()
        torch.testing.assert_close(weight.to_local(), own(expected))


@on_ranks(2)
def test_collectives_go_by_the_device_that_the_tensors_and_the_group_call_for():
    """Tensors on a second GPU, offloaded ones, and a rank without any."""
    second = mock.Mock(device=torch.device("cuda", 1))
    nccl, both = ([torch.device(x) for x in types] for types in (["cuda"], ["cpu", "cuda"]))
    for types, tensor, expected in (nccl, second, "cuda:1"), (both, second, "cuda:1"), (nccl, torch.ones(1), "cuda"):
        assert device_for(mock.Mock(_device_types=types, bound_device_id=None), [tensor]) == torch.device(expected)
    assert device_for(mock.Mock(_device_types=nccl, bound_device_id=second.device), []) == second.device
    assert device_for(dist.group.WORLD, [torch.ones(1)]) == torch.device("cpu")
