"""Reads checkpoints, ours and torch's.

The layout is torch's, `state` and `param_groups` and nothing else, because `torch.distributed.checkpoint`
drops any other key. So the format's version, the algorithm and the options are keys of each group.
"""

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from steepest.engine import fields, layout, state
from steepest.engine.pipeline import EMA, EMA_STARTED, STEP, Gate, Pipeline
from steepest.optim import options, rates, shards
from steepest.optim.options import Group
from steepest.optim.stepper import named_params
from steepest.rules import Rule

VERSION = 1
FORMAT, ALGORITHM = "steepest_format", "steepest_algorithm"
_WRAPPERS = ("module", "_orig_mod")  # what DDP and torch.compile add to names
_OWN = ("params", "param_names", FORMAT, ALGORITHM)


def stamp(rule: type[Rule]) -> Group:
    return {FORMAT: VERSION, ALGORITHM: rule.__name__}


def portable(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Without NumPy's scalars, which `torch.load(weights_only=True)` refuses."""
    for group in state_dict["param_groups"]:
        group.update({key: fields.plain(value) for key, value in group.items() if key not in _OWN})
        for name in options.UNSAVED:  # ZeroRedundancyOptimizer copies them into the groups
            group.pop(name, None)
    return state_dict


def read(
    saved: Mapping[str, Any], rule: type[Rule], own: Sequence[Group], requested: Set[str]
) -> tuple[list[Group], dict[Any, Any]]:
    """New groups and state for an optimizer whose groups are `own`. They share no tensor with `saved`.

    The `requested` options keep their values where the checkpoint has them off.
    """
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)[:5]}")
    for group in saved["param_groups"]:
        _check_origin(group, rule)
    pairs = _match(saved["param_groups"], own)
    groups = [_merge(group, theirs, rule, requested) for group, (theirs, _) in zip(own, pairs, strict=True)]
    options.check_groups(rule, groups)
    pipelines = [options.pipeline_of(rule, group, Gate()) for group in groups]
    keys = [key for _, keys in pairs for key in keys]
    states: dict[Any, Any] = defaultdict(dict)
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        if entries := _present(saved["state"].get(key) or {}):
            _check_complete(name, param, entries, pipelines[index], pairs[index][0])
            states[param] = _read_state(name, param, entries, pipelines[index])
    states.update({key: copy.deepcopy(saved["state"][key]) for key in saved["state"].keys() - set(keys)})
    return groups, states


@functools.cache
def _torch_arguments() -> dict[str, set[str]]:
    classes = {name: cls for name, cls in vars(torch.optim).items() if isinstance(cls, type) and name != "Optimizer"}
    arguments = {name: set(inspect.signature(cls).parameters) - {"params"} for name, cls in classes.items()}
    return arguments | {"AdamW": arguments["Adam"]}


def _check_origin(group: Mapping[str, Any], rule: type[Rule]) -> None:
    if group.get(FORMAT, VERSION) > VERSION:
        raise ValueError(f"the checkpoint has format {group[FORMAT]}, newer than {VERSION}: upgrade steepest")
    name = rule.__name__
    origin = group[ALGORITHM] if ALGORITHM in group else _torch_origin(group, name)
    if origin != name:
        raise ValueError(f"the checkpoint is of another algorithm: {origin}, not {name}")


def _torch_origin(group: Mapping[str, Any], expected: str) -> str:
    """torch does not record the class, but a group's keys tell. An old checkpoint lacks the newer ones."""
    arguments = _torch_arguments()
    keys = group.keys() & set().union(*arguments.values())
    candidates = [name for name in arguments if keys == arguments[name]]
    candidates = candidates or [name for name in arguments if keys <= arguments[name]]
    if not candidates:  # the user's own keys may be another class's arguments
        most = max((len(known) for known in arguments.values() if known < keys), default=0)
        candidates = [name for name, known in arguments.items() if known < keys and len(known) == most]
    if expected == "AdamW" and group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        candidates = [name for name in candidates if name != "AdamW"]
    if expected in candidates:
        return expected
    return " or ".join(candidates) or f"one with the settings {sorted(keys)}"


def _names(groups: Sequence[Mapping[str, Any]]) -> list[list[str]] | None:
    """Each group's parameter names, if they are there and tell the parameters apart."""
    # Where `params` are strings, torch.distributed.checkpoint has put them in the loader's order already.
    if not all("param_names" in group and not any(isinstance(key, str) for key in group["params"]) for group in groups):
        return None
    names = [
        [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in group["param_names"]]
        for group in groups
    ]
    return names if len(set().union(*names)) == sum(len(group["params"]) for group in groups) else None


def _match(saved: Sequence[Group], own: Sequence[Group]) -> list[tuple[Group, list[Any]]]:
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


