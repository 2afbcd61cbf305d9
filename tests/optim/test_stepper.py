"""When plans are made, and when they are used again."""

from unittest import mock

import torch

from steepest.optim import stepper
from tests.support import Case, make_params, set_grads


def test_parameters_that_take_turns_keep_their_plans_and_follow_a_schedule(backend):
    case, params, expected = Case("AdamW", {}), make_params(backend.device), make_params()
    sides = [(case.ours(params, backend=backend.name), params), (case.torchs(expected), expected)]

    def take_turns(steps):
        for step in steps:
            for optimizer, own in sides:
                optimizer.zero_grad()
                set_grads([own[step % 2]], step)
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
                optimizer.step()

    take_turns(range(4))
    with mock.patch.object(stepper, "Plan", side_effect=AssertionError("a new plan")):
        take_turns(range(4, 10))
    torch.testing.assert_close(params, expected, check_device=False)
