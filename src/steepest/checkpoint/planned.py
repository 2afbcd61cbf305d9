"""What our planner has loaded. `set_state_dict` passes on only what the optimizer had, so the rest travels with it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from steepest.checkpoint.origin import ALGORITHM, FORMAT
from steepest.settings.options import Group

STATE, GROUPS = "state", "param_groups"


class Loaded(int):
    """A group's format, or 0 if it is not ours. It leads to all of the optimizer's part of the checkpoint."""

    nest: Mapping[str, Any]
    left_over: Collection[str]  # the keys of a flattened one that are the loader's, without which torch would fail

    @staticmethod
    def of(version: int, nest: Mapping[str, Any], left_over: Collection[str]) -> "Loaded":
        loaded = Loaded(version)
        loaded.nest, loaded.left_over = nest, left_over
        return loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def whole(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str] | None]:
    """The checkpoint. If its groups are others than the loader's, also the names of the loader's parameters."""
    groups = given.get(GROUPS, ())
    if (loaded := next((x[FORMAT] for x in groups if isinstance(x.get(FORMAT), Loaded)), None)) is None:
        return dict(given), None
    names = [name for group in groups for name in group["params"]]
    if not all(isinstance(name, str) for name in names):  # it has not been through `set_state_dict`
        return {**given, GROUPS: list(map(_plain, groups))}, None
    nest = loaded.nest if STATE in loaded.nest else _unflattened(loaded, groups)
    wanted = set(names)
    saved = [_plain(group) for group in nest[GROUPS] if not wanted.isdisjoint(group["params"])]
    states = {name: state for name, state in nest[STATE].items() if name in wanted}
    homes = {name: index for index, group in enumerate(saved) for name in group["params"]}
    own = [{homes[name] for name in group["params"] if name in homes} for group in groups]
    is_regrouped = sum(map(len, own)) > len(saved) or any(len(each) > 1 for each in own)
    if is_regrouped and homes.keys() == wanted and all(ALGORITHM in group for group in saved):
        return {STATE: states, GROUPS: saved}, names
    if any(len(each) > 1 for each in own):
        raise ValueError("the checkpoint has several groups for parameters that this optimizer has in one")
    settings = [saved[min(each)] if each else _plain(group) for each, group in zip(own, groups, strict=True)]
    saved = [each | {"params": group["params"]} for each, group in zip(settings, groups, strict=True)]
    return {STATE: states, GROUPS: saved}, None


def _plain(group: Group) -> Group:
    return {key: int(x) if key == FORMAT else x for key, x in group.items() if key != FORMAT or x}


def _unflattened(loaded: Loaded, groups: Sequence[Group]) -> dict[str, Any]:
    """A flattened checkpoint has the settings for each parameter. Those with equal ones are taken for a group."""
    found: dict[str, dict[str, Group]] = {STATE: defaultdict(dict), GROUPS: defaultdict(dict)}
    for key, value in loaded.nest.items():
        part, _, rest = key.partition(".")
        if part in found and key not in loaded.left_over:
            name, _, entry = rest.rpartition(".")
            found[part][name][entry] = value
    alike: dict[tuple[int, str], Group] = {}
    for index, group in enumerate(groups):
        for name in filter(found[GROUPS].__contains__, group["params"]):
            settings = found[GROUPS][name]
            alike.setdefault((index, repr(sorted(settings.items()))), settings | {"params": []})["params"].append(name)
    return {STATE: found[STATE], GROUPS: list(alike.values())}
