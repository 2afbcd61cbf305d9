"""The settings that `pretraining.py` searches, for torch's AdamW and for Muon, and one search for both."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

import steepest
from benchmarks.runs import BASELINE, MAX_GRAD_NORM

RATES = tuple(float(f"{0.001 * 2 ** (half / 2):.2g}") for half in range(-6, 24))
DECAYS = (0.0, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4)
MOMENTA = (0.3, 0.5, 0.65, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98)
SHARED = {
    **dict.fromkeys(("hidden", "embedding", "head", "vectors"), RATES),
    **dict.fromkeys(("decay", "embedding_decay"), DECAYS),
    "warmup": (0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4),
    "power": (0.35, 0.5, 0.7, 1.0, 1.4, 2.0),
    "momentum": MOMENTA,
    "beta2": (0.8, 0.9, 0.95, 0.97, 0.99, 0.999),
    "average": (0.0, 0.03, 0.06, 0.1),
}
OF_MUON = {
    "iterations": (2, 3, 4, 5),
    "adamw_momentum": MOMENTA,
    "variant": ("plain", "cautious_weight_decay", "caution"),
    "split": (1, 3),
    **dict.fromkeys(("momentum_warmup", "normuon"), (False, True)),
}


class Setting(NamedTuple):
    hidden: float  # this and the next three are learning rates
    embedding: float
    head: float
    vectors: float
    decay: float  # of the hidden matrices
    embedding_decay: float
    warmup: float  # a share of the run
    power: float  # of the share that is left, by which the learning rate then falls
    momentum: float
    beta2: float
    average: float  # the span of the weights' moving average, as a share of the run
    iterations: int = 5
    adamw_momentum: float = 0.75
    variant: str = "cautious_weight_decay"
    split: int = 3  # the matrices in the projection to queries, keys and values
    momentum_warmup: bool = False
    normuon: bool = False

    def build(self, name, model, steps):
        roles, groups = steepest.roles(model), {}
        rates = {"hidden": self.hidden, "embedding": self.embedding, "head": self.head, "other": self.vectors}
        decays = {"hidden": self.decay, "embedding": self.embedding_decay}
        for key, param in model.named_parameters():
            role = roles[key].role
            group = {"lr": rates[role], "weight_decay": decays.get(role, 0.0)}
            group["ema_decay"] = 1 - 1 / max(self.average * steps, 2) if self.average else None
            if name != BASELINE:
                group |= {"use_muon": role == "hidden", "split": self.split if "query_key_value" in key else 1}
                group |= {self.variant: True} if role == "hidden" and self.variant != "plain" else {}
            groups.setdefault(repr(group), group | {"params": []})["params"].append(param)
        optimizer = self._optimizer(name, list(groups.values()))

        def factor(step):
            for group in optimizer.param_groups if self.momentum_warmup else ():
                group["momentum"] = self.momentum * min(1, 0.5 + 2.5 * step / steps)
            warmup = int(self.warmup * steps)
            return step / warmup if step < warmup else ((steps - step) / (steps - warmup)) ** self.power

        return optimizer, LambdaLR(optimizer, factor)

    def _optimizer(self, name, groups):
        if name == BASELINE:
            return torch.optim.AdamW(groups, betas=(self.momentum, self.beta2), fused=True)
        return (steepest.NorMuon if self.normuon else steepest.Muon)(
            groups,
            momentum=self.momentum,
            ns_coefficients="polar_express",
            ns_steps=self.iterations,
            adjust_lr_fn="match_rms_adamw",
            adamw_betas=(self.adamw_momentum, self.beta2),
            max_grad_norm=MAX_GRAD_NORM,
        )


BEST = {
    BASELINE: Setting(0.016, 0.064, 0.045, 0.016, 0.06, 0.03, 0.2, 1.0, momentum=0.75, beta2=0.95, average=0.06),
    "Muon": Setting(0.045, 0.18, 0.023, 0.023, 0.2, 0.03, 0.1, 1.0, momentum=0.85, beta2=0.99, average=0.0),
}
"""What the search found at a width of 64. The second is the recipe's, but for rounding."""
AXES = {BASELINE: SHARED, "Muon": SHARED | OF_MUON}


def around(centre, axes, count, seed):
    """Settings in which every axis has the centre's value and each of its neighbours equally often, at random.

    Two runs differ by as much as most settings matter. So no run judges one change alone: all judge all.
    """
    draw, columns = random.Random(seed), {}
    for axis, values in axes.items():
        index = values.index(getattr(centre, axis))
        columns[axis] = draw.sample((values[max(0, index - 1) : index + 2] * count)[:count], count)
    return [centre._replace(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def effects(losses, axes):
    """What each value of each axis adds to the loss, by ridge regression on pairs of a setting and its loss."""
    terms = sorted({(axis, getattr(setting, axis)) for setting, _ in losses for axis in axes})
    design = np.array([[getattr(setting, axis) == value for axis, value in terms] for setting, _ in losses], float)
    found = np.array([loss for _, loss in losses])
    found = np.minimum(found, np.median(found) + 0.1)  # a run that diverged would outweigh the others
    design, found = design - design.mean(0), found - found.mean()
    return dict(zip(terms, np.linalg.solve(design.T @ design + np.eye(len(terms)), design.T @ found), strict=True))
