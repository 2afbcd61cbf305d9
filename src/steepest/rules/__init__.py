"""The mathematics of each optimizer, as a `Rule`."""

from steepest.rules._adafactor import Adafactor
from steepest.rules._adagrad import Adadelta, Adagrad, RMSprop
from steepest.rules._adam import Adam, Adamax, AdamW, NAdam, RAdam
from steepest.rules._ademamix import AdEMAMix
from steepest.rules._base import Rule, Slot
from steepest.rules._lamb import LAMB
from steepest.rules._lion import Lion
from steepest.rules._muon import Muon
from steepest.rules._rprop import Rprop
from steepest.rules._schedule_free import ScheduleFreeAdamW
from steepest.rules._sgd import ASGD, SGD
from steepest.rules._soap import SOAP

__all__ = [
    "ASGD",
    "LAMB",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
]
