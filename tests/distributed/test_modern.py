"""Rules over whole tensors see the whole of a sharded one."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Shard

import steepest
from steepest.cli.transformer import Transformer
from tests.distributed.pool import on_ranks
from tests.distributed.support import CLIP, assert_whole_close, fit, line, make_model, sharded, spread
from tests.support import make_params, train
from tests.table import MODERN

OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}
PARTS = ("model", "optimizer")


@pytest.mark.parametrize("case", MODERN, ids=str)
@on_ranks(2)
def test_uneven_shards_match_one_process_through_a_resume(case):
    """The shards are 4 and 3 rows or columns, and in the last tensor one rank has nothing."""
    theirs = make_params(dtype=torch.float64, shapes=[(7, 7), (7, 7), (9, 3, 3), (1, 1)])
    layouts = [[Shard(0)], [Shard(1)], [Shard(0)], [Shard(0)]]
    ours = [torch.nn.Parameter(spread(param, line(), layout)) for param, layout in zip(theirs, layouts, strict=True)]
    optimizer, twin = case.ours(ours, **OPTIONS), case.ours(theirs, **OPTIONS)
    for step in range(5):
        train(twin, [step])
        for param, other, layout in zip(ours, theirs, layouts, strict=True):
            param.grad = spread(other.grad, line(), layout)
        optimizer.step()
        if step == 2:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), case.ours(ours)
            optimizer.load_state_dict(saved)
    for each in (optimizer, twin):
        getattr(each, "eval", int)()
    assert_whole_close(ours, theirs, atol=1e-9)


@on_ranks(2)
def test_muon_trains_a_fully_sharded_model():
    model, expected = sharded(make_model().double()), make_model().double()
    fit(model, steepest.Muon(model, lr=0.02, max_grad_norm=CLIP), range(4))
    fit(expected, steepest.Muon(expected, lr=0.02, max_grad_norm=CLIP), range(4), (0, 1))
    assert_whole_close(model.parameters(), expected.parameters(), atol=1e-9)


@on_ranks(2)
def test_the_pretraining_recipe_trains_a_fully_sharded_transformer():
    """The shards cut through the keys of the fused attention, which the recipe orthogonalises alone."""
    torch.manual_seed(0)
    expected, tokens = Transformer(11, 6, 12, 2).double(), torch.randint(11, (4, 2, 4, 7))
    model = sharded(copy.deepcopy(expected))
    for each, ranks in (model, [dist.get_rank()]), (expected, [0, 1]):
        optimizer, scheduler = steepest.recipes.pretraining_optimizer(each, 0.02, 4, max_grad_norm=CLIP)
        for batch in tokens[:, ranks].flatten(1, 2):
            torch.nn.functional.cross_entropy(each(batch[:, :-1]).mT, batch[:, 1:]).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert_whole_close(model.parameters(), expected.parameters(), atol=1e-8)


@pytest.mark.slow
@on_ranks(2)
def test_a_distributed_checkpoint_with_8_bit_state_resumes_exactly(tmp_path):
    for case in MODERN:
        models = [sharded(make_model(seed)) for seed in range(2)]
        saving, loading = ((model, case.ours(model, lr=0.01, state_dtype=torch.int8, **OPTIONS)) for model in models)
        fit(*saving, range(2))
        dcp.save(dict(zip(PARTS, get_state_dict(*saving), strict=True)), checkpoint_id=tmp_path / case.name)
        state = dict(zip(PARTS, get_state_dict(*loading), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / case.name)
        set_state_dict(*loading, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for run in (saving, loading):
            fit(*run, range(2, 4))
        assert_whole_close(*(model.parameters() for model in models), atol=0)
