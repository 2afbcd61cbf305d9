import math

import pytest

from benchmarks import pretraining, runs, tuning
from benchmarks.runs import BASELINE, Run

pytestmark = pytest.mark.usefixtures("threads_restored")
TEXT = "the quick brown fox jumps over the lazy dog. " * 40


def report(tmp_path, capsys, monkeypatch, loss, *arguments):
    """The rows of the table, with `loss` in place of training."""
    monkeypatch.setattr(runs, "train", lambda _, run: [[run.steps, loss(run)]])
    monkeypatch.setattr(runs, "interleaved_step_times", lambda *_: {BASELINE: 0.02, pretraining.RECIPE: 0.024})
    monkeypatch.setattr(runs, "plot", lambda *_: None)
    (tmp_path / "text.txt").write_text(TEXT)
    pretraining.main([str(tmp_path / "text.txt"), "--results", str(tmp_path / "runs.json"), "--jobs", "1", *arguments])
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:] if line]


@pytest.mark.parametrize(("share", "steps"), [(0.01, 25), (0.41, 425), (0.6, 600), (0.74, 750), (2, 1000)])
def test_the_reported_seeds_choose_neither_learning_rates_nor_steps(share, steps, tmp_path, capsys, monkeypatch):
    def loss(run):
        best, worth = (0.002, run.steps) if run.name == BASELINE else (0.023, run.steps / share)
        return 9.0 if run.seed >= pretraining.FIRST_REPORTED_SEED else abs(math.log2(run.setting[0] / best)) + 1 / worth

    adamw, recipe, _ = report(tmp_path, capsys, monkeypatch, loss, "--width", "256")
    assert (adamw[1:3], recipe[1:3]) == (["0.002", "1000"], ["0.023", str(steps)])
    assert (recipe[4], recipe[-1]) == ("9.000", f"{1.2 * steps / 1000:.0%}")


def test_a_budget_that_falls_short_on_the_reported_seeds_is_shown_and_the_true_time_too(tmp_path, capsys, monkeypatch):
    def loss(run):
        needed = 1000 if run.name == BASELINE else 750 if run.seed >= pretraining.FIRST_REPORTED_SEED else 600
        return 2 + (needed - run.steps) / 1000

    *rows, (verdict,) = report(tmp_path, capsys, monkeypatch, loss)
    assert [row[2] for row in rows] == ["1000", "600", "700", "800"]
    assert "in 90% of its time" in verdict


def test_the_search_finds_known_effects_beside_those_of_the_seeds(tmp_path, capsys, monkeypatch):
    def loss(run):
        return run.seed + 0.03 * (run.setting.power == 1.4)

    rows = report(tmp_path, capsys, monkeypatch, loss, "--search", "300", "--choosing-seeds", "2")
    for _, axis, value, effect in rows:
        expected = 0 if axis != "power" else 0.02 if value == "1.4" else -0.01
        assert float(effect) == pytest.approx(expected, abs=0.0015)
    assert {name for name, *_ in rows} == {BASELINE, "Muon"}


def test_the_recipe_is_the_setting_that_the_search_found():
    setup = runs.Setup(TEXT, 10, pretraining.TUNED_WIDTH, 4, 4)
    exact = tuning.BEST["Muon"]._replace(hidden=0.046, embedding=0.184, embedding_decay=0.025)
    found, recipe = (runs.train(setup, Run("Muon", x, 10)) for x in (exact, pretraining.Recipe(pretraining.TUNED_LR)))
    assert recipe[-1][1] == pytest.approx(found[-1][1], rel=1e-4)
