import pytest

import steepest
from tests import compatibility
from tests.table import TABLE


def test_every_optimizer_has_a_row():
    classes = {name: getattr(steepest, name) for name in steepest.__all__}
    optimizers = {
        name for name, cls in classes.items() if isinstance(cls, type) and issubclass(cls, steepest.Optimizer)
    }
    other_names = {"AdamWScheduleFree", "Adam8bit", "AdamW8bit", "AdamW4bit", "Lion8bit"}
    assert optimizers - {"Optimizer", *other_names} == TABLE.keys()


def test_the_manual_has_the_current_table_of_what_works_with_what():
    assert compatibility.PAGE.read_text(encoding="utf-8") == compatibility.page(), "run python -m tests.compatibility"


@pytest.mark.parametrize("name", TABLE)
def test_each_feature_works_or_is_refused_as_the_table_says(name):
    def works(feature):
        try:
            compatibility.step(getattr(steepest, name), **feature.arguments)
        except (TypeError, ValueError, RuntimeError):
            return False
        return True

    features = compatibility.FEATURES.items()
    assert {title: works(each) for title, each in features} == {title: x.works(TABLE[name]) for title, x in features}
