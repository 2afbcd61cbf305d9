"""The optimizers of `compare.py`: how each is built, and the search that tunes them all alike."""

from typing import NamedTuple

import torch

import steepest
from benchmarks.runs import BASELINE, MAX_GRAD_NORM
from steepest.schedules import warmup_linear

BETA2 = 0.95
MOMENTA = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
DECAYS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Setting(NamedTuple):
    rate: float
    momentum: float
    decay: float

    def build(self, name, model, steps):
        optimizer = make_optimizer(name, self, model, steps, warmup := steps // 10)
        is_schedule_free = isinstance(optimizer, steepest.ScheduleFreeAdamW)  # it warms itself up
        factor = (lambda step: 1.0) if is_schedule_free else warmup_linear(warmup, steps)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


STARTS = {
    BASELINE: Setting(0.016, 0.8, 0.1),
    "Muon": Setting(0.016, 0.9, 0.1),
    "NorMuon": Setting(0.016, 0.9, 0.1),
    "SOAP": Setting(0.016, 0.9, 0.1),
    "ScheduleFreeAdamW": Setting(0.016, 0.9, 0.1),
    "AdEMAMix": Setting(0.008, 0.8, 0.1),
    "Prodigy": Setting(1.0, 0.8, 0.1),
    "LAMB": Setting(0.016, 0.8, 0.1),
    "Adafactor": Setting(0.064, 0.8, 0.1),
    "Lion": Setting(0.002, 0.9, 0.3),
}


def next_setting(start, losses):
    """The untried neighbour of the best setting so far, from the loss of each one tried, in the order of their trials.

    It is a search along the axes, which first repeats the move that found the best.
    """
    if not losses:
        return start
    tried = list(losses)
    for best in sorted(tried, key=losses.get):
        moves = _MOVES
        if before := tried[: tried.index(best)]:
            moves = sorted(moves, key=lambda move: _moved(min(before, key=losses.get), *move) != best)
        for move in moves:
            if (setting := _moved(best, *move)) not in losses:
                return setting
    raise AssertionError("the rates have no end")


_MOVES = [(axis, direction) for axis in Setting._fields for direction in (-1, 1)] + [("rate", -0.5), ("rate", 0.5)]


def _moved(setting, axis, direction):
    if axis == "rate":
        return setting._replace(rate=float(f"{setting.rate * 2**direction:.2g}"))
    ladder = MOMENTA if axis == "momentum" else DECAYS
    rung = ladder.index(getattr(setting, axis)) + direction
    return setting._replace(**{axis: ladder[min(max(rung, 0), len(ladder) - 1)]})


def make_optimizer(name, setting, model, steps, warmup):
    """None decays a bias or a norm. What is not set here is the optimizer's default."""
    rate, momentum, decay = setting
    if name in ("Muon", "NorMuon"):
        # Its AdamW has the same rate, so that there is only one to tune.
        options = {"adjust_lr_fn": "match_rms_adamw", "adamw_lr": rate, "adamw_weight_decay": 0.0}
        if name == "NorMuon":
            model = steepest.roles(model, overrides={"*.query_key_value.weight": {"split": 3}})
            options |= {"ns_coefficients": "polar_express", "cautious_weight_decay": True}
        return getattr(steepest, name)(model, rate, decay, momentum, max_grad_norm=MAX_GRAD_NORM, **options)
    groups, betas = steepest.param_groups(model, rate, decay), (momentum, BETA2)
    if name == BASELINE:
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    options = {
        # The default slow momentum spans 10,000 steps: here it spans the run.
        "AdEMAMix": {"betas": (*betas, 1 - 1 / max(steps, 20)), "alpha_warmup": steps, "beta3_warmup": steps},
        "ScheduleFreeAdamW": {"betas": betas, "warmup_steps": warmup},
        "Adafactor": {"beta2_decay": -momentum},  # it has no momentum
        "Prodigy": {"betas": betas, "safeguard_warmup": True},
    }.get(name, {"betas": betas})
    return getattr(steepest, name)(groups, max_grad_norm=MAX_GRAD_NORM, **options)
