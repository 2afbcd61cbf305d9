"""Range checks for hyperparameters."""

import math
from collections.abc import Callable

import torch

from steepest import internals
from steepest.trace.graph import Value


def require(test: Callable[[Value], bool], wanted: str, **values: Value) -> None:
    """Raise a `ValueError` that names the first of `values` to fail `test`."""
    is_compiling = torch.compiler.is_compiling()
    for name, value in values.items():
        if type(value) is not float and isinstance(value, torch.Tensor):  # which is slow to ask
            if value.numel() != 1:
                raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(value.shape)}")
            if unreadable(value):
                continue
        elif is_compiling:
            continue
        try:
            passed = test(value)
        except TypeError:
            passed = False
        if not passed:
            raise ValueError(f"{name} must be {wanted}, got {value!r}")


def unreadable(tensor: torch.Tensor) -> bool:
    """A learned or traced hyperparameter has no value to check, and reading one on a GPU would wait for that."""
    return torch.compiler.is_compiling() or tensor.requires_grad or not tensor.is_cpu or internals.is_wrapped(tensor)


def non_negative(**values: Value) -> None:
    require(lambda value: 0 <= value < math.inf, "a finite number, 0 or more", **values)


def fraction(**values: Value) -> None:
    require(lambda value: 0 <= value <= 1, "between 0 and 1", **values)


def count(**values: Value) -> None:
    require(lambda value: value >= 1 and value % 1 == 0, "a whole number, 1 or more", **values)


def entries(name: str, values: Value, count: int) -> dict[str, Value]:
    """The entries of a tuple, each under a name that an error can show."""
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{name} must be {count} numbers, got {values!r}")
    return {f"{name}[{index}]": value for index, value in enumerate(values)}


def betas(values: Value, count: int = 2, name: str = "betas") -> None:
    require(lambda value: 0 <= value < 1, "at least 0 and below 1", **entries(name, values, count))
