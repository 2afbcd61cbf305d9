"""Updates as functions. They run on the same engine as the classes."""

import functools
from collections.abc import Sequence

import torch
from torch._compile import _disable_dynamo

from steepest.backends.torch import norms as torch_backend
from steepest.binding.operands import Operands
from steepest.compiler import fields
from steepest.compiler.clipping import Clipping, GradSummary
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.formats.entries import PARAM, STEP
from steepest.functional import in_place, nests
from steepest.functional.nests import Nest
from steepest.functional.state import Leaf, Shared, State, operands, pack, unpack
from steepest.rules import Rule
from steepest.runtime import eager
from steepest.runtime.shared_slots import SharedSlots
from steepest.state import forms as engine_state
from steepest.tensors import layout
from steepest.trace import reductions
from steepest.trace.graph import Level

Stepped = dict[int, dict[str, torch.Tensor]]
"""By the index of each leaf that has a gradient, its new parameter and state, the shared slots among it."""


def _pipeline(rule: Rule, max_grad_norm: float | None = None, differentiable: bool = False) -> Pipeline:
    if not torch.compiler.is_compiling():
        fields.check_rule(rule)
    return Pipeline.of(rule, Clipping.of(max_grad_norm), differentiable=differentiable)


def init(rule: Rule, params: Nest) -> State:
    """The state before the first update, for any nest of tensors or NumPy arrays."""
    pipeline = _pipeline(rule)
    leaves = nests.leaves(params, params, "params")
    states = [engine_state.fresh(nests.as_tensor(path, leaf), pipeline) for path, leaf in leaves]
    device = states[0][STEP].device if states else torch.device("cpu")
    shared = {name: engine_state.first_shared(name, pipeline, device) for name in pipeline.table.shared}
    return pack(params, [leaf for _, leaf in leaves], states, shared, pipeline.table.slots)


def update(
    rule: Rule,
    params: Nest,
    grads: Nest,
    state: State,
    *,
    max_grad_norm: float | None = None,
    differentiable: bool = False,
) -> tuple[Nest, State]:
    """The new parameters and state. The arguments are left as they are.

    A gradient of `None` leaves its parameter alone. A 0-d parameter or slot broadcasts to its gradient's shape.

    Args:
        max_grad_norm: Clip by one L2 norm over the whole nest.
        differentiable: Let gradients flow to the parameters, gradients, state and tensor-valued fields of the rule.
    """
    pipeline = _pipeline(rule, max_grad_norm, differentiable)
    leaves, shared = unpack(params, grads, state, pipeline, in_place=False)
    active = {index: operands(leaf, index, pipeline) for index, leaf in enumerate(leaves) if leaf.grad is not None}
    if differentiable:
        stepped = _by_operations(pipeline, active, shared)
    else:
        with torch.no_grad():
            is_plain = _is_plain(active, shared)
            stepped = _on_kernels(pipeline, leaves, shared) if is_plain else _by_operations(pipeline, active, shared)
    new = []
    for index, leaf in enumerate(leaves):
        values = {PARAM: leaf.param, **leaf.state} if leaf.grad is None else stepped[index]
        new.append(values if differentiable else {key: value.detach() for key, value in values.items()})
    given = [leaf.given for leaf in leaves]
    new_params = nests.rebuild(
        params, iter([nests.like(old, values[PARAM]) for old, values in zip(given, new, strict=True)])
    )
    shared = {name: new[min(active)][name] for name in shared} if active else shared
    return new_params, pack(params, given, new, shared, pipeline.table.slots)


def update_(rule: Rule, params: Nest, grads: Nest, state: State, *, max_grad_norm: float | None = None) -> None:
    """`update` in place, on the fused kernels. NumPy arrays are stepped where they lie, with no copy."""
    _update_in_place(rule, params, grads, state, max_grad_norm)


@_disable_dynamo
def _update_in_place(rule: Rule, params: Nest, grads: Nest, state: State, max_grad_norm: float | None) -> None:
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
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    tensors = [tensor for each in active.values() for tensor in (each.param, each.grad, *each.state.values())]
    capturing = any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()
    return not capturing and all(map(layout.is_plain, [*tensors, *shared.values()]))


def _on_kernels(pipeline: Pipeline, leaves: Sequence[Leaf], shared: Shared) -> Stepped:
    copies, shared = [_copied(leaf, pipeline) for leaf in leaves], {name: x.clone() for name, x in shared.items()}
    in_place.step_(pipeline, copies, shared)
    stepped = {index: leaf for index, leaf in enumerate(copies) if leaf.grad is not None}
    return {index: {PARAM: leaf.param, **leaf.state, **shared} for index, leaf in stepped.items()}


def _copied(leaf: Leaf, pipeline: Pipeline) -> Leaf:
    """With copies of what a step writes, and everything in one layout."""
    if leaf.grad is None:
        return leaf
    param = leaf.param.clone()

    def copy(key: str, x: torch.Tensor) -> torch.Tensor:
        if pipeline.level(key) in (Level.TENSOR, Level.OPAQUE):
            return x.clone(memory_format=torch.contiguous_format)
        return layout.in_order(x, layout.memory_order(param), x.dtype, x.device)

    grad = leaf.grad if layout.same_order(param, leaf.grad) else layout.copy_like(param, leaf.grad)
    return leaf._replace(param=param, grad=grad, state={key: copy(key, x) for key, x in leaf.state.items()})


def _by_operations(pipeline: Pipeline, active: dict[int, Operands], shared: Shared) -> Stepped:
    if active and not torch.compiler.is_compiling():
        settings = Settings(pipeline)
        programs = list(map(settings.program, active.values()))  # a faulty rule fails as on a kernel
        if uses := [(0, program) for program in programs if program.is_coupled]:
            SharedSlots(uses, [settings])
    stats = GradSummary()
    if pipeline.clipping.needs_norm:
        stats = GradSummary(torch_backend.norm([each.grad for each in active.values()]))
    steps = [
        functools.partial(
            eager.step, pipeline.at(each.param.shape), each._replace(state={**each.state, **shared}), stats
        )
        for each in active.values()
    ]
    return dict(zip(active, reductions.together(steps), strict=True))
