"""The table of optimizers. A row here gives an optimizer every shared test."""

import functools
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch

import steepest
from tests.rules import papers


class Row(NamedTuple):
    flags: list[dict]
    """Sets of arguments that together use every flag."""
    paper: Callable | None = None
    """Its reference. None: torch's class of the same name, which takes tensors of any shape."""
    peer: str | None = None
    """Another package's class with the same results."""
    bad: Mapping[str, list] = MappingProxyType({})
    """Values to refuse, for one that has a paper. Those of torch's twins follow from their fields."""
    rate: float = 2e-3
    """One at which a small transformer learns."""
    elementwise: bool = True
    coupled: bool = False
    """Whether one parameter's step depends on the others'. Its paper then takes all the weights as one vector."""
    sparse: bool = False
    lazy: bool = True
    """Whether, if it is elementwise, it can leave unused rows out."""
    direction: bool = True
    """Whether its step is the learning rate times a direction, which some wrappers need."""
    differentiable: bool = True
    vectors: bool = True
    """Whether the rule by itself takes tensors of fewer than two dimensions."""


_DECAY = {"weight_decay": 0.1, "maximize": True}
_MOMENTS = {"betas": (0.8, 0.9), "eps": 0.01}
_DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
TABLE = {
    "SGD": Row(
        [{"momentum": 0.9}, {}, {"momentum": 0.8, "dampening": 0.3} | _DECAY, {"momentum": 0.9, "nesterov": True}],
        rate=0.1,
        sparse=True,
    ),
    "Adagrad": Row([{}, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01} | _DECAY], sparse=True),
    "Adadelta": Row([{}, {"rho": 0.6, "eps": 0.01} | _DECAY], rate=1.0),
    "Adam": Row([{}, _MOMENTS | _DECAY | {"amsgrad": True}, _DECOUPLED]),
    "AdamW": Row([{}, _MOMENTS | _DECAY | {"amsgrad": True}]),
    "Adamax": Row([{}, _MOMENTS | _DECAY]),
    "NAdam": Row([{}, _MOMENTS | _DECAY | {"momentum_decay": 0.5}, _DECOUPLED]),
    "RAdam": Row([{}, _MOMENTS | _DECAY, _DECOUPLED], rate=0.1),
    "RMSprop": Row([{}, {"alpha": 0.8, "eps": 0.01, "momentum": 0.7, "centered": True} | _DECAY]),
    "Rprop": Row([{}, {"etas": (0.3, 1.6), "step_sizes": (0.01, 0.3), "maximize": True}], direction=False),
    "ASGD": Row([{}, {"lambd": 0.1, "alpha": 0.6, "t0": 5} | _DECAY], rate=0.1, direction=False),
    "SparseAdam": Row(  # torch's takes no dense gradient
        [{}, _MOMENTS | {"maximize": True}], papers.sparse_adam, bad={"betas": [(1.0, 0.9)], "eps": [-1]}, sparse=True
    ),
    "Lion": Row(
        [{}, {"betas": (0.77, 0.9), "weight_decay": 0.1}],  # at 0.8, bfloat16 values can cancel to a tie
        papers.lion,
        peer="lion_pytorch.Lion",
        bad={"betas": [(1.0, 0.9), (0.9,)]},
    ),
    "AdEMAMix": Row(
        [{}, {"betas": (0.8, 0.9, 0.99), "alpha": 5.0, "beta3_warmup": 20, "alpha_warmup": 10, "eps": 0.01}],
        papers.ademamix,
        bad={
            "betas": [(0.9, 0.99), (0.9, 0.99, 1.0)],
            "alpha": [-1],
            "beta3_warmup": [-1, math.nan],
            "alpha_warmup": [-1],
            "eps": [-1],
        },
    ),
    "ScheduleFreeAdamW": Row(
        [{}, _MOMENTS | {"weight_decay": 0.1, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.0}],
        papers.schedule_free,
        peer="schedulefree.AdamWScheduleFree",
        bad={"betas": [(0.0, 0.9), (0.9, 1.0)], "warmup_steps": [-1], "r": [-1], "weight_lr_power": [-1]},
        lazy=False,
        direction=False,
    ),
    "LAMB": Row(
        [{}, _MOMENTS | {"weight_decay": 0.1}],
        papers.lamb,
        bad={"betas": [(1.0, 0.9)], "eps": [-1]},
        rate=0.02,
        elementwise=False,
    ),
    "LARS": Row(
        [
            {"always_adapt": False},
            {"always_adapt": True, "trust_clip": True, "trust_coeff": 0.1, "momentum": 0.9, "nesterov": True},
            {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1, "trust_coeff": 0.5, "eps": 0.01},
        ],
        papers.lars,
        peer="timm.optim.Lars",
        bad={"momentum": [-0.1], "dampening": [1.5], "trust_coeff": [-1, math.nan], "eps": [-1]},
        rate=20.0,
        elementwise=False,
    ),
    "Prodigy": Row(
        [
            {},
            {"betas": (0.0, 0.9), "weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "d_coef": 40.0},
            {"lr": 1.0, "betas": (0.8, 0.9), "d0": 0.01, "d_coef": 30.0, "growth_rate": 1.05},
            _MOMENTS | {"beta3": 0.8, "weight_decay": 0.1, "use_bias_correction": True, "d0": 0.5, "d_coef": 50.0},
        ],
        papers.prodigy,
        peer="prodigyopt.Prodigy",
        bad={"betas": [(1.0, 0.9)], "beta3": [-1, 2], "eps": [0], "d0": [0], "d_coef": [0], "growth_rate": [0.5]},
        rate=1.0,
        elementwise=False,
        coupled=True,
    ),
    "Adafactor": Row(
        [{}, {"lr": 0.3, "beta2_decay": -0.5, "eps": (1e-9, 2.0), "d": 1.05} | _DECAY],
        papers.adafactor,
        peer="torch.optim.Adafactor",
        bad={"beta2_decay": [0.5, math.nan], "eps": [(-1, 0), (0, -1), (0, None), 1e-3], "d": [0.5]},
        rate=0.02,
        elementwise=False,
    ),
    "CAME": Row(
        [{}, {"betas": (0.8, 0.9, 0.95), "eps": (1e-3, 1e-2), "clip_threshold": 0.7, "weight_decay": 0.1}],
        papers.came,
        peer="came_pytorch:CAME",
        bad={"betas": [(0.9, 0.99), (0.9, 0.99, 1.0)], "eps": [(-1, 0), 1e-3], "clip_threshold": [0]},
        rate=1e-3,
        elementwise=False,
    ),
    "ADOPT": Row(
        [
            {},
            {"clip_exp": None, "weight_decay": 0.1, "decoupled": True, "eps": 0.5},
            {"betas": (0.8, 0.9), "eps": 0.3, "clip_exp": 0.25} | _DECAY,
        ],
        papers.adopt,
        peer="timm.optim.Adopt",
        bad={"betas": [(1.0, 0.9)], "eps": [-1], "clip_exp": [-1]},
    ),
    "StableAdamW": Row(
        [{}, _MOMENTS | {"weight_decay": 0.1}],
        papers.stable_adamw,
        bad={"betas": [(1.0, 0.9)], "eps": [-1]},
        elementwise=False,
    ),
    "Muon": Row(
        [{}, {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}],
        papers.muon,
        bad={
            "momentum": [-0.1, 1.0],
            "ns_coefficients": [(1, 2), (1, 2, math.nan), "polar", [(1, 2, 3)] * 4, [(1, 2, 3)] * 4 + [(1, 2)]],
            "ns_steps": [-1, 2.5, 100],
            "adjust_lr_fn": ["adamw"],
            "eps": [-1],
            "adamw_lr": [-1],
            "adamw_betas": [(0.9, 1.0)],
            "adamw_eps": [-1],
            "adamw_weight_decay": [-1],
        },
        elementwise=False,
        vectors=False,
    ),
    "NorMuon": Row(
        [{}, {"beta2": 0.8, "ns_coefficients": "polar_express", "adjust_lr_fn": "match_rms_adamw"}],
        papers.normuon,
        bad={"beta2": [-0.1, 1.0], "ns_steps": [-1], "adamw_weight_decay": [-1]},
        elementwise=False,
        vectors=False,
    ),
    "SOAP": Row(
        [{}, _MOMENTS | {"shampoo_beta": 0.7, "weight_decay": 0.1, "precondition_frequency": 2}],
        papers.soap,
        bad={
            "betas": [(1.0, 0.9)],
            "shampoo_beta": [1.0, math.nan],
            "precondition_frequency": [0, 2.5],
            "max_precond_dim": [0],
        },
        elementwise=False,
        differentiable=False,
    ),
}


