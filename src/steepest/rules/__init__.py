"""The mathematics of each optimizer, as a `Rule`."""

from steepest.rules._adagrad import Adadelta, Adagrad, RMSprop
from steepest.rules._adam import Adam, Adamax, AdamW, NAdam, RAdam
from steepest.rules._base import Rule, Slot
from steepest.rules._rprop import Rprop
from steepest.rules._sgd import ASGD, SGD

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "Slot",
]
