import json
import math

import pytest

from benchmarks import compare, runs
from benchmarks.contenders import STARTS, Setting
from benchmarks.runs import BASELINE, Run

pytestmark = pytest.mark.usefixtures("threads_restored")
TEXT = "the quick brown fox jumps over the lazy dog. " * 40


@pytest.fixture
def command(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = "--steps 10 --width 8 --batch 4 --context 4 --trials 2 --seeds 2 --jobs 1 --optimizers Muon"
    files = ["--results", str(tmp_path / "runs.json"), "--plot", str(tmp_path / "plot.png")]
    return [str(tmp_path / "text.txt"), *files, *sizes.split()]


def rows(table):
    return {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in table.splitlines()[2:])}


def test_a_tiny_comparison_reports_other_seeds_than_it_tuned_on_and_resumes(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(runs, "interleaved_step_times", lambda _, timed: {run.name: 0.5 for run in timed})
    compare.main(command)
    report = capsys.readouterr().out
    tuned = rows(report)
    assert list(tuned) == [BASELINE, "Muon"]
    assert float(tuned["Muon"][4]) < math.log(len(set(TEXT)))
    setup, setting = runs.Setup(TEXT, 10, 8, 4, 4), Setting(*map(float, tuned[BASELINE][:3]))
    losses = [runs.train(setup, Run(BASELINE, setting, 10, seed))[-1][1] for seed in (1, 2)]
    assert tuned[BASELINE][3] == f"{losses[0]:.3f}, {losses[1]:.3f}"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(runs, "Training")
    monkeypatch.setattr(runs, "plot", lambda *_: None)
    compare.main(command)
    assert capsys.readouterr().out == report


@pytest.mark.parametrize("name", STARTS)
@pytest.mark.slow
def test_every_optimizer_lowers_the_held_out_loss_and_obeys_each_setting(name):
    setup, start = runs.Setup(TEXT, 6, 8, 4, 4), STARTS[name]
    (first, before), *_, (last, after) = runs.train(setup, Run(name, start, 6, seed=1))
    assert (first, last) == (1, 6)
    assert after < before
    for change in {"rate": 2 * start.rate}, {"momentum": 0.5}, {"decay": 3.0}:
        assert runs.train(setup, Run(name, start._replace(**change), 6, seed=1))[-1][1] != after, change


def test_the_search_gives_each_as_many_trials_and_finds_a_known_setting(tmp_path, monkeypatch):
    def train(setup, run):
        tried.append(run.name)
        rate, momentum, decay = run.setting
        return [[run.steps, abs(math.log2(rate / 0.064)) + abs(momentum - 0.7) + abs(decay - 0.3)]]

    tried = []
    monkeypatch.setattr(runs, "train", train)
    results = runs.Results(runs.Setup(TEXT, 100, 8, 4, 4), tmp_path / "runs.json", jobs=1)
    baseline, muon = compare.tune(results, [BASELINE, "Muon"], trials=16)
    assert tried.count(BASELINE) == tried.count("Muon") == 16
    assert baseline.setting == muon.setting == (0.064, 0.7, 0.3)


def test_interleaved_times_leave_out_the_first_step(monkeypatch):
    seconds = iter([9, 9, 1, 2, 3, 4])
    monkeypatch.setattr(runs.Training, "step", lambda self: next(seconds))
    timed = [Run(name, STARTS[name], 3) for name in (BASELINE, "Lion")]
    assert runs.interleaved_step_times(runs.Setup(TEXT, 3, 8, 4, 4), timed) == {BASELINE: 2, "Lion": 3}


def test_results_of_another_setup_are_refused(command, tmp_path, capsys):
    (tmp_path / "runs.json").write_text(json.dumps({"setup": {"steps": 11}, "runs": {}}))
    with pytest.raises(SystemExit):
        compare.main(command)
    assert "another text or other sizes" in capsys.readouterr().err
