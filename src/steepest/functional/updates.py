"""Updates as functions. They run on the same engine as the classes."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo

from steepest.backends import torch as torch_backend
from steepest.engine import eager, fields, layout, routing, stages
from steepest.engine import state as engine_state
from steepest.engine.pipeline import PARAM, Gate, Pipeline, Settings, Signals, program_for
from steepest.engine.plan import Plan
from steepest.engine.routing import Item
from steepest.functional import nests
from steepest.functional.nests import Nest
from steepest.functional.state import Leaf, State, pack, unpack
from steepest.rules import Rule

_told: set[str] = set()


def _pipeline(rule: Rule, max_grad_norm: float | None = None, differentiable: bool = False) -> Pipeline:
    if not torch.compiler.is_compiling():
        fields.check_rule(rule)
    return Pipeline.of(rule, Gate.of(max_grad_norm), differentiable=differentiable)


def init(rule: Rule, params: Nest) -> State:
    """The state before the first update, for any nest of tensors or NumPy arrays."""
    pipeline = _pipeline(rule)
    leaves = nests.leaves(params, params, "params")
    states = [engine_state.fresh(nests.as_tensor(path, leaf), pipeline) for path, leaf in leaves]
    return pack(params, [leaf for _, leaf in leaves], states, pipeline)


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
    leaves = unpack(params, grads, state, pipeline, in_place=False)
    active = [(leaf.item, leaf.grad) for leaf in leaves if leaf.grad is not None]
    if differentiable:
        stepped = _by_operations(pipeline, active)
    else:
        with torch.no_grad():
            stepped = _on_kernels(pipeline, active) if _is_plain(active) else _by_operations(pipeline, active)
    new = []
    for leaf in leaves:
        values = {PARAM: leaf.item.param, **leaf.item.state} if leaf.grad is None else stepped.pop(0)
        new.append(values if differentiable else {key: value.detach() for key, value in values.items()})
    given = [leaf.given for leaf in leaves]
    new_params = nests.rebuild(
        params, iter([nests.like(old, values[PARAM]) for old, values in zip(given, new, strict=True)])
    )
    return new_params, pack(params, given, new, pipeline)


def update_(rule: Rule, params: Nest, grads: Nest, state: State, *, max_grad_norm: float | None = None) -> None:
    """`update` in place, on the fused kernels. NumPy arrays are stepped where they lie, with no copy."""
    _update_in_place(rule, params, grads, state, max_grad_norm)


@_disable_dynamo
def _update_in_place(rule: Rule, params: Nest, grads: Nest, state: State, max_grad_norm: float | None) -> None:
    pipeline = _pipeline(rule, max_grad_norm)
    with torch.no_grad():
        leaves: list[Leaf] = unpack(params, grads, state, pipeline, in_place=True)
    # A count or scalar slot that could not be stepped where it lay is a copy, which takes its place.
    new = pack(params, [leaf.given for leaf in leaves], [leaf.item.state for leaf in leaves], pipeline)
    new.slots |= {slot.name: state.slots[slot.name] for slot in pipeline.slots if not slot.scalar}
    state.step, state.slots = new.step, new.slots
    active = [(leaf.item, leaf.grad) for leaf in leaves if leaf.grad is not None]
    # A differentiable update may have saved this state for its backward pass. The plan marks the parameters.
    torch.autograd.graph.increment_version([tensor for item, _ in active for tensor in item.state.values()])
    _run(pipeline, active)


def _run(pipeline: Pipeline, active: Sequence[tuple[Item, torch.Tensor]]) -> None:
    items, grads = [item for item, _ in active], [grad for _, grad in active]
    routes = routing.route_all(items, grads, "auto")
    plan = Plan(items, grads, routes, [Settings.of(pipeline)])
    for message in routing.surprises(items, routes, _told):
        warnings.warn(message, stacklevel=2)
    plan.run(grads)


def _is_plain(active: Sequence[tuple[Item, torch.Tensor]]) -> bool:
    """Whether there is memory to run a kernel on. Under a transform or a capture, torch must see each operation."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    tensors = [tensor for item, grad in active for tensor in (item.param, grad, *item.state.values())]
    capturing = any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()
    return not capturing and all(map(layout.is_plain, tensors))


def _on_kernels(pipeline: Pipeline, active: Sequence[tuple[Item, torch.Tensor]]) -> list[dict[str, Any]]:
    """Step copies, all in one layout, in place."""
    copies = []
    for item, grad in active:
        param = item.param.clone()
        state = {
            key: value.clone()
            if value.shape != param.shape
            else torch.empty_like(param, dtype=value.dtype).copy_(value)
            for key, value in item.state.items()
        }
        if not layout.same_order(param, grad):
            grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        copies.append((item._replace(param=param, state=state), grad))
    _run(pipeline, copies)
    return [{PARAM: item.param, **item.state} for item, _ in copies]


def _by_operations(pipeline: Pipeline, active: Sequence[tuple[Item, torch.Tensor]]) -> list[dict[str, Any]]:
    if active and not torch.compiler.is_compiling() and not stages.is_staged(pipeline, active[0][0]):
        item, grad = active[0]
        program_for(Settings.of(pipeline).structure, item.param, grad, item.state)  # a faulty rule fails as on a kernel
    signals = Signals(torch_backend.norm([grad for _, grad in active])) if pipeline.gate.needs_norm else Signals()
    return [
        (stages if stages.is_staged(pipeline, item) else eager).step(pipeline, item, grad, signals)
        for item, grad in active
    ]