class Case(NamedTuple):
    """An optimizer with some of its arguments."""

    name: str
    arguments: dict

    def __str__(self):
        return "-".join([self.name, *(key for key in self.arguments if key != "lr")])

    @property
    def row(self):
        return TABLE[self.name]

    def ours(self, params, **options):
        return getattr(steepest, self.name)(params, **self.arguments | options)

    def torchs(self, params, **options):
        return getattr(torch.optim, self.name)(params, **self.arguments | options)

    def by_the_paper(self, starts, grads):
        """The weights after each step. `grads` has a list for each step."""
        starts, paper = [start.detach() for start in starts], functools.partial(self.row.paper, **self.arguments)
        if not self.row.coupled:
            runs = [paper(start, [each[index] for each in grads]) for index, start in enumerate(starts)]
            return [list(weights) for weights in zip(*runs, strict=True)]
        start, *joined = (torch.cat([tensor.flatten() for tensor in each]) for each in (starts, *grads))
        parts = (weights.split([each.numel() for each in starts]) for weights in paper(start, joined))
        return [[part.view(like.shape) for part, like in zip(each, starts, strict=True)] for each in parts]


def _cases(with_paper, which):
    """The rates are high, so that a wrong term shows."""
    rows = [(name, row) for name, row in TABLE.items() if (row.paper is not None) == with_paper]
    return [Case(name, {"lr": 0.1} | flags) for name, row in rows for flags in row.flags[which]]


CASES = _cases(False, slice(None))
"""Every optimizer that has an exact twin in torch, with every flag."""
OPTIMIZERS = _cases(False, slice(1))
"""Each of those once."""
MODERN_CASES = _cases(True, slice(None))
"""The other optimizers, with every flag."""
MODERN = _cases(True, slice(-1, None))
"""Each of those once."""
EVERY = OPTIMIZERS + MODERN
"""Every optimizer once."""
ELEMENTWISE = [case for case in EVERY if case.row.elementwise]
WHOLE = [name for name, row in TABLE.items() if not row.elementwise]
"""The names of those with a reduction or a function of whole tensors."""
