"""PyTorch's optimizers, each written once as a rule and compiled to one fused kernel.

The names here, and those of `steepest.ops` and `steepest.rules`, are the public interface.
"""

from steepest import ops, rules
from steepest.optim.classic import ASGD, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, Rprop
from steepest.optim.optimizer import Optimizer
from steepest.optim.registry import create
from steepest.rules import Rule, Slot

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "Slot",
    "create",
    "ops",
    "rules",
]
