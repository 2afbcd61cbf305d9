"""From what an optimizer's constructor is given to its rule, its defaults and its groups."""

import dataclasses
from typing import Any

import torch

from steepest.compiler import fields
from steepest.rules import Rule
from steepest.settings import options, parsing
from steepest.settings.options import Group


def read(title: str, rule: Rule, flags: Group, settings: Group) -> tuple[Rule, Group, Group]:
    """The rule with the fields that `settings` overrides, the flags, and the options that are to be saved."""
    own, reserved = fields.of(rule), [*options.TABLE, *flags]
    options.refuse_unknown(title, settings, [*reserved, *own])
    for name in own.keys() & {*reserved, "params", "param_names"} - options.OPTIONAL.keys():
        raise TypeError(f"{type(rule).__name__} has a field {name!r}, which every group uses already: rename it")
    flags, settings = (each | parsing.texts_in(each, type(rule), own) for each in (flags, settings))
    if overrides := {name: settings.pop(name) for name in own if name in settings}:
        rule = dataclasses.replace(rule, **overrides)
    unsaid = [name for name, off in options.OPTIONAL.items() if _is(settings.get(name, ...), off)]
    said = {"ema_warmup", *["lazy"] * rule._is_lazy()}  # which the groups may refuse
    unsaid = [name for name in unsaid if name not in said]
    return rule, flags, {name: value for name, value in settings.items() if name not in unsaid}


def _is(value: object, default: object) -> bool:
    return value == default if isinstance(value, str) else value is default


def name_like(groups: list[Group], group: Group) -> None:
    """torch wants names in all groups or in none. Those that are missing are made from the parameters' places."""
    if not groups or isinstance(group["params"], set):
        return
    params = group["params"] = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
    is_named = "param_names" in group or any(isinstance(each, tuple) for each in params)
    if "param_names" in groups[0] and not is_named:
        group["param_names"] = [f"group{len(groups)}.{index}" for index in range(len(params))]
    elif "param_names" not in groups[0] and is_named:
        group.pop("param_names", None)
        group["params"] = [each[1] if isinstance(each, tuple) else each for each in params]


def listed(params: Any) -> Any:
    return params.named_parameters() if isinstance(params, torch.nn.Module) else params
