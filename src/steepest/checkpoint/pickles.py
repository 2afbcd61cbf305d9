"""A pickle names each class by its module. New ones name only public modules, and those of format 1 still open.

Format 1 also names the modules in which the classes are still defined, and `optim.stepper.Stepper`.
"""

import sys

import torch

_PUBLIC = ("steepest.rules", "steepest.functional", "steepest.recipes", "steepest.wrappers", "steepest")
_RULES = "adafactor adagrad adam ademamix base lamb lion muon rprop schedule_free sgd soap"
_MODULES = {f"steepest.rules._{name}": "steepest.rules" for name in _RULES.split()}
_MODULES["steepest.functional._state"] = "steepest.functional"
_IN_CLASSIC = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam")


def name_classes() -> None:
    """Once the package has been imported."""
    for package in map(sys.modules.__getitem__, _PUBLIC):
        for cls in [value for name in package.__all__ if isinstance(value := getattr(package, name), type)]:
            if cls.__module__.startswith("steepest."):
                cls.__module__ = package.__name__
    sys.modules.update({old: sys.modules[new] for old, new in _MODULES.items()})
    for name in _IN_CLASSIC:
        setattr(sys.modules["steepest.optim.classic"], name, getattr(sys.modules["steepest"], name))
    state = sys.modules["steepest.functional"].State
    torch.serialization.add_safe_globals([(state, f"steepest.functional{x}.State") for x in ("", ".state", "._state")])
