"""Muon's groups for a whole model.

Without a `split` there are two, Muon's and then AdamW's: programs and schedulers' checkpoints count on that.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from torch import Tensor

from steepest.checkpoint.matching import unwrapped
from steepest.reading.table import Roles
from steepest.settings.options import Group

_EXCEPTIONS: dict[str, Group] = {
    "undecayed": {"weight_decay": 0.0},
    "stacks": {"stacked": True},
    "transposes": {"transposed": True},
}
"""The group keys that name some of its parameters, each with the settings that those have in place of the group's."""
OF_THE_SPLIT: Group = {"use_muon": True, "stacked": False, "split": 1, "transposed": False}
OF_THE_SPLIT |= dict.fromkeys(_EXCEPTIONS, ())


def of_roles(roles: Roles, without: Container[str] = ()) -> list[Group]:
    members: dict[tuple[bool, int], list[str]] = defaultdict(list, {(True, 1): [], (False, 1): []})
    for name, role in roles.items():
        if name not in without:
            members[role.role == "hidden", role.split].append(name)
    groups = []
    for (use_muon, split), names in members.items():
        keys = {
            "split": split,
            "undecayed": tuple(unwrapped(name) for name in names if not roles[name].decay),
            "stacks": tuple(unwrapped(name) for name in names if roles[name].stacked),
            "transposes": tuple(unwrapped(name) for name in names if roles._params[name] in roles._transposed),
        }
        group = {"params": [(name, roles._params[name]) for name in names], "use_muon": use_muon}
        groups.append(group | {key: value for key, value in keys.items() if value != OF_THE_SPLIT[key]})
    return [group for group in groups if group["params"]]


def as_stepped(groups: Sequence[Group], known: Mapping[Tensor, str]) -> list[Group]:
    """With the exceptions in groups of their own. `known` has the names, should a list have been edited."""
    stepped = []
    for group in groups:
        if not (listed := {key: set(group[key]) for key in _EXCEPTIONS if group.get(key)}):
            stepped.append(group)
            continue
        if len(names := group.get("param_names", ())) != len(group["params"]):
            names = [known.get(param, "") for param in group["params"]]
        parts = defaultdict(list)
        for name, param in zip(names, group["params"], strict=True):
            parts[tuple([key for key in listed if unwrapped(name) in listed[key]])].append((name, param))
        for keys, part in parts.items():
            own: Group = dict(zip(("param_names", "params"), zip(*part, strict=True), strict=True))
            stepped.append(group | own | {name: x for key in keys for name, x in _EXCEPTIONS[key].items()})
    return stepped
