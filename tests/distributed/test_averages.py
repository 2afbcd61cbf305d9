"""Averages under FSDP, whose root keeps its gathered weights after a forward pass without a backward pass."""

import contextlib
import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import steepest
from steepest.integrations.dcp import LoadPlanner
from tests.distributed import saving
from tests.distributed.pool import on_ranks
from tests.distributed.support import assert_whole_close, fit, make_model, sharded

WRAPPERS = {
    "FSDP2": sharded,
    "FSDP1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "FSDP1 with the original parameters": lambda model: FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=True
    ),
}


@contextlib.contextmanager
def evaluating(optimizer):
    if hasattr(optimizer, "eval"):
        optimizer.eval()
        yield
        optimizer.train()
    else:
        with optimizer.ema_weights():
            yield


def observed(model, name, part):
    optimizer = getattr(steepest, name)(model, lr=0.05, ema_decay=0.9 if name == "AdamW" else None)
    inputs, seen = torch.ones(2, make_model()[0].in_features), []
    for steps in range(3), range(3, 5):
        fit(model, optimizer, steps, part)
        with torch.no_grad():
            seen.append(model(inputs))
            with evaluating(optimizer):
                seen.append(model(inputs))
            seen.append(model(inputs))
            if name == "AdamW":
                seen += copy.deepcopy(optimizer.ema_state_dict(model)).values()
    return seen


@pytest.mark.parametrize("name", ["AdamW", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_outputs_and_exports_are_those_without_sharding(wrapper, name):
    found, expected = observed(WRAPPERS[wrapper](make_model()), name, None), observed(make_model(), name, (0, 1))
    assert_whole_close(found, expected, atol=1e-4)


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@on_ranks(2)
def test_a_distributed_checkpoint_from_inside_the_block_resumes_exactly_or_is_refused(flat, tmp_path):
    first, second = saving.start(), saving.start(seed=1)
    saving.go(*first, range(3))
    for group in first[1].param_groups:
        group["ema_decay"] = 0.75
    with first[1].ema_weights():
        dcp.save(saving.state_of(*first, flat), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"saved inside ema_weights.*LoadPlanner"):
        saving.load(*second, tmp_path, flat)
    saving.load(*second, tmp_path, flat, planner=LoadPlanner)
    for run in first, second:
        saving.go(*run, range(3, 5))
    assert_close(saving.results(*second), saving.results(*first), rtol=0, atol=0)
