"""The rest of `torch.optim`, so that `import steepest as optim` is the whole change."""

import functools
import sys
from types import ModuleType

import torch

from steepest.optim import registry


def _missing(package_name: str, name: str) -> None:
    """A trainer that takes a dotted name may look for one of bitsandbytes' paged classes."""
    try:
        if name.startswith("Paged"):
            registry.named(name)
    except ValueError as error:
        raise AttributeError(str(error)) from None
    raise AttributeError(f"module {package_name!r} has no attribute {name!r}")


def adopt_torch_names(package_name: str) -> None:
    """Give the package every public name of the installed `torch.optim` that it lacks."""
    package = sys.modules[package_name]
    vars(package)["__getattr__"] = functools.partial(_missing, package_name)
    for name in torch.optim.__all__:
        value = vars(package).setdefault(name, getattr(torch.optim, name))
        if name not in package.__all__:
            package.__all__.append(name)
        if isinstance(value, ModuleType):  # for `from steepest.lr_scheduler import StepLR`
            sys.modules[f"{package_name}.{name}"] = value
