"""The examples of the functional form really learn."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_tuned_rate_is_as_good_as_a_grid_search():
    script = runpy.run_path(str(EXAMPLES / "tune_learning_rate.py"))
    (_, first), *_, (_, last) = script["history"]
    assert last < first / 5
    assert last < 1.1 * min(script["loss_after_training"](lr) for lr in (0.01, 0.03, 0.1, 0.3))


def test_numpy_fit_tells_the_spirals_apart():
    assert runpy.run_path(str(EXAMPLES / "numpy_fit.py"))["accuracy"] > 0.97
