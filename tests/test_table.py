import steepest
from tests.table import TABLE


def test_every_optimizer_has_a_row():
    classes = {name: getattr(steepest, name) for name in steepest.__all__}
    optimizers = {
        name for name, cls in classes.items() if isinstance(cls, type) and issubclass(cls, steepest.Optimizer)
    }
    other_names = {"AdamWScheduleFree", "Adam8bit", "AdamW8bit", "AdamW4bit", "Lion8bit"}
    assert optimizers - {"Optimizer", *other_names} == TABLE.keys()
