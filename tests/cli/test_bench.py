import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import steepest
from steepest.cli import baselines, bench, cases
from steepest.cli.arguments import main
from tests.table import TABLE

CPU = torch.device("cpu")
CASES = cases.for_device(CPU)
TINY = {"width": 4, "depth": 1, "rounds": 2}
WEIGHTS = 12 * 4 * 4 + 13 * 4  # of a transformer block


@pytest.fixture
def _tiny_cases(monkeypatch):
    tiny = [dataclasses.replace(case, model=dataclasses.replace(case.model, **TINY)) for case in CASES]
    monkeypatch.setattr(cases, "for_device", lambda device: tiny)


@pytest.mark.usefixtures("_tiny_cases")
def test_json_has_every_optimizer_and_the_bytes_that_it_moves(capsys):
    assert main(["bench", "--json"]) == 0
    results = {result["label"]: result for result in json.loads(capsys.readouterr().out)["results"]}
    assert (TABLE.keys() & set(dir(torch.optim))) - {"SparseAdam"} < results.keys()
    assert results.pop("Muon")["parameters"] == 12 * 4 * 4
    assert {result["parameters"] for result in results.values()} == {WEIGHTS}
    passes = {"SGD": 5, "AdamW": 7, "AdamW, clipped": 8, "AdamW, clipped, EMA": 10, "AdamW, bfloat16": 3.5}
    assert {label: results[label]["bytes_moved"] / (4 * WEIGHTS) for label in passes} == passes
    assert all(0 < result["torch_fastest_ms"] <= result["torch_default_ms"] for result in results.values())


@pytest.mark.usefixtures("_tiny_cases")
def test_the_table_has_a_row_of_figures_for_each_case(capsys):
    assert main(["bench"]) == 0
    heading, table, _ = capsys.readouterr().out.split("\n\n")
    assert f"{WEIGHTS} parameters in 16 tensors" in heading
    rows = table.splitlines()[2:]
    assert [row.split("  ")[0] for row in rows] == [case.label for case in CASES]
    assert all(row.count("x)") == 2 and "%" in row for row in rows)


def test_speedups_are_paired_by_round():
    times = {"steepest": [1, 2, 4], "default": [3, 20, 12], "fused": [2, 10, 8], "copy": [1, 1, 1]}
    result = bench.summarise(CASES[0], times, moved=10**9)
    assert (result.speedup_over_default, result.speedup_over_fastest) == (3, 2)
    assert (result.steepest_ms, result.torch_default_ms, result.torch_fastest_ms) == (2000, 12000, 8000)
    assert (result.torch_fastest, result.steepest_gb_per_s, result.copy_gb_per_s) == ("fused", 0.5, 1)
    assert (result.share_of_copy, result.bitsandbytes_ms) == (0.5, None)


@pytest.mark.usefixtures("_tiny_cases")
def test_bitsandbytes_is_timed_beside_int8_state_and_never_taken_for_torch(capsys, monkeypatch):
    monkeypatch.setattr(baselines, "bitsandbytes", lambda: SimpleNamespace(AdamW8bit=torch.optim.SGD))
    assert main(["bench", "--json"]) == 0
    for result in json.loads(capsys.readouterr().out)["results"]:
        assert (result["bitsandbytes_ms"] is not None) == ("int8" in result["label"])
        assert result["torch_fastest"] != "bitsandbytes"


def test_the_default_is_fastest_where_no_flag_helps():
    times = {"steepest": [1], "default": [2], "foreach": [3], "copy": [1]}
    assert bench.summarise(CASES[0], times, moved=8).torch_fastest == "default"


def test_torch_is_fused_where_it_has_a_kernel():
    assert [baselines.fast_path(name, CPU) for name in ("AdamW", "Rprop")] == ["fused", "foreach"]


def test_the_baseline_clips_steps_and_averages():
    param = torch.nn.Parameter(torch.zeros(2))
    step = baselines.TorchStep("SGD", [param], lr=1.0, max_grad_norm=1.0, ema_decay=0.9)
    param.grad = torch.tensor([3.0, 4.0])
    step()
    torch.testing.assert_close(param.detach(), torch.tensor([-0.6, -0.8]))
    torch.testing.assert_close(step.average, [torch.tensor([-0.06, -0.08])])


def test_the_loop_rows_change_the_rate_and_the_set_of_gradients():
    def seen_in(case):
        seen = []

        def note(optimizer, *_):
            if isinstance(optimizer, steepest.AdamW):
                (group,) = optimizer.param_groups
                seen.append((group["lr"], tuple(param.grad is None for param in group["params"])))

        with register_optimizer_step_pre_hook(note):
            bench.measure(dataclasses.replace(case, model=dataclasses.replace(case.model, **TINY)), CPU)
        return [len(set(column)) for column in zip(*seen, strict=True)]

    assert [seen_in(case) for case in CASES[-3:]] == [[1, 1], [3, 1], [1, 3]]
