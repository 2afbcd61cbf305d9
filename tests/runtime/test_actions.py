"""A step is a list of actions that is made once, and the code behind it is shared and freed."""

import dataclasses
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch

import steepest
from steepest.backends.llvm import launcher
from steepest.rules import fields
from steepest.runtime import actions
from tests.compact import assert_identical, snapshot
from tests.support import BACKENDS, make_params, train


def python_calls(work):
    calls, before = [], sys.getprofile()
    sys.setprofile(lambda _, event, __: event == "call" and calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(before)
    return len(calls)


@pytest.mark.parametrize(("name", "most"), [("AdamW", 25), ("Prodigy", 170), ("Muon", 420)])
def test_a_steady_step_makes_few_python_calls(name, most):
    train(optimizer := getattr(steepest, name)(make_params(shapes=[(8, 8)] * 12)), range(2))
    assert python_calls(optimizer.step) <= most


def test_a_rowwise_step_makes_few_python_calls_and_other_numbers_of_rows_need_few_lists():
    (table,) = make_params(shapes=[(1000, 8)])
    optimizer = steepest.Adagrad([table], rowwise=True)
    with mock.patch.object(actions.Actions, "__init__", autospec=True, side_effect=actions.Actions.__init__) as made:
        for count in range(225, 257):
            table.grad = torch.nn.functional.pad(torch.ones(count, 8), (0, 0, 0, 1000 - count)).to_sparse(1)
            optimizer.step()
    assert made.call_count == 1
    assert python_calls(optimizer.step) <= 100


def rule_with(factor):
    @dataclasses.dataclass(frozen=True)
    class Scaled(steepest.Rule):
        function: object

        def update(self, param, grad, state, step):
            return param - self.function(grad), {}

    return Scaled(lambda grad: factor * grad)


def test_equal_rules_share_their_machine_code_and_code_that_is_unused_is_freed():
    def stepped(factor):
        optimizer = steepest.Optimizer([param := torch.zeros(2)], rule_with(factor))
        param.grad = torch.ones(2)
        optimizer.step()
        assert param.tolist() == [-factor] * 2
        return optimizer

    before, kept = set(launcher._compiled.values()), stepped(-77.5)
    first = weakref.ref(stepped(77.5)._stepper.algorithm.rule)
    own = weakref.WeakSet(set(launcher._compiled.values()) - before)
    with mock.patch.object(launcher, "MachineCode", side_effect=AssertionError):
        stepped(77.5)
    assert len(own) == 2
    for _ in range(fields.KEPT + 1):
        stepped(1.0)
    gc.collect()
    assert (len(own), first()) == (1, None)
    kept.step()
    assert kept.param_groups[0]["params"][0].tolist() == [155] * 2


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each.name == "triton"], ids=str)
@pytest.mark.parametrize("is_launched", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
def test_ctrl_c_just_before_or_after_a_launch_that_stores_takes_the_step_once(name, is_launched, backend):
    from steepest.backends.triton.launcher import Launcher

    ours, expected = (getattr(steepest, name)(make_params(backend.device), backend="triton") for _ in range(2))
    train(expected, range(2))
    train(ours, [0])
    original, interrupts = Launcher._launch, [KeyboardInterrupt]

    def launch(self, calls, *args):
        is_last = interrupts and self._begun[2] == len(self._batches[0].launches)
        original(self, calls[:-1] if is_last and not is_launched else calls, *args)
        if is_last:
            raise interrupts.pop()

    with mock.patch.object(Launcher, "_launch", launch), pytest.raises(KeyboardInterrupt):
        train(ours, [1])
    assert_identical(snapshot(ours), snapshot(expected))
