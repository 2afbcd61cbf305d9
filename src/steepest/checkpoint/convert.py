"""Whole checkpoints: on their way out, on their way in, and for torch's classes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from steepest.checkpoint import averages, format_1, libraries, manifest, matching, origin, outline, saved_state
from steepest.checkpoint.template import Template
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import AVERAGE, EMA, EMA_STEPS, MOVED, STEP, TRAINING_WEIGHTS, UNSTARTED
from steepest.internals import sharding
from steepest.rules import SparseAdam, fields, wrapped
from steepest.settings import learning_rates, options, parsing
from steepest.settings.algorithm import Algorithm
from steepest.settings.groups import check_groups, named_params, pipeline_of
from steepest.settings.options import Group
from steepest.state.maker import StateMaker
from steepest.tensors.layout import is_plain

_COUNTS = (STEP, EMA_STEPS, MOVED)
_OWN = ("params", "param_names", origin.FORMAT, origin.ALGORITHM)


class Layout(NamedTuple):
    """What decides the state of an optimizer's parameters, beside its groups."""

    algorithm: Algorithm
    as_stepped: Callable[[list[Group]], list[Group]]
    split_keys: Group  # in which the groups of a class that splits a model say how, with their defaults

    def pipelines(self, groups: Sequence[Group]) -> dict[torch.Tensor, Pipeline]:
        meant = [group | parsing.texts_in(group, self.algorithm.of(group), {}) for group in groups]
        stepped = [(each["params"], pipeline_of(self.algorithm, each)) for each in self.as_stepped(meant)]
        return {param: pipeline for params, pipeline in stepped for param in params}


def _keys(state_dict: Mapping[str, Any]) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def written(
    state_dict: dict[str, Any],
    layout: Layout,
    groups: Sequence[Group],
    template: Template,
    is_inside: bool,
    for_all: bool,
) -> dict[str, Any]:
    """From torch's packing of an optimizer's `groups` and state.

    Args:
        is_inside: Whether the model holds the average of `ema_decay`.
        for_all: Whether a parameter without any state gets its first values too. torch's classes take no partial one.
    """
    maker, states, pipelines, given = StateMaker(), state_dict["state"], layout.pipelines(groups), {}
    for (name, _, param), key in zip(named_params(groups), _keys(state_dict), strict=True):
        if not isinstance(state := states.get(key, {}), dict) or torch.nn.parameter.is_lazy(param):
            continue
        if (not state and for_all) or (state.keys() & {EMA, TRAINING_WEIGHTS} and STEP not in state):
            with torch.no_grad():
                first = maker.complete(name, param, None, pipelines[param]).entries
            first[STEP].fill_(UNSTARTED if state else 0)
            state = {key: first[key] for key in first if key not in AVERAGE} | state
        elif STEP in state and isinstance(pipelines[param].rule, wrapped.Wrapped):
            state = _with_slots_of_wrappers(name, param, state, pipelines[param], maker)
        if state:
            given[param] = states[key] = _as_saved(param, state, pipelines[param])
    template.give_out(given)
    as_text = options.TABLE if sharding.is_gathering() else ()  # which cannot gather or offload a dtype
    optional = options.OPTIONAL | fields.optional(layout.algorithm.rule) | layout.split_keys
    for group in state_dict["param_groups"]:
        # Without NumPy's scalars, which `torch.load(weights_only=True)` refuses.
        group.update({key: fields.plain(value) for key, value in group.items() if key not in _OWN})
        group.update({key: str(group[key]) for key in as_text if isinstance(group.get(key), torch.dtype)})
        group.update(origin.stamp(layout.algorithm, group))
        own = [states.get(key) for key in group["params"]]
        group[origin.ALGORITHM] += origin.INSIDE * is_inside + manifest.of(group, own, optional)
        for name in options.OF_THE_MACHINE:  # ZeroRedundancyOptimizer copies them into the groups
            group.pop(name, None)
    outline.fit_to_whole(state_dict)
    return state_dict


def _as_saved(param: torch.Tensor, state: Group, pipeline: Pipeline) -> Group:
    """With its counts in float32 where that holds them, since MPS takes no float64."""
    state = averages.as_saved(param, state, pipeline)
    if type(wrapped.parts_of(pipeline.rule)[0]) is SparseAdam:
        return state  # torch's would compute its bias correction in the count's dtype
    counts = {key: state[key] for key in _COUNTS if getattr(state.get(key), "dtype", None) == torch.float64}
    counts = {key: x for key, x in counts.items() if is_plain(x) and not x.requires_grad}
    return state | {key: x.float() for key, x in counts.items() if abs(x.item()) < manifest.LONGEST_COUNT}


def _with_slots_of_wrappers(
    name: str, param: torch.Tensor, state: Group, pipeline: Pipeline, maker: StateMaker
) -> Group:
    """A group may have got a wrapper since the parameter's last step."""
    table, own = pipeline.at(param.shape).table, wrapped.parts_of(pipeline.rule)[0].slots()
    missing = [slot for slot in table.slots if slot.name not in own and not table.found(slot, state)]
    with torch.no_grad():
        first = maker.complete(name, param, None, pipeline).entries if missing else {}
    return state | {entry.key: first[entry.key] for slot in missing for entry in table.found(slot, first)}


