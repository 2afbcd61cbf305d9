"""PyTorch's optimizers, each written once as a rule and compiled to one fused kernel.

The names here, and those of the modules among them, are the public interface.
"""

from torch.optim import LBFGS, lr_scheduler, swa_utils

from steepest import functional, integrations, ops, recipes, rules, schedules, wrappers
from steepest.checkpoint.pickles import name_classes as _name_classes
from steepest.compiler.wrapping import wrap
from steepest.functional.first_weights import init_normal_
from steepest.groups import param_groups
from steepest.optim.adams import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from steepest.optim.backward import step_in_backward
from steepest.optim.classic import ASGD, SGD, Adadelta, Adafactor, Adagrad, RMSprop, Rprop
from steepest.optim.modern import LAMB, LARS, SOAP, AdEMAMix, Lion, ScheduleFreeAdamW
from steepest.optim.muon import Muon, NorMuon
from steepest.optim.optimizer import Optimizer
from steepest.optim.prodigy import Prodigy
from steepest.optim.quantized import Adam8bit, AdamW4bit, AdamW8bit, Lion8bit
from steepest.optim.registry import create
from steepest.optim.stable import ADOPT, CAME, StableAdamW
from steepest.optim.torch_names import adopt_torch_names as _adopt_torch_names
from steepest.reading.table import roles
from steepest.rules import Rule, Slot, Wrapper

AdamWScheduleFree = ScheduleFreeAdamW
"""Another name of `ScheduleFreeAdamW`. Some trainers call `train()` and `eval()` only on a name that ends so."""

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adam8bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Lion8bit",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
    "SparseAdam",
    "StableAdamW",
    "Wrapper",
    "create",
    "functional",
    "init_normal_",
    "integrations",
    "lr_scheduler",
    "ops",
    "param_groups",
    "recipes",
    "roles",
    "rules",
    "schedules",
    "step_in_backward",
    "swa_utils",
    "wrap",
    "wrappers",
]

_name_classes()
_adopt_torch_names(__name__)
