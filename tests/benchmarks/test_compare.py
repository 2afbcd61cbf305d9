import json
import math

import pytest
import torch

from benchmarks import compare
from benchmarks.compare import BASELINE, Run

TEXT = "the quick brown fox jumps over the lazy dog. " * 40


@pytest.fixture(autouse=True)
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def command(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = "--steps 10 --width 8 --batch 4 --context 4 --seeds 2 --finalists 1 --jobs 1 --optimizers AdamW"
    files = ["--results", str(tmp_path / "runs.json"), "--plot", str(tmp_path / "plot.png")]
    return [str(tmp_path / "text.txt"), *files, *sizes.split()]


def rows(table):
    return {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in table.splitlines()[2:])}


def test_a_tiny_comparison_finds_our_adamw_level_with_torchs_and_resumes(command, tmp_path, capsys, monkeypatch):
    compare.main(command)
    report = capsys.readouterr().out
    sweep, race = map(rows, report.split("\n\n"))
    assert list(sweep) == list(race) == [BASELINE, "AdamW"]
    assert sweep["AdamW"][:2] == sweep[BASELINE][:2]  # the same rates, and the same best
    assert float(sweep["AdamW"][2]) == pytest.approx(float(sweep[BASELINE][2]), abs=2e-3)
    assert float(sweep["AdamW"][2]) < 0.9 * math.log(len(set(TEXT)))
    assert (race[BASELINE][0], race[BASELINE][-1]) == ("10", "100%")
    assert len(set(race[BASELINE][1].split(", "))) == 2  # a loss for each seed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(compare, "Training")
    monkeypatch.setattr(compare, "plot", lambda *_: None)
    compare.main(command)
    assert capsys.readouterr().out == report


@pytest.mark.parametrize("name", compare.FIRST_RATES)
def test_every_optimizer_lowers_the_held_out_loss(name):
    result = compare.train(compare.Setup(TEXT, 6, 8, 4, 4), Run(name, compare.FIRST_RATES[name], 6))
    (first, before), *_, (last, after) = result["curve"]
    assert (first, last) == (1, 6)
    assert after < before


def test_the_searches_find_a_known_rate_and_share(tmp_path, monkeypatch):
    def train(setup, run):  # the best rate is 0.128, and Muon needs 38% of the steps
        steps = run.steps / 0.38 if run.name == "Muon" else run.steps
        return {"curve": [[run.steps, abs(math.log2(run.rate / 0.128)) + 100 / steps + (run.name == "LAMB")]]}

    monkeypatch.setattr(compare, "train", train)
    results = compare.Results(compare.Setup(TEXT, 100, 8, 4, 4), tmp_path / "runs.json", jobs=1)
    sweeps = compare.sweep(results, [BASELINE, "Muon", "LAMB"])
    assert [tried[-1].rate for tried in sweeps.values()] == [0.256] * 3
    baseline, *others = (min(tried, key=results.loss) for tried in sweeps.values())
    shortest = compare.shorten(results, others, baseline, seeds=2)
    assert shortest == [Run("Muon", 0.128, 40), Run("LAMB", 0.128, 100)]
    times = {BASELINE: 0.02, "Muon": 0.03, "LAMB": 0.01}
    race = rows(compare.race_table(results, baseline, shortest, times, seeds=2))
    assert [cells[-1] for cells in race.values()] == ["100%", "60%", "not reached"]


def test_interleaved_times_leave_out_the_first_step(monkeypatch):
    seconds = iter([9, 9, 1, 2, 3, 4])
    monkeypatch.setattr(compare.Training, "step", lambda self: next(seconds))
    runs = [Run(BASELINE, 0.1, 3), Run("Lion", 0.1, 3)]
    assert compare.interleaved_step_times(compare.Setup(TEXT, 3, 8, 4, 4), runs) == {BASELINE: 2, "Lion": 3}


def test_results_of_another_setup_are_refused(command, tmp_path, capsys):
    (tmp_path / "runs.json").write_text(json.dumps({"setup": {"steps": 11}, "runs": {}}))
    with pytest.raises(SystemExit):
        compare.main(command)
    assert "another text or other sizes" in capsys.readouterr().err
