"""The text of `Optimizer.explain`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.internals import sharding
from steepest.optim.stepper import Stepper
from steepest.reading.table import listed
from steepest.rules.base import INT4
from steepest.runtime import routing
from steepest.settings.groups import named_params, pipeline_of
from steepest.settings.options import Group


def explain(title: str, stepper: Stepper, groups: Sequence[Group], states: Mapping[Any, Any]) -> str:
    """Parameters are shown as they were last served; those that never were, as the next step would."""
    routes = stepper.routes()
    served = defaultdict(list)
    frozen, lazy = [], 0
    widened: dict[tuple[str, torch.dtype], str] = {}
    for name, index, param in named_params(groups):
        part = sharding.local(param)
        if torch.nn.parameter.is_lazy(param):
            lazy += 1
            continue
        if not param.requires_grad and param.grad is None:
            frozen.append(part)
            continue
        if param in routes:
            route = routes[param]
        elif groups[index]["differentiable"]:
            route = routing.DIFFERENTIABLE
        else:
            grad = part if param.grad is None or param.grad.is_sparse or part is not param else param.grad
            route = routing.route(Operands(name, part, grad, {}), stepper.backend)
        pipeline = pipeline_of(stepper.algorithm, groups[index])
        widened |= _widened(pipeline, groups[index]["state_dtype"] or part.dtype)
        method = ", ".join(filter(None, (pipeline.rule.describe(tuple(param.shape)), route.mode and route.mode.value)))
        served[route, part.device, part.dtype, part is not param, method].append((name, part))

    lines = [title]
    total = 0
    for (route, device, dtype, sharded, method), named in served.items():
        size = sum(param.numel() for _, param in named)
        total += size
        how = f"not fused, because {route.reason}" if route.reason else "fused"
        where = f"{str(dtype).removeprefix('torch.')} on {device}"
        count = f"{len(named):,} {'shards' if sharded else 'tensors'}"
        lines.append(f"  {route.backend}: {count}, {size:,} parameters, {where}, {method and method + ', '}{how}")
        if route.reason or method:
            lines.append(f"    {listed([name for name, _ in named])}")
    for (key, dtype), reason in widened.items():
        lines.append(f"  {key}: kept in {str(dtype).removeprefix('torch.')}, because {reason}")
    if frozen:
        lines.append(f"  frozen: {len(frozen):,} tensors, {sum(part.numel() for part in frozen):,} parameters")
    if lazy:
        lines.append(f"  lazy: {lazy:,} tensors, which have no shape before the first forward pass")
    entries = (sharding.local(x) for _, _, param in named_params(groups) for x in states.get(param, {}).values())
    nbytes = sum(value.numel() * value.itemsize for value in entries if isinstance(value, torch.Tensor))
    lines.append(f"  state: {nbytes:,} bytes, {nbytes / max(total, 1):.2f} a parameter")
    return "\n".join(lines)


def _widened(pipeline: Pipeline, wanted: torch.dtype) -> dict[tuple[str, torch.dtype], str]:
    """The slots that have more bits than were asked for, and why."""
    found = {}
    for slot in [slot for slot in pipeline.table.slots if not (slot.by_shape or slot.scalar)]:
        if slot.narrowest.itemsize > wanted.itemsize or (slot.narrowest, wanted) == (torch.int8, INT4):
            found[slot.name, slot.narrowest] = "a long memory or a rotation would magnify its noise"
        elif pipeline.lazy and wanted == INT4 and slot.holds != "exact":
            found[slot.name, torch.int8] = "a row that lazy steps leave alone has a long memory"
    return found
