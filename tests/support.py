"""The tables that drive the shared tests, and a few helpers."""

import importlib.util
import os
from typing import NamedTuple

import torch

import steepest
from steepest.engine.operands import Operands


class Backend(NamedTuple):
    name: str
    device: str

    def __str__(self):
        return f"{self.name}-{self.device}"


BACKENDS = [Backend("llvm", "cpu"), Backend("torch", "cpu")]
if torch.cuda.is_available():
    BACKENDS += [Backend("triton", "cuda"), Backend("torch", "cuda")]
elif importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    BACKENDS += [Backend("triton", "cpu")]


class Case(NamedTuple):
    """An optimizer with some of its arguments. The rates are high, so that a wrong term shows."""

    name: str
    arguments: dict

    def __str__(self):
        return "-".join([self.name, *(key for key in self.arguments if key != "lr")])

    def ours(self, params, **options):
        return getattr(steepest, self.name)(params, **self.arguments | options)

    def torchs(self, params, **options):
        return getattr(torch.optim, self.name)(params, **self.arguments | options)


_DECAY = {"weight_decay": 0.1, "maximize": True}
_MOMENTS = {"betas": (0.8, 0.9), "eps": 0.01}
_DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
_FLAGS = {
    "SGD": [{"momentum": 0.9}, {}, {"momentum": 0.8, "dampening": 0.3} | _DECAY, {"momentum": 0.9, "nesterov": True}],
    "Adagrad": [{}, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01} | _DECAY],
    "Adadelta": [{}, {"rho": 0.6, "eps": 0.01} | _DECAY],
    "Adam": [{}, _MOMENTS | _DECAY | {"amsgrad": True}, _DECOUPLED],
    "AdamW": [{}, _MOMENTS | _DECAY | {"amsgrad": True}],
    "Adamax": [{}, _MOMENTS | _DECAY],
    "NAdam": [{}, _MOMENTS | _DECAY | {"momentum_decay": 0.5}, _DECOUPLED],
    "RAdam": [{}, _MOMENTS | _DECAY, _DECOUPLED],
    "RMSprop": [{}, {"alpha": 0.8, "eps": 0.01, "momentum": 0.7, "centered": True} | _DECAY],
    "Rprop": [{}, {"etas": (0.3, 1.6), "step_sizes": (0.01, 0.3), "maximize": True}],
    "ASGD": [{}, {"lambd": 0.1, "alpha": 0.6, "t0": 5} | _DECAY],
}
CASES = [Case(name, {"lr": 0.1} | flags) for name, rows in _FLAGS.items() for flags in rows]
"""Every optimizer that has an exact twin in torch, for tensors of any shape, with every flag."""
OPTIMIZERS = [Case(name, {"lr": 0.1} | rows[0]) for name, rows in _FLAGS.items()]
"""Each of those once."""

_MODERN_ELEMENTWISE = {
    "Lion": [{}, {"betas": (0.77, 0.9), "weight_decay": 0.1}],  # at 0.8, bfloat16 values can cancel to a tie
    "AdEMAMix": [{}, {"betas": (0.8, 0.9, 0.99), "alpha": 5.0, "beta3_warmup": 20, "alpha_warmup": 10, "eps": 0.01}],
    "ScheduleFreeAdamW": [{}, _MOMENTS | {"weight_decay": 0.1, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.0}],
}
_MODERN = _MODERN_ELEMENTWISE | {
    "LAMB": [{}, _MOMENTS | {"weight_decay": 0.1}],
    "Adafactor": [{}, {"lr": 0.3, "beta2_decay": -0.5, "eps": (1e-9, 2.0), "d": 1.05} | _DECAY],
    "Muon": [{}, {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}],
    "SOAP": [{}, _MOMENTS | {"shampoo_beta": 0.7, "weight_decay": 0.1, "precondition_frequency": 2}],
}
MODERN_CASES = [Case(name, {"lr": 0.1} | flags) for name, rows in _MODERN.items() for flags in rows]
"""The other optimizers, with every flag. Their twins are in `tests.rules.papers`."""
MODERN = [Case(name, {"lr": 0.1} | rows[-1]) for name, rows in _MODERN.items()]
"""Each of those once."""
ELEMENTWISE = OPTIMIZERS + [case for case in MODERN if case.name in _MODERN_ELEMENTWISE]
"""Every optimizer whose step is one kernel."""
EVERY = OPTIMIZERS + MODERN
"""Every optimizer once."""
MATRICES = ((6, 6), (4, 2, 2), (6, 6))
"""Shapes for any optimizer: Muon takes no vector, and SOAP's first basis is unique only for a square gradient."""


def make_params(device="cpu", dtype=torch.float32, shapes=((5, 7), (3,))):
    """The same values on every call."""
    generator = torch.Generator().manual_seed(1)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def set_grads(params, step, scale=1.0):
    """Gradients that depend only on `step` and the shapes."""
    generator = torch.Generator().manual_seed(100 + step)
    for param in params:
        param.grad = (scale * torch.randn(param.shape, generator=generator)).to(param.device, param.dtype)


def train(optimizer, steps):
    """Step through the range `steps`, with the gradients of `set_grads`."""
    for step in steps:
        set_grads([param for group in optimizer.param_groups for param in group["params"]], step)
        optimizer.step()


def program_of(case, dtype=torch.float32, **options):
    """The traced program that a step of `case` runs."""
    optimizer = case.ours(make_params(dtype=dtype, shapes=[(4096,)]), backend="torch", **options)
    train(optimizer, range(1))
    ((param, state),), (settings,) = optimizer.state.items(), optimizer._stepper.plan.settings
    return settings.program(Operands("", param, param.grad, state))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]
