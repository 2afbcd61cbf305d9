"""A checkpoint of `Muon(model)` keeps the split that it was made with.

The release of format 1 saved tests/released/muon.pt after three steps of `start`, and added its weights after six.
"""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import steepest
from tests.support import set_grads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RELEASED = Path(__file__).parent.parent / "released" / "muon.pt"
TOLD = "The checkpoint splits the model between Muon and AdamW.* for "


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.experts = nn.LayerNorm(4), nn.Parameter(torch.randn(2, 6, 4))
        self.weight, self.out = nn.Parameter(torch.randn(2, 4, 6)), nn.Linear(4, 4)


class Model(nn.Module):
    """That release took the head for hidden, the last matrix for the head, and no stack for a stack."""

    def __init__(self):
        super().__init__()
        self.pos_embed, self.head = nn.Parameter(torch.randn(1, 3, 4)), nn.Linear(4, 7)
        self.blocks = nn.ModuleList([Block(), Block()])


def start(read=lambda model: model):
    model = Model().double()
    optimizer = steepest.Muon(read(model), lr=0.1, adamw_lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def go(model, optimizer, scheduler, steps):
    for step in steps:
        set_grads(model.parameters(), step)
        optimizer.step()
        scheduler.step()


def load(run, states):
    for part, state in zip(run, states, strict=True):
        part.load_state_dict(state)


def test_a_released_checkpoint_resumes_exactly_and_the_user_is_told():
    saved, run = torch.load(RELEASED), start()
    for states, steps in (saved["states"], [3]), (None, [4, 5]):  # and so does one that was saved from it
        states, run = states or [part.state_dict() for part in run], start()
        with pytest.warns(UserWarning, match=TOLD):
            load(run, states)
        go(*run, steps)
    torch.testing.assert_close(run[0].state_dict(), saved["weights"], rtol=1e-10, atol=1e-10)


def test_a_released_distributed_checkpoint_resumes_through_one_file(tmp_path):
    saved, old, new = torch.load(RELEASED), start(), start()
    with pytest.warns(UserWarning, match=TOLD):
        load(old, saved["states"])
    dcp.save(get_optimizer_state_dict(*old[:2]), checkpoint_id=tmp_path / "run")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(get_optimizer_state_dict(*start()[:2]), checkpoint_id=tmp_path / "run")
    dcp_to_torch_save(tmp_path / "run", tmp_path / "whole.pt")
    with pytest.warns(UserWarning, match=TOLD):
        load(new, [saved["states"][0], torch.load(tmp_path / "whole.pt"), saved["states"][2]])
    go(*new, range(3, 6))
    torch.testing.assert_close(new[0].state_dict(), saved["weights"], rtol=1e-10, atol=1e-10)


@pytest.mark.filterwarnings(f"ignore:{TOLD}")
def test_a_checkpoint_that_is_refused_leaves_the_split_alone():
    saved, (_, optimizer, _) = torch.load(RELEASED)["states"][1], start()
    before = optimizer.state_dict()
    saved["state"][0]["momentum_buffer"] = torch.zeros(2)
    with pytest.raises(ValueError, match="momentum_buffer"):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == before


@pytest.mark.parametrize("distributed", [False, True])
def test_todays_checkpoint_resumes_without_a_word(distributed, tmp_path):
    first, second = (start(lambda model: steepest.roles(model, {"*.out.weight": {"split": 2}})) for _ in range(2))
    go(*first, range(3))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", TOLD)
        load(second[::2], [part.state_dict() for part in first[::2]])
        if distributed:
            dcp.save(get_optimizer_state_dict(*first[:2]), checkpoint_id=tmp_path)
            dcp.load(state := get_optimizer_state_dict(*second[:2]), checkpoint_id=tmp_path)
            set_optimizer_state_dict(*second[:2], state)
        else:
            second[1].load_state_dict(first[1].state_dict())
    for run in first, second:
        go(*run, range(3, 6))
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_a_checkpoint_with_other_overrides_brings_its_groups():
    first = start(lambda model: steepest.roles(model, {"*.out.weight": {"split": 2}}))
    go(*first, [0])
    optimizer = start()[1]
    with pytest.warns(UserWarning, match="It has 3 groups, not 2: make a scheduler after loading"):
        optimizer.load_state_dict(first[1].state_dict())
    assert [group.get("split") for group in optimizer.param_groups] == [None, None, 2]
