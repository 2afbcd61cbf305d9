"""Whole checkpoints: on their way out, on their way in, and for torch's classes."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from steepest.engine import fields
from steepest.engine.entries import AVERAGE, EMA, EMA_SHARE, EMA_STEPS, STEP, TRAINING_WEIGHTS, UNSTARTED
from steepest.optim import options, rates
from steepest.optim.checkpoint import averages, matching, origin, saved_state
from steepest.optim.checkpoint.template import Template
from steepest.optim.inputs import named_params
from steepest.optim.options import Group
from steepest.optim.state_maker import StateMaker
from steepest.rules import Rule

_OWN = ("params", "param_names", origin.FORMAT, origin.ALGORITHM)


def written(
    state_dict: dict[str, Any], rule: type[Rule], groups: Sequence[Group], is_inside: bool, for_all: bool
) -> dict[str, Any]:
    """From torch's packing of an optimizer's `groups` and state.

    Args:
        is_inside: Whether the model holds the average of `ema_decay`.
        for_all: Whether a parameter without any state gets its first values too. torch's classes take no partial one.
    """
    maker, states = StateMaker(), state_dict["state"]
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    pipelines = [options.pipeline_of(rule, group) for group in groups]
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        state, pipeline = states.get(key, {}), pipelines[index]
        if not isinstance(state, dict) or torch.nn.parameter.is_lazy(param):
            continue
        if (not state and for_all) or (state.keys() & {EMA, TRAINING_WEIGHTS} and STEP not in state):
            with torch.no_grad():
                first = maker.complete(name, param, None, pipeline).entries
            first[STEP].fill_(UNSTARTED if state else 0)
            state = {key: first[key] for key in first if key not in AVERAGE} | state
        if state:
            states[key] = averages.as_saved(param, state, pipeline)
    for group in state_dict["param_groups"]:
        # Without NumPy's scalars, which `torch.load(weights_only=True)` refuses.
        group.update({key: fields.plain(value) for key, value in group.items() if key not in _OWN})
        group.update(origin.stamp(rule) | ({origin.ALGORITHM: rule.__name__ + origin.INSIDE} if is_inside else {}))
        for name in options.UNSAVED:  # ZeroRedundancyOptimizer copies them into the groups
            group.pop(name, None)
    return state_dict


def read(
    saved: Mapping[str, Any], rule: type[Rule], own: Sequence[Group], requested: Set[str], template: Template
) -> tuple[list[Group], dict[Any, Any]]:
    """New groups and state for an optimizer whose groups are `own`. They share no tensor with `saved`.

    The `requested` options keep their values where the checkpoint has them off.
    """
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)[:5]}")
    saved_groups = [dict(origin.checked(group, rule)) for group in saved["param_groups"]]
    saved_states = averages.gathered(saved)
    averages.from_format_1(saved_groups, saved_states)
    pairs = matching.match(saved_groups, own)
    groups = [_merge(group, theirs, requested) for group, (theirs, _) in zip(own, pairs, strict=True)]
    options.check_groups(rule, groups)
    pipelines = [options.pipeline_of(rule, group) for group in groups]
    keys = [key for _, keys in pairs for key in keys]
    states: dict[Any, Any] = defaultdict(dict)
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        if entries := saved_state.present(saved_states.get(key) or {}):
            entries = template.take_back(name, param, entries, pipelines[index].table, pairs[index][0], own[index])
            saved_state.check_complete(name, param, entries, pipelines[index], pairs[index][0])
            averages.check_is_whole(name, param, entries, pairs[index][0])
            states[param] = saved_state.read(name, param, entries, pipelines[index])
    states.update({key: copy.deepcopy(saved_states[key]) for key in saved_states.keys() - set(keys)})
    return groups, states


def upgrade(defaults: Group, groups: Sequence[Group], states: dict[Any, Any], rule: type[Rule]) -> None:
    """In place, for an optimizer that an earlier release has pickled."""
    if not any(group.get(origin.FORMAT) == 1 for group in groups):
        return
    averages.from_format_1(groups, states)
    defaults.setdefault("ema_warmup", False)
    for name, _, param in named_params(groups):
        if EMA in (state := states.get(param, {})):
            state.update(averages.others_as_held(name, param, {key: state[key] for key in (EMA_STEPS, EMA_SHARE)}))
    for group in groups:
        group.update(origin.stamp(rule))


def _merge(own: Group, saved: Group, requested: Set[str]) -> Group:
    """The saved settings. What the checkpoint lacks, such as our options in torch's, keeps its value."""
    group = own | {key: _copied(value, own.get(key)) for key, value in saved.items() if key not in _OWN}
    group.update({name: own[name] for name in requested - options.switched_on(saved) if name in own})
    group["state_dtype"] = own["state_dtype"]  # the state is converted to it
    if rates.RELATIVE not in saved and "initial_lr" in saved:
        group[rates.RELATIVE] = float(saved["initial_lr"])
    return group


def _copied(value: Any, own: Any) -> Any:
    if isinstance(value, torch.Tensor):  # a rate that a captured graph follows must stay on its device
        return value.detach().to(own.device if isinstance(own, torch.Tensor) else value.device, copy=True)
    return copy.deepcopy(value)


def expanded(state_dict: dict[str, Any], rule: type[Rule], groups: Sequence[Group]) -> dict[str, Any]:
    """`state_dict` with every slot as torch's class keeps it."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    states = dict(state_dict["state"])
    plain: Group = {"state_dtype": None}
    pipelines = [options.pipeline_of(rule, group | plain | {"rounding": "nearest"}) for group in groups]
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        if states.get(key):
            states[key] = saved_state.read(name, param, states[key], pipelines[index])
    return {"state": states, "param_groups": [group | plain for group in state_dict["param_groups"]]}
