"""`python -m steepest check`."""

import functools

import pytest
import torch

from steepest.backends.llvm import arithmetic, launcher
from steepest.cli import check
from steepest.cli.arguments import main
from steepest.optim.registry import OPTIMIZERS
from steepest.runtime import probe, routing


def test_every_optimizer_and_format_agrees_here(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert torch.__version__ in lines[0]
    rows = [line.split() for line in lines[5:-2]]
    assert {row[0].rstrip(",") for row in rows} >= {*OPTIMIZERS, "bfloat16", "float16", "int8", "int4", "sparse"}
    assert {(row[-3], row[-1]) for row in rows} == {("llvm", "ok")}
    assert lines[-1] == f"All {len(rows)} agree."


@pytest.fixture
def two_cases(monkeypatch):
    cases = [case for case in check._cases(torch.device("cpu")) if case.label in ("SGD", "int4 state")]
    monkeypatch.setattr(check, "_cases", lambda device: cases)
    monkeypatch.setattr(launcher, "_step_kernels", functools.cache(launcher._step_kernels.__wrapped__))


@pytest.mark.usefixtures("two_cases")
def test_a_wrong_kernel_is_named_and_the_status_is_1(capsys, monkeypatch):
    monkeypatch.setitem(arithmetic._ON_INTEGERS, "shr", "shl")
    assert main(["check"]) == 1
    assert capsys.readouterr().out.endswith("1 of 2 FAILED: int4 state\n")


@pytest.mark.usefixtures("two_cases")
def test_a_case_that_raises_is_named_too(capsys, monkeypatch):
    monkeypatch.delitem(arithmetic._CONVERSIONS, "to_float")
    assert main(["check"]) == 1
    assert "FAILED: KeyError" in capsys.readouterr().out


@pytest.mark.usefixtures("two_cases")
@pytest.mark.parametrize(("reason", "status"), [("there is no C compiler", 0), (probe.DISAGREED, 1)])
def test_the_way_back_to_the_torch_back_end_is_reported_and_hides_no_mismatch(capsys, monkeypatch, reason, status):
    monkeypatch.setattr(routing, "_device_problem", lambda *_: reason)
    monkeypatch.setattr("steepest.guard.cached_checks.under", lambda *_: {})
    assert main(["check"]) == status
    assert f"not fused, because {reason}" in capsys.readouterr().out


def test_a_device_that_is_not_there_gets_one_line(capsys):
    assert main(["check", "--device", "cuda:99"]) == 2
    assert "cannot use the device" in capsys.readouterr().err
