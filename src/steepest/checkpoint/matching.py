"""Which saved group and which saved state belong to each of an optimizer's own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest.settings.options import Group

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


@functools.cache
def unwrapped(name: str) -> str:
    """Without what DDP, `torch.compile` and activation checkpointing add to a parameter's name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _names(groups: Sequence[Mapping[str, Any]]) -> list[list[str]] | None:
    """Each group's parameter names, if they are there and tell the parameters apart."""
    # Where `params` are strings, torch.distributed.checkpoint has put them in the loader's order already.
    if not all("param_names" in group and not any(isinstance(key, str) for key in group["params"]) for group in groups):
        return None
    names = [list(map(unwrapped, group["param_names"])) for group in groups]
    return names if len(set().union(*names)) == sum(len(group["params"]) for group in groups) else None


def by_keys(states: Mapping[Any, Any], keys: Sequence[Any]) -> dict[Any, Any]:
    """The saved states under the keys that the groups list. JSON and the like have turned numbers into text."""
    own = {str(key): key for key in keys}
    found = {own.get(str(key), key): state for key, state in states.items()}
    if len(found) < len(states):
        raise ValueError("the checkpoint has two states for one parameter, under its number and under that as text")
    listed = set(keys)
    for key, state in found.items():
        is_a_parameters = isinstance(state, Mapping) and (isinstance(key, int | torch.Tensor) or "step" in state)
        if key not in listed and (is_a_parameters or (isinstance(key, str) and key.isdigit())) and state:
            raise ValueError(
                f"the checkpoint has state under the key {key if isinstance(key, int | str) else 'of a tensor'!r}, "
                f"which is no parameter of its groups; they have {list(keys)[:3]} and so on"
            )
    return found


def match(saved: Sequence[Group], own: Sequence[Group]) -> list[tuple[Group, list[Any]]]:
    """For each of our groups the saved one, and the saved key of each of our parameters."""
    sizes, own_sizes = ([len(group["params"]) for group in groups] for groups in (saved, own))
    names, own_names = _names(saved), _names(own)
    by_name = names and own_names and set().union(*names) == set().union(*own_names)
    if len(saved) != len(own) or (not by_name and sizes != own_sizes):
        raise ValueError(f"the checkpoint's groups have {sizes} parameters, but the optimizer's have {own_sizes}")
    if not (by_name and names and own_names):
        return [(group, group["params"]) for group in saved]
    unused = list(zip(names, saved, strict=True))
    pairs = []
    for wanted in own_names:
        index = next((index for index, (found, _) in enumerate(unused) if set(found) == set(wanted)), None)
        if index is None:
            raise ValueError(f"the checkpoint groups its parameters differently: no group holds just {wanted}")
        found, group = unused.pop(index)
        keys = dict(zip(found, group["params"], strict=True))
        pairs.append((group, [keys[name] for name in wanted]))
    return pairs
