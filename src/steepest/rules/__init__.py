"""The mathematics of each optimizer, as a `Rule`."""

from steepest.rules.adafactor import Adafactor
from steepest.rules.adagrad import Adadelta, Adagrad, RMSprop
from steepest.rules.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from steepest.rules.ademamix import AdEMAMix
from steepest.rules.base import Rule, Slot, optional
from steepest.rules.came import CAME
from steepest.rules.lamb import LAMB, LARS
from steepest.rules.lion import Lion
from steepest.rules.muon import Muon, NorMuon
from steepest.rules.prodigy import Prodigy
from steepest.rules.rprop import Rprop
from steepest.rules.schedule_free import ScheduleFreeAdamW
from steepest.rules.sgd import ASGD, SGD
from steepest.rules.soap import SOAP
from steepest.rules.stable import ADOPT, StableAdamW
from steepest.rules.wrapped import Wrapped
from steepest.rules.wrapper import Inner, Wrapper

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Inner",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
    "SparseAdam",
    "StableAdamW",
    "Wrapped",
    "Wrapper",
    "optional",
]
