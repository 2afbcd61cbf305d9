"""From what an optimizer's constructor is given to its rule, its defaults and its groups."""

import dataclasses
from typing import Any

import torch

from steepest.rules import Rule, fields, wrapped
from steepest.settings import options, parsing
from steepest.settings.algorithm import Algorithm, wrapper_keys
from steepest.settings.options import Group


def read(title: str, rule: Rule, flags: Group, settings: Group) -> tuple[Algorithm, Group, Group]:
    """The algorithm; the innermost rule's fields, which `settings` may override; and all other defaults."""
    fields.check_rule(rule)
    rule, innermost = wrapped.parts_of(rule)
    own, reserved = fields.of(rule), [*options.TABLE, *flags]
    if others := [name for name in settings if name not in options.TABLE]:
        options.refuse_unknown(title, others, [*reserved, *own, *wrapper_keys({**settings, "own wrappers": innermost})])
    settings = flags | settings
    settings |= parsing.texts_in(settings, type(rule), own)
    if innermost:
        outer = settings.get("wrappers") or ()
        settings["wrappers"] = [*innermost, *(outer if isinstance(outer, list | tuple) else [outer])]
    algorithm = Algorithm(type(rule))
    algorithm.settle(settings, {})
    if (flat := algorithm.of(settings)) is not type(rule):  # the wrappers' fields may be text too
        settings |= parsing.texts_in(settings, flat, own)
    for name in {*fields.names(flat)} & {*reserved, "params", "param_names"} - options.OPTIONAL.keys():
        raise TypeError(f"{flat.__name__} has a field {name!r}, which every group uses already: rename it")
    if overrides := {name: settings.pop(name) for name in own if name in settings}:
        rule = dataclasses.replace(rule, **overrides)
    values = fields.of(rule) if overrides else own
    _refuse_inner_rules(rule, values)
    said = {"ema_warmup", *["lazy"] * (rule.sparse_gradients == "lazy")}  # which the groups may refuse
    for name in (settings.keys() & options.OPTIONAL.keys()) - said:
        if _is(settings[name], options.OPTIONAL[name]):
            del settings[name]
    optional, plain = fields.optional(type(rule)), zip(values, map(fields.plain, values.values()), strict=True)
    return algorithm, {name: x for name, x in plain if name not in optional or x != optional[name]}, settings


def _refuse_inner_rules(rule: Rule, values: Group) -> None:
    for name, value in values.items():
        if isinstance(value, Rule) or (isinstance(value, (list, tuple)) and any(isinstance(x, Rule) for x in value)):
            raise TypeError(
                f"{type(rule).__name__} holds a rule in its field {name!r}, where groups, schedulers and checkpoints "
                "cannot reach that rule's lr or other fields. Make it a steepest.Wrapper, and pass it in wrappers=[...]"
            )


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
