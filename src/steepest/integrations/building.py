"""Builds any of our optimizers from the groups and settings of a trainer that has Adam in mind."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import nn

from steepest.checkpoint.matching import unwrapped
from steepest.optim.muon import Muon
from steepest.optim.optimizer import Optimizer
from steepest.reading.parameters import Role
from steepest.reading.table import Roles, roles
from steepest.settings.options import Group


class Reading(NamedTuple):
    """A model's roles by name alone. They serve its next instance or its shards too, and keep no weight alive."""

    roles: Mapping[str, Role]
    transposed: Set[str]

    @staticmethod
    def of(table: Roles) -> "Reading":
        transposed = {unwrapped(name) for name, param in table._params.items() if param in table._transposed}
        return Reading({unwrapped(name): role for name, role in table.items()}, transposed)


def arguments_of(cls: type[Optimizer]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def as_groups(params: Any) -> list[Group]:
    groups = list(params)
    return groups if not groups or isinstance(groups[0], dict) else [{"params": groups}]


def build(
    cls: type[Optimizer],
    model: nn.Module | Reading | None,
    groups: Any,
    adams: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Optimizer:
    """`adams` has some of `lr`, `weight_decay`, `betas` and `eps`. `options` go to the class as they are."""
    arguments, settings, groups = arguments_of(cls), dict(adams), as_groups(groups)
    if "weight_decay" not in arguments and any(each.get("weight_decay") for each in (settings, *groups)):
        raise ValueError(f"{cls.__name__} has no weight decay: set the trainer's to 0")
    if issubclass(cls, Muon):  # its own eps is that of the iteration
        settings = {f"adamw_{name}" if name in ("betas", "eps") else name: x for name, x in settings.items()}
        settings |= {"adamw_lr": settings["lr"]} if "lr" in settings else {}
        groups = [group | {"use_muon": False} if group.get("use_fallback") else group for group in groups]  # timm's key
        if model is not None:
            groups = _by_role(groups, model)
        for group in groups if options.get("adamw_weight_decay") is not None else ():
            if not group.get("use_muon", True) and group.get("weight_decay"):  # which would override the option
                del group["weight_decay"]
    for name in settings.keys() & arguments.keys():
        if isinstance(default := arguments[name].default, tuple):  # such as a third beta, or a second epsilon
            given = settings[name] if isinstance(settings[name], Sequence) else [settings[name]]
            settings[name] = (*given, *default[len(given) :])
    return cls(groups, **{name: x for name, x in settings.items() if name in arguments} | dict(options))


def _by_role(groups: Sequence[Group], model: nn.Module | Reading) -> list[Group]:
    """Each group split between Muon and AdamW, with Muon's first. Keys that a group has stay."""
    reading = model if isinstance(model, Reading) else Reading.of(roles(model))
    names = {param: name for name, param in model.named_parameters()} if isinstance(model, nn.Module) else {}
    split = []
    for group in groups:
        parts = defaultdict(list)
        for entry in group["params"]:
            name, param = entry if isinstance(entry, tuple) else ("", entry)
            role = reading.roles[unwrapped(name := names.get(param, name))]
            use_muon = group.get("use_muon", role.role == "hidden")
            kind = role.stacked, role.split, unwrapped(name) in reading.transposed
            parts[(True, *kind) if use_muon else (False, False, 1, False)].append((name, param))
        own = {key: value for key, value in group.items() if key != "param_names"}
        for (use_muon, stacked, count, transposed), named in parts.items():
            keys = {"use_muon": use_muon, "stacked": stacked, "split": count} | (
                {"transposed": True} if transposed else {}
            )
            split.append(keys | own | {"params": named})
    return sorted(split, key=lambda group: not group["use_muon"])