def _merge(own: Group, saved: Group, rule: type[Rule], requested: Set[str]) -> Group:
    """The saved settings. What the checkpoint lacks, such as our options in torch's, keeps its value."""
    group = own | {key: _copied(value, own.get(key)) for key, value in saved.items() if key not in _OWN}
    group.update({name: own[name] for name in requested - options.switched_on(saved)})
    group["state_dtype"] = own["state_dtype"]  # the state is converted to it
    if ALGORITHM not in saved and rule.__name__ == "AdamW":
        group["decoupled_weight_decay"] = True  # as torch's AdamW does with a checkpoint of Adam
    if rates.RELATIVE not in saved and "initial_lr" in saved:
        group[rates.RELATIVE] = float(saved["initial_lr"])
    return group


def _copied(value: Any, own: Any) -> Any:
    if isinstance(value, torch.Tensor):  # a rate that a captured graph follows must stay on its device
        return value.detach().to(own.device if isinstance(own, torch.Tensor) else value.device, copy=True)
    return copy.deepcopy(value)


def _present(entries: Mapping[str, Any]) -> dict[str, Any]:
    """torch's SGD saves None for a buffer that it lacks, and a flattened distributed checkpoint gives {} for one."""
    return {
        key: value
        for key, value in entries.items()
        if value is not None and not (isinstance(value, dict) and not value)
    }


def _check_complete(name: str, param: torch.Tensor, saved: Mapping[str, Any], pipeline: Pipeline, group: Group) -> None:
    """Raise unless `saved` has a count and every slot: a zero in place of one can make a step of any size."""
    rule = pipeline.rule
    if torch.nn.parameter.is_lazy(param):
        raise ValueError(f"the checkpoint has state for {name}, which has no shape yet: load the model's weights first")
    missing = [slot.name for slot in pipeline.slots if not state.has(saved, slot)]
    missing += [key for key in pipeline.shapes(param.shape) if key not in saved]
    if missing and any(
        isinstance(saved[key], torch.Tensor) for key in saved.keys() - state.known_keys(pipeline) - {EMA, EMA_STARTED}
    ):
        raise ValueError(f"the checkpoint is of another algorithm: {name} has the state {list(saved)}, not {missing}")
    if ALGORITHM in group or not rule._needs_count():
        missing = [key for key in missing if not _can_be_switched_off(rule, key)]
    if STEP not in saved and rule._needs_count():
        missing.append(STEP)
    if missing:
        advice = "it is damaged or of another algorithm; to start a parameter afresh, delete all of its state"
        if missing == [STEP] and STEP in group:
            advice = f"its group has one; if the algorithm is {type(rule).__name__}, copy that into each one's state"
        raise ValueError(f"the checkpoint lacks {missing} for {name}, which has only {list(saved)}: {advice}")
    count = shards.local(saved.get(STEP, 0))
    if isinstance(count, torch.Tensor) and count.numel() == 1:
        count = count.item() if layout.is_plain(count) else 0
    if isinstance(count, int | float) and not (count >= 0 and count % 1 == 0):
        raise ValueError(f"the checkpoint's {STEP!r} of {name} must be a whole number, 0 or more, got {count}")


def _can_be_switched_off(rule: Rule, slot: str) -> bool:
    """Then a run that switched it on after the parameter's last step does not have it yet, as with `amsgrad`."""
    values, all_slots = fields.of(rule), rule.slots().keys()
    switches = [name for name, value in values.items() if isinstance(value, int | float | torch.Tensor)]
    variants = (fields.unchecked(type(rule), values | {name: 0}).slots().keys() for name in switches)
    return any(slot not in slots and slots < all_slots for slots in variants)


def _read_state(name: str, param: torch.Tensor, saved: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    others = saved.keys() - state.known_keys(pipeline)
    given = shards.local_state(name, param, {key: saved[key] for key in saved.keys() - others}, pipeline)
    try:
        state.check(name, shards.local(param), given, pipeline, param.shape, devices=False)
    except ValueError as error:
        raise ValueError(f"the checkpoint does not fit: {error}") from None
    with torch.no_grad():
        entries = state.converted(shards.local(param), given, pipeline, param.shape, copy=True)
        return shards.sharded_state(param, entries, pipeline) | {key: copy.deepcopy(saved[key]) for key in others}


def expanded(state_dict: dict[str, Any], rule: type[Rule], groups: Sequence[Group]) -> dict[str, Any]:
    """`state_dict` with every slot as torch's class keeps it."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    states = dict(state_dict["state"])
    plain: Group = {"state_dtype": None}
    pipelines = [options.pipeline_of(rule, group | plain | {"rounding": "nearest"}, Gate()) for group in groups]
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        if states.get(key):
            states[key] = _read_state(name, param, states[key], pipelines[index])
    return {"state": states, "param_groups": [group | plain for group in state_dict["param_groups"]]}
