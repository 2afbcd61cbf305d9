"""`torch.distributed.checkpoint` reads only the keys that the loader has. So each saved group lists its others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest.checkpoint.matching import unwrapped
from steepest.checkpoint.origin import ALGORITHM, WITH
from steepest.formats.entries import EMA, EMA_SHARE, RESIDUAL, STEP
from steepest.settings.options import OF_THE_LOADER, Group

PLANNER = "give dcp.load planner=steepest.integrations.dcp.LoadPlanner()"
LONGEST_COUNT = 2**24  # below this a count is saved in float32
_ENTRIES = (EMA, EMA_SHARE, RESIDUAL)  # a missing slot is noticed by itself
_CHECKED_ELSEWHERE = ("wrappers", *OF_THE_LOADER)


def of(group: Group, states: Sequence[Any], optional: Mapping[str, Any]) -> str:
    """What follows the algorithm's name. `optional` has the defaults of the keys that a group may lack."""
    keys = [key for key in optional if key in group and key not in _CHECKED_ELSEWHERE]
    keys = [key for key in keys if repr(group[key]) != repr(optional[key])]
    keys += [f"{count} {key}" for key in _ENTRIES if (count := _count(key, states))]
    return WITH * bool(keys) + ", ".join(keys)


def _count(key: str, states: Sequence[Any]) -> int:
    return sum(isinstance(state, Mapping) and key in state for state in states)


def check(group: Group, states: Sequence[Any]) -> None:
    """Raise if a group that has come that way is not whole."""
    dropped = []
    for item in filter(None, group.get(ALGORITHM, "").partition(WITH)[2].split(", ")):
        count, _, key = item.rpartition(" ")
        if _count(key, states) < min(int(count), len(states)) if count else key not in group:
            dropped.append(key)
    counts = [state[STEP] for state in states if getattr(state.get(STEP), "dtype", None) == torch.float32]
    if ALGORITHM in group and any(count.abs() >= LONGEST_COUNT for count in counts):  # it has been rounded
        dropped.append(STEP)
    if dropped:
        raise ValueError(
            f"the checkpoint has {dropped}, which torch's planner has not read, because this optimizer lacks them or "
            f"their parameters are frozen: {PLANNER}"
        )


def check_groups(saved: Sequence[Group], own: Sequence[Group]) -> None:
    """torch gives each of the loader's groups the settings of the last saved one that shares a parameter with it."""
    theirs, ours = ([set(map(unwrapped, x.get("param_names", ()))) for x in groups] for groups in (saved, own))
    everyone = set().union(*theirs)
    if any((wanted - found) & everyone for found, wanted in zip(theirs, ours, strict=True)):
        raise ValueError(f"the checkpoint groups the parameters in another way than this optimizer: {PLANNER}")
