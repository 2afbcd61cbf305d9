"""A step under the capture of a CUDA graph, which is feigned."""

import contextlib
import gc
import weakref

import pytest
import torch

import steepest
from steepest.runtime import plan, probe
from tests.support import TRITON_DEVICE, assert_same, make_params, train

pytest.importorskip("triton")


def test_under_a_capture_the_tables_travel_as_arguments_to_the_same_step(monkeypatch):
    sides = [make_params(TRITON_DEVICE, shapes=[(4, 4)] * 14) for _ in range(2)]
    captured, ordinary = (steepest.Muon(params, backend="triton") for params in sides)
    train(ordinary, range(2))
    train(captured, [0])
    monkeypatch.setattr("steepest.backends.triton.launcher.is_capturing", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    train(captured, [1])
    assert_same(*sides)


@pytest.fixture
def capturing(monkeypatch):
    """A block in which every device is taken to be under a capture."""

    @contextlib.contextmanager
    def block():
        with monkeypatch.context() as patch:
            for module in ("tensors.devices", "backends.triton.launcher", "runtime.plan"):
                patch.setattr(f"steepest.{module}.is_capturing", lambda device: True)
            yield

    return block


def test_what_a_captured_step_points_to_outlives_its_optimizer(capturing, monkeypatch):
    monkeypatch.setattr("steepest.runtime.plan._keep_for_capture", lambda actions, _: plan._captured.append(actions))
    optimizer = steepest.Adafactor(make_params(TRITON_DEVICE), backend="triton")
    train(optimizer, [0])
    optimizer._stepper.plan._gpu = TRITON_DEVICE
    with capturing():
        train(optimizer, [1])
    (launcher,) = optimizer._stepper.plan._steps[None]._launchers
    memory = [weakref.ref(x) for x in (*(each.memory for each in launcher._tables), *launcher._native._memory)]
    del optimizer, launcher
    gc.collect()
    assert all(each() is not None for each in memory)


def test_a_table_that_would_first_be_made_in_a_capture_is_refused(capturing):
    params = make_params(TRITON_DEVICE, shapes=[(4, 4), (4, 6)])
    optimizer = steepest.Muon(params, backend="triton")
    train(optimizer, [0])
    before = [param.detach().clone() for param in params]
    (launcher,) = optimizer._stepper.plan._steps[None]._launchers
    launcher._native._steps.clear()  # as if the batches had had no gradient yet
    with capturing(), pytest.raises(RuntimeError, match="one ordinary step"):
        train(optimizer, [1])
    assert_same(params, before)


def test_a_capture_before_the_first_step_is_refused_and_not_held_against_triton(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for trial in (probe.triton_problem, probe.reductions_problem, probe.sparse_rows_problem):
        known = trial.cache_info().currsize
        with pytest.raises(RuntimeError, match="one ordinary step"):
            trial(torch.device("cuda", 99))
        assert trial.cache_info().currsize == known
