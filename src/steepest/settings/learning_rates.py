"""Setting all groups' rates by one number."""

from collections.abc import Sequence

import torch

from steepest.rules import checks
from steepest.settings.options import Group
from steepest.tensors.devices import moved
from steepest.trace.graph import Value

RELATIVE = "relative_lr"
"""The group key that keeps the ratios while every rate is 0: the group's rate when last any was above 0."""


def remember(group: Group) -> None:
    if "lr" in group:
        lr = group["lr"]
        group[RELATIVE] = float(lr.detach() if isinstance(lr, torch.Tensor) else lr)


def set_largest(groups: Sequence[Group], lr: float) -> None:
    checks.non_negative(lr=lr)
    rates = [group["lr"] for group in groups]
    keeps_ratios = len(rates) == 1 or (not _is_on_a_device(lr) and lr > 0)
    if rates and all(map(_is_on_a_device, rates)) and keeps_ratios:
        _set_without_waiting(rates, [group[RELATIVE] for group in groups], lr)
        return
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


def _is_on_a_device(rate: object) -> bool:
    return isinstance(rate, torch.Tensor) and not rate.is_cpu


@torch.no_grad()
def _set_without_waiting(rates: Sequence[torch.Tensor], remembered: Sequence[float], lr: Value) -> None:
    """The rates keep their ratios by themselves, so nothing need be remembered until they are set to 0."""
    device, most = rates[0].device, max(remembered)
    now = torch.stack([moved(rate.reshape(()), device) for rate in rates])
    before = torch.stack([now.new_full((), each / most if most > 0 else 1) for each in remembered])
    new = torch.where(now.max() > 0, now / now.max(), before) * lr
    for rate, value in zip(rates, new.unbind(), strict=True):
        rate.copy_(value)
