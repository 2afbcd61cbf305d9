"""The average of the weights in a checkpoint.

`torch.distributed.checkpoint` loads just the keys that the loader has, and stops at one that the checkpoint lacks. So
which keys are saved follows from the options alone, wherever that loses nothing, and they are those of format 1.
"""

from collections.abc import Mapping
from typing import Any

import torch

from steepest.checkpoint.manifest import PLANNER
from steepest.checkpoint.matching import unwrapped
from steepest.checkpoint.origin import ALGORITHM, INSIDE
from steepest.compiler.pipeline import Pipeline
from steepest.distributed import shards
from steepest.formats import average
from steepest.formats.entries import EMA, EMA_ROWS, EMA_SHARE, EMA_STEPS, EMA_TIME, TRAINING_WEIGHTS
from steepest.internals import sharding
from steepest.settings.options import Group
from steepest.tensors import layout
from steepest.tensors.devices import widest_float
from steepest.trace.graph import Level

BY_NAME = "steepest_training_weights"
"""The key under which a trainer's checkpoint has the weights that its model's file has only the average of."""
_NO_ROWS = -1.0  # in place of their times, for a parameter of a lazy group that is not stepped by rows


def as_saved(param: torch.Tensor, state: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    saved = dict(state)
    if EMA_TIME in saved and param.ndim and not shards.is_sharded(param):
        saved.setdefault(EMA_ROWS, saved[EMA_TIME].new_full(param.shape[:1], _NO_ROWS))
    if not pipeline.table.averaged or EMA_SHARE not in saved:
        return saved
    steps, share = saved[EMA_STEPS], saved[EMA_SHARE]
    is_usual = (steps <= 0) | (share == average.share_at(steps, pipeline.ema_decay, pipeline.ema_warmup))
    if torch.__version__ >= "2.10" and (not layout.is_plain(share) or is_usual):  # before, flattening needs every key
        del saved[EMA_SHARE]
    return saved


def others_as_held(name: str, param: Any, others: dict[str, Any]) -> dict[str, Any]:
    """Copies of the entries that no step reads, on the parameter's device and cut as it is."""
    part = sharding.local(param)
    if EMA_ROWS in others:
        average.check_rows(name, others, part)
        if (others[EMA_ROWS] == _NO_ROWS).all():
            del others[EMA_ROWS]
    for key in others.keys() & {EMA_STEPS, EMA_SHARE, EMA_TIME, EMA_ROWS}:
        others[key] = torch.as_tensor(others[key]).to(widest_float(part.device)).to(part.device)
    for key in others.keys() & {EMA, TRAINING_WEIGHTS}:
        layout.check_pair(name, param, f"state {key!r}", value := others[key], devices=False)
        value = shards.Shard(param).cut(value, Level.ELEMENT) if shards.is_sharded(param) else value
        others[key] = shards.like(param, layout.copy_like(part.detach(), value))
    return others


def gathered(saved: Mapping[str, Any]) -> dict[Any, Any]:
    """The checkpoint's states, each with the entries that a trainer has put elsewhere."""
    states, weights = dict(saved["state"]), saved.get(BY_NAME, {})
    for group in saved["param_groups"] if weights else ():
        for key, name in zip(group["params"], map(unwrapped, group["param_names"]), strict=True):
            if name in weights:
                states[key] = {**states.get(key, {}), TRAINING_WEIGHTS: weights[name]}
    return states


def check_is_whole(name: str, param: torch.Tensor, state: Mapping[str, Any], group: Group) -> None:
    """Raise if `torch.distributed.checkpoint` has dropped an entry that the run cannot go on without."""
    if EMA in state and TRAINING_WEIGHTS not in state and INSIDE in group.get(ALGORITHM, ""):
        raise ValueError(
            f"the checkpoint was saved inside ema_weights(), so its model has the average, and the training weights of "
            f"{name} were not read: {PLANNER}"
        )
    if EMA_TIME in state and EMA_ROWS not in state and param.ndim and not shards.is_sharded(param):
        raise ValueError(
            f"the checkpoint lacks {EMA_ROWS!r} for {name}, as after flatten_optimizer_state_dict: {PLANNER}"
        )
