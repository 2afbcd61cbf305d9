"""From format 1 to today's. `regrouping` finds the groups that it had."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest import rules
from steepest.checkpoint import saved_state
from steepest.checkpoint.origin import FORMAT
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import EMA, EMA_SHARE, EMA_STEPS, STEP, Table
from steepest.internals import sharding
from steepest.rules import Rule
from steepest.settings.options import Group

_LACKED: dict[str, Group] = {
    "Adafactor": {"relative_step": None},
    "LAMB": {"always_adapt": True},
    "Muon": {"transposed": False},
    "NorMuon": {"transposed": False},
}
"""By algorithm, the fields that it did not have, with the values that its runs went by."""
_DIVISORS: dict[Any, dict[str, str]] = {
    rules.Adamax: {"exp_avg": "exp_inf"},
    rules.AdEMAMix: {"exp_avg_fast": "exp_avg_sq"},
    rules.Adam | rules.NAdam | rules.RAdam | rules.LAMB | rules.Muon | rules.Prodigy: {"exp_avg": "exp_avg_sq"},
}


def is_of(group: Mapping[str, Any]) -> bool:
    return group.get(FORMAT) == 1


def settings(saved: Group, own: Group, rule: type[Rule]) -> Group:
    """Those that `saved` stands for without having them, where `own` may have others."""
    return {key: value for key, value in _LACKED.get(rule.__name__, {}).items() if is_of(saved) and key in own}


def upgrade_averages(groups: Sequence[Group], states: dict[Any, Any]) -> None:
    """The average had the latest weights, a flag stood for its count, and it was not warmed up by default."""
    old = list(filter(is_of, groups))
    keys = [key for group in old for key in group["params"] if EMA in saved_state.present(states.get(key) or {})]
    steps = max((float(sharding.local(states[key].get(STEP, 1))) for key in keys), default=0.0)
    for key in keys:
        is_started = float(sharding.local(states[key].get(EMA_STEPS, 1))) > 0
        states[key] = {**states[key], EMA_STEPS: max(steps, 1.0) if is_started else -steps, EMA_SHARE: 0.0}
    for group in old:
        if group.get("ema_decay") is not None:
            group.setdefault("ema_warmup", False)


def recoded(name: str, param: torch.Tensor, state: dict[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """Decodes state whose codes meant something else.

    A slot that did not say what it `holds` was quantized as a signed one, and a subclass inherited the divisors.
    """
    declared, table = pipeline.slots(), pipeline.table
    divisors = next((found for cls, found in _DIVISORS.items() if isinstance(pipeline.rule, cls)), {})
    slots = tuple([x._replace(holds=declared[x.name].holds or "signed") for x in table.slots])
    slots = tuple([x._replace(divisor=x.divisor or divisors.get(x.name)) for x in slots])
    if slots == table.slots or not (old := Table.of(slots, table.averaged)).has_codes(state):
        return state
    return saved_state.read(name, param, state, dataclasses.replace(pipeline, table=old, state_dtype=torch.float32))
