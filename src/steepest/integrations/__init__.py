"""Our optimizers in other packages' trainers and factories. Each module imports its package, and only then."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("dcp", "lightning", "timm", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
