"""Updates as functions. They run on the same plans as the classes."""

import contextlib
from collections.abc import Sequence

import torch

from steepest import internals
from steepest.compiler.clipping import Clipping
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import PARAM, STEP
from steepest.functional import in_place, recorded, trees
from steepest.functional.recorded import Stepped
from steepest.functional.state import Leaf, Shared, State, operands, pack, unpack
from steepest.rules import Rule, fields
from steepest.state import forms
from steepest.tensors import layout
from steepest.tensors.devices import is_capturing
from steepest.tensors.pytrees import PyTree
from steepest.trace.graph import Level


def _pipeline(rule: Rule, max_grad_norm: float | None = None, differentiable: bool = False) -> Pipeline:
    if not torch.compiler.is_compiling():
        fields.check_rule(rule)
    return Pipeline.of(rule, Clipping.of(max_grad_norm), differentiable=differentiable)


def init(rule: Rule, params: PyTree) -> State:
    """The state before the first update, for any pytree of tensors or NumPy arrays."""
    pipeline = _pipeline(rule)
    leaves = trees.paired(params, params, "params")
    states = [forms.fresh(path, trees.as_tensor(path, leaf), pipeline) for path, leaf in leaves]
    device = states[0][STEP].device if states else torch.device("cpu")
    shared = {name: forms.first_shared(name, pipeline, device) for name in pipeline.table.shared}
    return pack(params, [leaf for _, leaf in leaves], states, shared, pipeline.table.slots)


def update(
    rule: Rule,
    params: PyTree,
    grads: PyTree,
    state: State,
    *,
    max_grad_norm: float | None = None,
    differentiable: bool = False,
) -> tuple[PyTree, State]:
    """The new parameters and state. The arguments are left as they are.

    A gradient of `None` leaves its parameter alone. A 0-d parameter or slot broadcasts to its gradient's shape.

    Args:
        max_grad_norm: Clip by one L2 norm over the whole pytree.
        differentiable: Let gradients flow to the parameters, gradients, state and tensor-valued fields of the rule.
    """
    pipeline = _pipeline(rule, max_grad_norm, differentiable)
    leaves, shared = unpack(params, grads, state, pipeline, in_place=False)
    active = {index: operands(leaf, index, pipeline) for index, leaf in enumerate(leaves) if leaf.grad is not None}
    with contextlib.nullcontext() if differentiable else torch.no_grad():
        if active and (differentiable or not _is_plain(active, shared)):
            stepped = _recorded(pipeline, active, shared)
        else:
            stepped = _on_kernels(pipeline, leaves, shared) if active else {None: shared}
    new = []
    for index, leaf in enumerate(leaves):
        values = {PARAM: leaf.param, **leaf.state} if leaf.grad is None else stepped[index]
        new.append(values if differentiable else {key: value.detach() for key, value in values.items()})
    given = [leaf.given for leaf in leaves]
    new_params = trees.rebuild(params, [trees.like(old, own[PARAM]) for old, own in zip(given, new, strict=True)])
    shared = {name: x if differentiable else x.detach() for name, x in stepped[None].items()}
    return new_params, pack(params, given, new, shared, pipeline.table.slots)


def update_(rule: Rule, params: PyTree, grads: PyTree, state: State, *, max_grad_norm: float | None = None) -> None:
    """`update` in place, on the fused kernels. NumPy arrays are stepped where they lie, with no copy."""
    _update_in_place(rule, params, grads, state, max_grad_norm)


@internals.outside_dynamo
def _update_in_place(rule: Rule, params: PyTree, grads: PyTree, state: State, max_grad_norm: float | None) -> None:
    pipeline = _pipeline(rule, max_grad_norm)
    with torch.no_grad():
        leaves, shared = unpack(params, grads, state, pipeline, in_place=True)
    # A count or scalar slot that could not be stepped where it lay is a copy, which takes its place.
    scalars = tuple([slot for slot in pipeline.table.slots if slot.scalar])
    states = [leaf.state for leaf in leaves]
    as_stepped = pack(params, [leaf.given for leaf in leaves], states, shared, scalars)
    state.step, state.slots = as_stepped.step, state.slots | as_stepped.slots
    in_place.step_(pipeline, leaves, shared)


def _is_plain(active: dict[int, Operands], shared: Shared) -> bool:
    """Whether there is memory to run a kernel on. Under a transform or a capture, torch must see each operation."""
    if torch.compiler.is_compiling() or internals.is_transforming():
        return False
    tensors = [tensor for each in active.values() for tensor in (each.param, each.grad, *each.state.values())]
    return not is_capturing(tensors[0].device) and all(map(layout.is_plain, [*tensors, *shared.values()]))


def _on_kernels(pipeline: Pipeline, leaves: Sequence[Leaf], shared: Shared) -> Stepped:
    copies, shared = [_copied(leaf, pipeline) for leaf in leaves], {name: x.clone() for name, x in shared.items()}
    in_place.step_(pipeline, copies, shared)
    return {None: shared, **{index: {PARAM: leaf.param, **leaf.state} for index, leaf in enumerate(copies)}}


def _copied(leaf: Leaf, pipeline: Pipeline) -> Leaf:
    """With copies of what a step writes, and everything in one layout."""
    if leaf.grad is None:
        return leaf
    param = leaf.param.clone()

    def copy(key: str, x: torch.Tensor) -> torch.Tensor:
        if pipeline.level(key) in (Level.TENSOR, Level.OPAQUE) or pipeline.table.every > 1:
            return x.clone(memory_format=torch.contiguous_format)
        return layout.in_order(x, layout.memory_order(param), x.dtype, x.device)

    grad = leaf.grad if layout.same_order(param, leaf.grad) else layout.copy_like(param, leaf.grad)
    return leaf._replace(param=param, grad=grad, state={key: copy(key, x) for key, x in leaf.state.items()})


def _recorded(pipeline: Pipeline, active: dict[int, Operands], shared: Shared) -> Stepped:
    if not torch.compiler.is_dynamo_compiling():
        return recorded.step(pipeline, active, shared)
    from steepest.functional import compiled

    return compiled.step(pipeline, active, shared)
