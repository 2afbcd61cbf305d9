"""What format 1 saved goes on as it would have, whatever the defaults are today."""

import functools
import io
import lzma
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close

from steepest.integrations.dcp import LoadPlanner
from tests.released import runs
from tests.support import through_file

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint splits", "ignore:torch.distributed is disabled")


@functools.cache
def recorded():
    return torch.load(
        io.BytesIO(lzma.decompress(Path(runs.__file__).with_suffix(".xz").read_bytes())), weights_only=False
    )


def loaded(name, states):
    run = runs.start(name)
    for part, state in zip(run, states, strict=True):
        part.load_state_dict(state)
    return run


def assert_goes_on(name, run, steps=range(3, 6)):
    tolerance = 0.01 if name == "an undeclared slot" else 1e-10  # whose codes are now others, beside steps of 0.3
    assert_close(runs.go(*run, steps), recorded()[name][-1], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_and_then_one_that_was_saved_from_it(name):
    runs.go(*(run := loaded(name, torch.load(io.BytesIO(recorded()[name][0])))), [3])
    assert_goes_on(name, loaded(name, through_file([part.state_dict() for part in run])), [4, 5])


def test_other_groups_are_announced():
    with pytest.warns(UserWarning, match="splits the model between its groups.*It has \\d groups, not 1\\d"):
        loaded("param_groups", torch.load(io.BytesIO(recorded()["param_groups"][0])))


@pytest.mark.parametrize("name", runs.PICKLED)
def test_a_pickle(name):
    assert_goes_on(name, torch.load(io.BytesIO(recorded()[name][1]), weights_only=False))


@pytest.mark.parametrize("name", runs.DISTRIBUTED)
def test_a_distributed_checkpoint(name, tmp_path):
    """Only Muon's groups have other keys today, for which torch's planner does not do."""
    states, _, files, _ = recorded()[name]
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    (model, optimizer, scheduler), (weights, _, schedule) = runs.start(name), torch.load(io.BytesIO(states))
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(
        state, checkpoint_id=tmp_path, planner=LoadPlanner() if name == "Muon" or torch.__version__ < "2.10" else None
    )
    set_optimizer_state_dict(model, optimizer, state)
    model.load_state_dict(weights), scheduler.load_state_dict(schedule)
    assert_goes_on(name, (model, optimizer, scheduler))