def read(
    saved: Mapping[str, Any], layout: Layout, own: Sequence[Group], requested: Set[str], template: Template
) -> tuple[list[Group], dict[Any, Any]]:
    """New groups and state for an optimizer whose groups are `own`. They share no tensor with `saved`.

    The `requested` options keep their values where the checkpoint has them off.
    """
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)[:5]}")
    found, is_ours = saved["state"].values(), any(origin.ALGORITHM in group for group in saved["param_groups"])
    library = None if is_ours else libraries.of(saved["param_groups"], found)
    saved_groups = [dict(origin.checked(x, layout.algorithm.rule, library, found)) for x in saved["param_groups"]]
    as_saved = {key: group for group in saved["param_groups"] for key in group["params"]}
    saved_states = averages.gathered({**saved, "state": matching.by_keys(saved["state"], _keys(saved))})
    format_1.upgrade_averages(saved_groups, saved_states)
    pairs = matching.match(saved_groups, own)
    groups = [_merge(mine, theirs, layout.algorithm, requested) for mine, (theirs, _) in zip(own, pairs, strict=True)]
    check_groups(layout.algorithm, layout.as_stepped(groups))
    pipelines, keys = layout.pipelines(groups), [key for _, keys in pairs for key in keys]
    states: dict[Any, Any] = defaultdict(dict)
    for (name, index, param), key in zip(named_params(groups), keys, strict=True):
        if entries := saved_state.present(saved_states.get(key) or {}):
            pipeline, (theirs, _) = pipelines[param], pairs[index]
            entries = dict(library.state(entries, as_saved[key], param)) if library else entries
            averages.check_is_whole(name, param, entries, theirs)
            entries = format_1.recoded(name, param, entries, pipeline) if format_1.is_of(theirs) else entries
            entries = template.take_back(name, param, entries, pipeline.table, theirs, own[index])
            saved_state.check_complete(name, param, entries, pipeline, theirs)
            states[param] = saved_state.read(name, param, entries, pipeline)
            saved_state.check_values(name, entries, pipeline.table)
    _check_is_whole(own, pairs, saved_states, template)
    states.update({key: copy.deepcopy(saved_states[key]) for key in saved_states.keys() - set(keys)})
    return groups, states


def _check_is_whole(
    own: Sequence[Group], pairs: Sequence[tuple[Group, list[Any]]], states: Mapping[Any, Any], template: Template
) -> None:
    """After `torch.distributed.checkpoint`, which has names for numbers, or has loaded into our own `state_dict()`."""
    is_by_name = any(isinstance(key, str) and key in states for _, keys in pairs for key in keys)
    if is_by_name:
        manifest.check_groups([theirs for theirs, _ in pairs], own)
    for mine, (theirs, keys) in zip(own, pairs, strict=True):
        found = [saved_state.present(states.get(key) or {}) for key in keys]
        if is_by_name or any(map(template.was_loaded_into, mine["params"], found)):
            # The state of a trained parameter is missing as a whole only if the user has allowed that.
            trained = [param.requires_grad for param in mine["params"]]
            manifest.check(theirs, [x for x, is_trained in zip(found, trained, strict=True) if x or not is_trained])


def _merge(own: Group, saved: Group, algorithm: Algorithm, requested: Set[str]) -> Group:
    """The saved settings. What the checkpoint lacks, such as our options in torch's, keeps its value."""
    origin.check_wrappers(saved, own, algorithm)
    saved = format_1.settings(saved, own, algorithm.rule) | saved | parsing.texts_in(saved, algorithm.of(own), own)
    group = own | {key: _copied(value, own.get(key)) for key, value in saved.items() if key not in _OWN}
    group.update({name: own[name] for name in requested - options.switched_on(algorithm.rule, saved) if name in own})
    group["state_dtype"] = own["state_dtype"]  # the state is converted to it
    for name in saved.keys() & options.OF_THE_LOADER - {*fields.names(algorithm.rule)}:
        group[name] = own.get(name, options.OPTIONAL[name])
    algorithm.settle(group, {})
    if learning_rates.RELATIVE not in saved and "initial_lr" in saved:
        group[learning_rates.RELATIVE] = float(saved["initial_lr"])
    return group


def _copied(value: Any, own: Any) -> Any:
    if isinstance(value, torch.Tensor):  # a rate that a captured graph follows must stay on its device
        return value.detach().to(own.device if isinstance(own, torch.Tensor) else value.device, copy=True)
    return copy.deepcopy(value)


def upgrade(defaults: Group, groups: Sequence[Group], states: dict[Any, Any], layout: Layout) -> None:
    """In place, for an optimizer that an earlier release has pickled."""
    if not any(map(format_1.is_of, groups)):
        return
    format_1.upgrade_averages(groups, states)
    defaults.update({} if defaults["ema_decay"] is None else {"ema_warmup": defaults.get("ema_warmup", False)})
    pipelines = layout.pipelines([defaults | group for group in groups])
    for name, _, param in named_params(groups):
        if state := states.get(param):
            state = states[param] = format_1.recoded(name, param, state, pipelines[param])
            others = {key: state[key] for key in AVERAGE if key in state and key != EMA}
            state.update(averages.others_as_held(name, param, others))
    for group in groups:
        group.update(origin.stamp(layout.algorithm, group))


def expanded(state_dict: dict[str, Any], layout: Layout, groups: Sequence[Group]) -> dict[str, Any]:
    """`state_dict` with every slot as torch's class keeps it."""
    states = dict(state_dict["state"])
    plain: Group = {"state_dtype": None}
    pipelines = layout.pipelines([group | plain | {"rounding": "nearest"} for group in groups])
    for (name, _, param), key in zip(named_params(groups), _keys(state_dict), strict=True):
        if states.get(key):
            state = saved_state.read(name, param, states[key], pipelines[param])
            states[key] = _as_saved(param, state, pipelines[param])
    return {"state": states, "param_groups": [group | plain for group in state_dict["param_groups"]]}
