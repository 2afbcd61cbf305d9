"""The state of the functional form, and how a caller's nests become one item for each parameter."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

from steepest.engine import layout, routing
from steepest.engine.pipeline import STEP, Pipeline
from steepest.engine.routing import Item
from steepest.functional import nests
from steepest.functional.nests import Nest
from steepest.graph import widest_float


@dataclass(kw_only=True)
class State:
    """What a rule remembers between updates. It is a pytree, so it passes through `vmap` and `torch.compile`.

    Args:
        step: A nest of 0-d counts with the structure of the parameters, or one number for all.
        slots: For each of the rule's slots, a nest with the structure of the parameters.
    """

    step: Nest
    slots: dict[str, Nest]


_pytree.register_pytree_node(
    State,
    lambda state: ([state.step, state.slots], None),
    lambda values, _: State(**dict(zip(("step", "slots"), values, strict=True))),
    serialized_type_name="steepest.functional.State",
    flatten_with_keys_fn=lambda state: ([(_pytree.GetAttrKey(key), value) for key, value in vars(state).items()], None),
)
torch.serialization.add_safe_globals([State])


class Leaf(NamedTuple):
    given: Any  # the parameter as the caller holds it
    item: Item
    grad: torch.Tensor | None


def pack(params: Nest, given: Sequence[Any], states: Sequence[Mapping[str, Any]], pipeline: Pipeline) -> State:
    def nest(key: str) -> Nest:
        # A shaped slot that a parameter does not have is empty, so that every nest has the same structure.
        values = [state[key] if key in state else state[STEP].new_zeros(0) for state in states]
        return nests.rebuild(params, iter([nests.like(*pair) for pair in zip(given, values, strict=True)]))

    return State(step=nest(STEP), slots={name: nest(name) for name in _slot_names(pipeline)})


def _slot_names(pipeline: Pipeline) -> list[str]:
    return [*(slot.name for slot in pipeline.slots), *pipeline.shaped]


def unpack(params: Nest, grads: Nest, state: State, pipeline: Pipeline, in_place: bool) -> list[Leaf]:
    """Check everything, and pair the nests' leaves."""
    names = _slot_names(pipeline)
    if not isinstance(state, State):
        raise TypeError(f"state must be a functional.State, as functional.init returns; got {type(state).__name__}")
    if set(state.slots) != set(names):
        raise ValueError(f"state.slots has {list(state.slots)}, but {type(pipeline.rule).__name__} needs {names}")
    scalars = [STEP] + [slot.name for slot in pipeline.slots if slot.scalar]
    columns = {STEP: nests.leaves(params, state.step, "state.step", spread=True)}
    for name in names:
        columns[name] = nests.leaves(params, state.slots[name], f"state.slots[{name!r}]")
    pairs = zip(nests.leaves(params, params, "params"), nests.leaves(params, grads, "grads"), strict=True)
    leaves = []
    for place, ((path, given), (grad_path, grad)) in enumerate(pairs):
        param = nests.as_tensor(path, given, in_place)
        if grad is not None:
            grad = nests.as_tensor(grad_path, grad)
            param = param if in_place else _broadcast(param, grad)
            routing.check(path, param, grad, pipeline.rule)
        entries, shapes = {}, pipeline.shapes(param.shape)
        for key, column in columns.items():
            if key in scalars:
                entries[key] = _scalar(*column[place], param.device)
                continue
            if key in pipeline.shaped and key not in shapes:
                continue
            entries[key] = nests.as_tensor(*column[place], in_place)
            if key in shapes:
                if tuple(entries[key].shape) != shapes[key]:
                    raise ValueError(
                        f"{column[place][0]} must have the shape {shapes[key]}, got {tuple(entries[key].shape)}"
                    )
            elif grad is not None:
                entries[key] = entries[key] if in_place else _broadcast(entries[key], grad)
                layout.check_pair(path, param, f"slot {column[place][0]}", entries[key])
        leaves.append(Leaf(given, Item(path, 0, place, param, entries), grad))
    return _with_own_scalars(leaves, scalars) if in_place else leaves


def _with_own_scalars(leaves: list[Leaf], keys: Sequence[str]) -> list[Leaf]:
    """One count may stand for many parameters, and then cannot be the memory of each."""
    uses = Counter(leaf.item.state[key].data_ptr() for leaf in leaves for key in keys)

    def owned(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {**state, **{key: state[key].clone() for key in keys if uses[state[key].data_ptr()] > 1}}

    return [leaf._replace(item=leaf.item._replace(state=owned(leaf.item.state))) for leaf in leaves]


def _broadcast(tensor: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return tensor.expand(grad.shape) if tensor.ndim == 0 else tensor


def _scalar(path: str, value: Any, device: torch.device) -> torch.Tensor:
    """A count or a scalar slot, which a caller may give as any kind of number. It is copied only if it must be."""
    dtype = widest_float(device)
    if isinstance(value, (int, float)):
        return torch.full((), value, dtype=dtype, device=device)
    if not isinstance(value, torch.Tensor):
        value = nests.as_tensor(path, np.require(value, float, "W") if nests.is_numpy(value) else value)
    if value.ndim:
        raise ValueError(f"{path} must be one number, got shape {tuple(value.shape)}")
    return torch.Tensor.to(value, device, dtype)
