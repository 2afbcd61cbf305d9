"""Setting all groups' rates by one number."""

from collections.abc import Sequence

import torch

from steepest.optim.options import Group
from steepest.rules import checks

RELATIVE = "relative_lr"
"""The group key that keeps the ratios while every rate is 0: the group's rate when last any was above 0."""


def remember(group: Group) -> None:
    if "lr" in group:
        lr = group["lr"]
        group[RELATIVE] = float(lr.detach() if isinstance(lr, torch.Tensor) else lr)


def set_largest(groups: Sequence[Group], lr: float) -> None:
    checks.non_negative(lr=lr)
    if any(group["lr"] > 0 for group in groups):
        for group in groups:
            remember(group)
    largest = max((group[RELATIVE] for group in groups), default=0.0)
    for group in groups:
        rate = float(lr) * (group[RELATIVE] / largest if largest > 0 else 1)
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].detach().fill_(rate)  # in place, for a captured graph that reads it
        else:
            group["lr"] = rate
