"""The files in tests/released were saved by the release of format 1. Never write them again."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import steepest
from steepest import functional, rules
from tests.compact import assert_identical, snapshot
from tests.support import train
from tests.table import TABLE

RELEASED = Path(__file__).parents[1] / "released"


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


@pytest.mark.parametrize("name", TABLE)
def test_a_new_pickle_names_only_public_classes(name):
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 2))
    train(optimizer := getattr(steepest, name)(model, ema_decay=0.9), [0])
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    state = functional.init(rules.Adam(), torch.ones(2))
    twin, _ = Recording(io.BytesIO(pickle.dumps([optimizer, state]))).load()
    assert {module for module in named if "steepest" in module} == {"steepest", "steepest.rules", "steepest.functional"}
    for each in optimizer, twin:
        train(each, [1])
    assert_identical(snapshot(twin), snapshot(optimizer))
