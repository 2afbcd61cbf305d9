"""The state of the functional form, and how a caller's pytrees become one leaf for each parameter."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from steepest import internals
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import STEP, SlotSpec
from steepest.functional import trees
from steepest.runtime import routing
from steepest.state import forms
from steepest.tensors.devices import widest_float
from steepest.tensors.pytrees import PyTree
from steepest.trace.graph import Level

Shared = dict[str, torch.Tensor]
"""The shared slots, which belong to no leaf."""


@dataclass(kw_only=True)
class State:
    """What a rule remembers between updates. It is a pytree, so it passes through `vmap` and `torch.compile`.

    Args:
        step: A pytree of 0-d counts with the structure of the parameters, or one number for all.
        slots: For each slot, a pytree with the structure of the parameters; for a shared slot, its number.
    """

    step: PyTree
    slots: dict[str, PyTree]


internals.pytree.register_pytree_node(
    State,
    lambda state: ([state.step, state.slots], None),
    lambda values, _: State(**dict(zip(("step", "slots"), values, strict=True))),
    serialized_type_name="steepest.functional.State",
    flatten_with_keys_fn=lambda state: (
        [(internals.pytree.GetAttrKey(key), value) for key, value in vars(state).items()],
        None,
    ),
)


class Leaf(NamedTuple):
    """One parameter with its gradient and state, all as tensors."""

    path: str
    given: Any  # the parameter as the caller holds it
    param: torch.Tensor
    grad: torch.Tensor | None
    state: dict[str, torch.Tensor]


def pack(
    params: PyTree, given: Sequence[Any], states: Sequence[Mapping[str, Any]], shared: Shared, slots: Sequence[SlotSpec]
) -> State:
    def tree(key: str) -> PyTree:
        if key in shared:
            return trees.like(given[0] if given else None, shared[key])
        # A slot that a parameter does not have is empty, so that every pytree has the same structure.
        values = [state[key] if key in state else state[STEP].new_zeros(0) for state in states]
        return trees.rebuild(params, [trees.like(*pair) for pair in zip(given, values, strict=True)])

    return State(step=tree(STEP), slots={slot.name: tree(slot.name) for slot in slots})


def unpack(
    params: PyTree, grads: PyTree, state: State, pipeline: Pipeline, in_place: bool
) -> tuple[list[Leaf], Shared]:
    """Pair the pytrees' leaves. Whether a leaf's tensors fit each other is for `operands` to check."""
    names, table = [slot.name for slot in pipeline.table.slots], pipeline.table
    if not isinstance(state, State):
        raise TypeError(f"state must be a functional.State, as functional.init returns; got {type(state).__name__}")
    if set(state.slots) != set(names):
        raise ValueError(f"state.slots has {list(state.slots)}, but {type(pipeline.rule).__name__} needs {names}")
    scalars = [STEP] + [slot.name for slot in table.slots if slot.scalar and not slot.shared]
    columns = {STEP: trees.paired(params, state.step, "state.step", spread=True)}
    for name in [name for name in names if name not in table.shared]:
        columns[name] = trees.paired(params, state.slots[name], f"state.slots[{name!r}]")
    pairs = zip(trees.paired(params, params, "params"), trees.paired(params, grads, "grads"), strict=True)
    leaves = []
    for index, ((path, given), (grad_path, grad)) in enumerate(pairs):
        param = trees.as_tensor(path, given, in_place)
        grad = None if grad is None else trees.as_tensor(grad_path, grad)
        param = param if in_place else _broadcast(param, grad)
        entries, own = {}, pipeline.at(param.shape, path)
        for key in [key for key in columns if key in own.table.entries]:
            where, value = columns[key][index]
            entries[key] = (
                _scalar(where, value, param.device) if key in scalars else trees.as_tensor(where, value, in_place)
            )
            if own.level(key) is Level.ELEMENT:
                entries[key] = entries[key] if in_place else _broadcast(entries[key], grad)
        leaves.append(Leaf(path, given, param, grad, entries))
    if in_place:
        _give_own_scalars(leaves, scalars)
    device = leaves[0].param.device if leaves else torch.device("cpu")
    return leaves, {name: _scalar(f"state.slots[{name!r}]", state.slots[name], device) for name in table.shared}


def operands(leaf: Leaf, index: int, pipeline: Pipeline) -> Operands:
    """Of a leaf that has a gradient. Raises if its tensors do not fit."""
    assert leaf.grad is not None
    routing.check(leaf.path, leaf.param, leaf.grad, pipeline)
    own, shape = pipeline.at(leaf.param.shape), leaf.param.shape
    for key in [slot.name for slot in own.table.slots if not slot.scalar]:
        role = f"slot state.slots[{key!r}]{leaf.path[len('params') :]}"
        entry, wanted = own.table.entries[key], own.shape(key, shape, shape)
        forms.check_entry(leaf.path, role, leaf.param, entry, leaf.state[key], wanted)
    return Operands(leaf.path, leaf.param, leaf.grad, leaf.state, seed=index)


def _give_own_scalars(leaves: list[Leaf], keys: Sequence[str]) -> None:
    """One count may stand for many parameters, and then cannot be the memory of each."""
    found = [(leaf.state, key) for leaf in leaves for key in keys if key in leaf.state]
    uses = Counter([state[key].data_ptr() for state, key in found])
    for state, key in found if len(uses) < len(found) else ():
        if uses[state[key].data_ptr()] > 1:
            state[key] = state[key].clone()


def _broadcast(tensor: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    return tensor.expand(grad.shape) if grad is not None and tensor.ndim == 0 else tensor


def _scalar(path: str, value: Any, device: torch.device) -> torch.Tensor:
    """A count or a scalar slot, which a caller may give as any kind of number. It is copied only if it must be."""
    dtype = widest_float(device)
    if isinstance(value, (int, float)):
        return torch.full((), value, dtype=dtype, device=device)
    if not isinstance(value, torch.Tensor):
        value = trees.as_tensor(path, np.require(value, float, "W") if trees.is_numpy(value) else value)
    if value.ndim:
        raise ValueError(f"{path} must be one number, got shape {tuple(value.shape)}")
    return torch.Tensor.to(value, device, dtype)
