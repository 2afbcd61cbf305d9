import functools
import re

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steepest.cli import demo
from steepest.cli.arguments import main
from steepest.cli.transformer import Transformer


@pytest.fixture(autouse=True)
def _tiny_model(monkeypatch):
    monkeypatch.setattr(demo, "Transformer", functools.partial(Transformer, width=32, depth=1))


def row(report, label):
    (line,) = (line for line in report.splitlines() if line.startswith(label))
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_both_losses_fall_and_agree_on_the_manual(capsys):
    assert main(["demo", "--steps", "20"]) == 0
    report, progress = capsys.readouterr()
    before, after = row(report, "held-out loss, before"), row(report, "held-out loss, after")
    assert before[0] == before[1]
    assert after[0] < before[0] - 0.1
    assert after[1] == pytest.approx(after[0], abs=2e-4)
    assert [0 < share < 100 for share in row(report, "optimizer's share")] == [True, True]
    assert "pydoc_data.topics" in report
    assert "torch (fused)" in report
    weights = re.search(r"transformer of ([\d,]+ parameters)", report)[1]
    assert re.search(rf"llvm: \d+ tensors, {weights}, float32 on cpu, fused", report)
    assert "/20" in progress


def test_the_shortest_file_trains_for_one_step(tmp_path, capsys):
    path = tmp_path / "book.txt"
    path.write_text("abcd\n" * 200)
    assert main(["demo", "--text", str(path), "--steps", "1"]) == 0
    report = capsys.readouterr().out
    assert "book.txt, 1,000 characters, 5 distinct" in report
    assert row(report, "optimizer step, median") == row(report, "optimizer step, first")


def test_timings_leave_out_the_step_that_compiles():
    run = demo.Run("ours", None, None, optimizer_times=[1.0, 0.001, 0.003], training_times=[2.0, 0.01, 0.03])
    assert list(run.timings().values()) == ["1000.00 ms", "2.00 ms", "20.00 ms", "10.0%"]


def test_both_optimizers_follow_a_warmup_and_a_decay(capsys):
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        assert main(["demo", "--steps", "20"]) == 0
    theirs, ours = rates[-40::2], rates[-39::2]
    assert theirs == ours
    assert ours[0] < ours[2] == demo.SETTINGS["lr"] > 20 * ours[-1]
