"""A checkpoint whose groups split the same parameters in another way. The run goes on with those groups."""

import gc
import itertools
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from steepest.checkpoint.matching import unwrapped
from steepest.checkpoint.origin import ALGORITHM, FORMAT
from steepest.groups import listings
from steepest.reading.table import listed
from steepest.settings.options import Group


def receiving(
    own: list[Group], saved: Sequence[Group], keys: Group, known: Sequence[str] | None = None
) -> tuple[list[Group], list[str]]:
    """The groups to load into, and the names of the parameters that they treat in another way than `own`.

    Args:
        keys: The settings that belong to the split, with their defaults. None is taken over from `own`.
        known: The names that the checkpoint has for the parameters of `own`.
    """
    if not all(ALGORITHM in group for group in saved):
        return own, []
    params = [param for group in own for param in group["params"]]
    names = dict(zip(params, known, strict=True)) if known else _names(own)
    by_name = {unwrapped(name): param for param, name in names.items()}
    saved_names = list(map(_saved_names, saved))
    if sorted(by_name) == sorted(itertools.chain(*saved_names)) and len(by_name) == _count(own):
        members = [[by_name[name] for name in each] for each in saved_names]
    elif any(saved_names) or not (members := _of_param_groups(own, saved)):
        return own, []
    ours = _treatments(own, [group["params"] for group in own], names, keys)
    if ours == (theirs := _treatments(saved, members, names, keys)):
        return own, []
    homes = {param: group for group in own for param in group["params"]}
    groups = []
    for group, params in zip(saved, members, strict=True):
        alike = [
            each for each in (*map(homes.get, params), *own) if each and each.get("use_muon") == group.get("use_muon")
        ]
        settings = {key: value for key, value in (*alike, own[0])[0].items() if key not in keys}
        groups.append(settings | {"param_names": [names[param] for param in params], "params": params})
    moved = [param for param in homes if ours[param][1:] != theirs[param][1:]]
    moved = moved or [param for param in homes if ours[param] != theirs[param]]
    return groups, [names[param] for param in moved]


def _count(groups: Sequence[Group]) -> int:
    return sum(len(group["params"]) for group in groups)


def _names(groups: list[Group]) -> dict[torch.Tensor, str]:
    """Where the groups have none, names that do not depend on how `param_groups` has split a model."""
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
        return {
            x: name for group in groups for x, name in zip(group["params"], group.get("param_names", ()), strict=True)
        }
    runs, names = list(_runs(groups)), {}
    for number, (is_listed, run) in enumerate(runs):
        for index, param in enumerate(param for group in run for param in group["params"]):
            names[param] = f"part{number}." * (len(runs) > 1) + (listings[param].name if is_listed else str(index))
    return names


def _saved_names(group: Group) -> list[str]:
    """`torch.distributed.checkpoint` has names in place of the parameters' numbers, and in their order."""
    names = [key for key in group["params"] if isinstance(key, str) and not key.isdigit()]
    return list(map(unwrapped, names or group.get("param_names", [])))


def _treatments(groups: Sequence[Group], members: Sequence[Any], names: Any, keys: Group) -> dict[Any, tuple[Any, ...]]:
    """Of each parameter: which others share its group, and its value of each key. A tuple lists names."""
    found = {}
    for group, params in zip(groups, members, strict=True):
        company = frozenset(map(id, params))
        values = [set(group.get(key, ())) if x == () else group.get(key, x) for key, x in keys.items()]
        for param in params:
            found[param] = company, *[unwrapped(names[param]) in x if isinstance(x, set) else x for x in values]
    return found


def _of_param_groups(own: list[Group], saved: Sequence[Group]) -> list[list[torch.Tensor]]:
    """The parameters of each saved group, if format 1's `param_groups` has made some of them, and today's ours."""
    if not all(group[FORMAT] == 1 for group in saved) or _count(own) != _count(saved):
        return []
    left, members = deque(saved), list[list[torch.Tensor]]()
    for is_listed, run in _runs(own):
        theirs: list[Group] = []
        while left and (_count(theirs) < _count(run) or not theirs):
            theirs.append(left.popleft())
        found = _by_height(run, theirs) if is_listed else [group["params"] for group in run]
        if list(map(len, found)) != [len(group["params"]) for group in theirs]:
            return []
        members += found
    return [] if left else members


def _runs(groups: list[Group]) -> Iterator[tuple[bool, list[Group]]]:
    """The groups of each call of `param_groups` together, and any other by itself."""

    def call(group: Group) -> object:
        found = {(each.call, each.group) if (each := listings.get(x)) else None for x in group["params"]}
        return only[0] if len(found) == 1 and (only := found.pop()) else id(group)

    for key, run in itertools.groupby(groups, call):
        yield not isinstance(key, int), list(run)


def _by_height(own: list[Group], saved: list[Group]) -> list[list[torch.Tensor]]:
    """Format 1 decayed all but the vectors, and its rates rose with their `height`. So the sizes tell the rest."""
    params = sorted((param for group in own for param in group["params"]), key=lambda param: listings[param].height)
    has_decay = any(group["weight_decay"] for group in saved)
    queues = {
        kind: iter([x for x in params if kind == (has_decay and listings[x].is_vector)]) for kind in (True, False)
    }
    found = []
    for group in reversed(saved):
        taken = itertools.islice(queues[has_decay and not group["weight_decay"]], len(group["params"]))
        found.append(sorted(taken, key=lambda param: listings[param].position))
    return found[::-1]


def announce(optimizer: torch.optim.Optimizer, moved: list[str], groups_before: int) -> None:
    """After such a load."""
    title, count = type(optimizer).__name__, len(optimizer.param_groups)
    between = f"{title} and AdamW" if "use_muon" in optimizer.defaults else "its groups"
    scheduler = (
        f" It has {count} groups, not {groups_before}: make a scheduler after loading, if yours tells them apart."
    )
    if count != groups_before:
        _fit_schedulers(optimizer, groups_before)
    warnings.warn(
        f"The checkpoint splits the model between {between}, or stacks or decays it, in another way than this "
        f"optimizer did, for {listed(moved)}. The run goes on with the checkpoint's split; a new optimizer that does "
        f"not load it has the other.{scheduler * (count != groups_before)}",
        stacklevel=2,
    )


def _fit_schedulers(optimizer: torch.optim.Optimizer, groups_before: int) -> None:
    """They hold lists by group, and their own checkpoints restore only some. An optimizer does not know its own."""
    groups = optimizer.param_groups
    for each in gc.get_objects():
        if issubclass(type(each), LRScheduler) and getattr(each, "optimizer", None) is optimizer:
            for name, values in vars(each).items():
                if name == "base_lrs":
                    values[:] = [group.get("initial_lr", group["lr"]) for group in groups]
                elif (
                    name in ("lr_lambdas", "min_lrs") and len(values) == groups_before and len({*map(id, values)}) == 1
                ):
                    values[:] = values[:1] * len(groups)
