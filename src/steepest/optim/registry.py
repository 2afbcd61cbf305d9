"""Optimizers by name, for configuration files."""

import inspect
from typing import Any

from steepest.optim import adams, classic, modern, muon, prodigy, stable
from steepest.optim.optimizer import Optimizer, Params
from steepest.settings.algorithm import wrapper_keys
from steepest.settings.options import TABLE, nearest, refuse_unknown

OPTIMIZERS: dict[str, type[Optimizer]] = {
    name: cls
    for module in (classic, adams, modern, muon, prodigy, stable)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
}
BY_NAME = OPTIMIZERS | {"AdamWScheduleFree": modern.ScheduleFreeAdamW}


def named(name: str) -> type[Optimizer]:
    """In any letter case."""
    for known, cls in BY_NAME.items():
        if known.lower() == name.strip().lower():
            return cls
    raise ValueError(f"there is no optimizer {name!r}; {nearest(name, BY_NAME)}")


def create(name: str, params: Params, **options: Any) -> Optimizer:
    """The optimizer called `name`, in any letter case.

    Options may be as YAML gives them: `"1e-3"` for a number, a list for a tuple, `"bfloat16"` for a dtype.
    """
    cls = named(name)
    arguments = [argument for argument in inspect.signature(cls).parameters if argument not in ("params", "options")]
    refuse_unknown(cls.__name__, options, [*arguments, *TABLE, *wrapper_keys(options)], ValueError)
    return cls(params, **options)
