import copy

import pytest
import torch

from examples import maml


def test_the_example_runs_to_its_plot(tmp_path):
    errors = maml.main(["--steps", "20", "--test-tasks", "10", "--plot", str(tmp_path / "plot.png")])
    assert errors[10] < errors[0]
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.slow
def test_a_short_run_learns_to_adapt(tmp_path):
    errors = maml.main(["--steps", "1000", "--test-tasks", "100", "--plot", str(tmp_path / "plot.png")])
    assert errors[1] < 2.2  # no one curve for all tasks gets much under 3
    assert errors[10] < errors[1] < errors[0]
    assert (tmp_path / "plot.png").stat().st_size


def test_the_ways_that_are_compared_take_the_same_steps(float64_default):
    first = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    ours, torchs, looped = models = [copy.deepcopy(first) for _ in range(3)]
    steps = maml.make_meta(ours, False).step, maml.make_meta(torchs, True).step, maml.loop_over_tasks(looped)
    for episode in [maml.episode() for _ in range(3)]:
        for step in steps:
            step(*episode)
    for model in models[:2]:
        torch.testing.assert_close(model.state_dict(), looped.state_dict())
    maml.compare(first, rounds=1, burst=1)
