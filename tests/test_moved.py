"""The files in tests/released were saved by the release of format 1. Never write them again."""

from pathlib import Path

import pytest
import torch

from steepest import functional, rules

RELEASED = Path(__file__).parent / "released"


def test_a_pickled_optimizer_and_rule_go_on():
    """AdamW has taken one step of 0.25 from weights of 1, with gradients of 1."""
    optimizer, rule = torch.load(RELEASED / "objects.pt", weights_only=False)
    (param,) = optimizer.param_groups[0]["params"]
    optimizer.load_state_dict(optimizer.state_dict())
    param.grad = torch.ones(2)
    optimizer.step()
    assert param.tolist() == pytest.approx([0.5, 0.5])
    assert rule == rules.Lion(lr=0.5)


def test_a_functional_state_loads_without_pickled_code():
    state = torch.load(RELEASED / "state.pt", weights_only=True)
    new, _ = functional.update(rules.Adam(lr=0.25), torch.ones(2), torch.ones(2), state)
    assert new.tolist() == pytest.approx([0.75, 0.75])
