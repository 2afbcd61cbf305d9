"""The trial steps of the GPU kernels, and the way back to the torch back end."""

import sys

import pytest
import torch

import steepest
from steepest.backends.triton import emit, sparse, sums
from steepest.runtime import probe, routing
from tests.support import TRITON_DEVICE, make_params, train

pytest.importorskip("triton")


@pytest.fixture
def problem():
    """The trial step's finding, never from the cache."""
    return lambda: probe.triton_problem.__wrapped__(TRITON_DEVICE)


def test_the_trial_step_passes(problem):
    assert problem() is None


def test_the_trial_step_catches_a_wrong_kernel(problem, monkeypatch):
    wrong = lambda pass_: emit.body(pass_).replace("sqrt_rn", "tl.abs")  # noqa: E731
    monkeypatch.setattr("steepest.backends.triton.launcher._body", wrong)
    assert "disagreed" in problem()


BFLOAT16 = torch.bfloat16, torch.bfloat16


@pytest.mark.parametrize(
    ("storage", "right", "wrong"),
    [
        (probe.Storage(*BFLOAT16), "<< 16", "<< 15"),
        (probe.Storage(torch.float16, torch.float16), ".to(tl.float16)", ".to(tl.float16) * 2"),
        (probe.Storage(*BFLOAT16, torch.float32, "compensated"), ".to(tl.int16)", ".to(tl.int16) * 0"),
        (probe.Storage(state=torch.int8), "tl.max(", "tl.min("),
        (probe.Storage(*BFLOAT16, torch.int4), "_high << 4", "_high << 3"),
        (probe.Storage(grad=torch.int8), "start // 256", "0"),
    ],
    ids=["bfloat16", "float16", "compensated", "int8", "int4", "int8-gradients"],
)
@pytest.mark.slow
def test_the_trial_of_each_format_passes_and_catches_a_fault_that_only_it_has(storage, right, wrong, monkeypatch):
    assert probe.triton_problem.__wrapped__(TRITON_DEVICE, storage) is None
    monkeypatch.setattr("steepest.backends.triton.launcher._body", lambda x: emit.body(x).replace(right, wrong))
    assert probe.triton_problem.__wrapped__(TRITON_DEVICE) is None
    assert "disagreed" in probe.triton_problem.__wrapped__(TRITON_DEVICE, storage)


def test_a_parameter_is_routed_by_the_trial_of_its_own_format(monkeypatch):
    monkeypatch.setattr(routing, "_device_problem", lambda _, storage: storage.state and f"of {storage}")
    params = make_params(dtype=torch.bfloat16)
    optimizer = steepest.AdamW([{"params": params[:1], "state_dtype": "int8"}, {"params": params[1:]}])
    with pytest.warns(UserWarning, match="param=torch.bfloat16.*state=torch.int8"):
        train(optimizer, [0])
    assert [optimizer._stepper.routes()[param].backend for param in params] == ["torch", "llvm"]


def test_the_trial_of_reductions_passes_and_catches_a_wrong_kernel(monkeypatch):
    assert probe.reductions_problem.__wrapped__(TRITON_DEVICE) is None
    wrong = lambda *key: sums.along_axis(*key).replace("tl.max(", "tl.min(")  # noqa: E731
    monkeypatch.setattr("steepest.backends.triton.launcher._along_axis", wrong)
    assert "disagreed" in probe.reductions_problem.__wrapped__(TRITON_DEVICE)


def test_the_trial_of_lookups_passes_and_catches_a_wrong_kernel(monkeypatch):
    assert probe.sparse_rows_problem.__wrapped__(TRITON_DEVICE) is None
    wrong = lambda pass_: sparse.step(pass_).replace("total +=", "total =")  # noqa: E731
    monkeypatch.setattr("steepest.backends.triton.sparse_launcher._step", wrong)
    assert "disagreed" in probe.sparse_rows_problem.__wrapped__(TRITON_DEVICE)


def test_the_trial_step_names_what_is_missing(problem, monkeypatch):
    monkeypatch.setitem(sys.modules, "steepest.backends.triton.launcher", None)
    assert "ModuleNotFoundError" in problem()


def test_asking_for_triton_where_it_cannot_run_is_an_error():
    with pytest.raises(ValueError, match=r"backend='triton' runs on CUDA.*meta"):
        routing.check_backend("triton", torch.device("meta"))
