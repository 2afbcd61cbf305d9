"""Under `torch.compile`, Dynamo takes an update as one call, and the tracer behind it sees our operations.

This imports Dynamo, which is slow, so it is imported only from there.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.formats.entries import PARAM
from steepest.functional import recorded
from steepest.functional.state import Shared
from steepest.rules import fields
from steepest.trace.graph import Value

_constants: list[Any] = []  # of each call in a graph, which can hold only tensors and numbers


def step(pipeline: Pipeline, active: Mapping[int, Operands], shared: Shared) -> recorded.Stepped:
    """As `recorded.step`."""
    hyperparameters: list[Value] = []
    kernel_key = fields.split((pipeline.rule, pipeline.clipping, pipeline.differentiable), hyperparameters)
    key = _key_of((kernel_key, tuple([(index, each.name) for index, each in active.items()])))
    tensors = [(each.param, each.grad, each.state) for each in active.values()]
    new = iter(_call(key, hyperparameters, tensors, shared))
    stepped: recorded.Stepped = {i: {name: next(new) for name in (PARAM, *each.state)} for i, each in active.items()}
    return {**stepped, None: {name: next(new) for name in shared}}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(constants: Hashable) -> int:
    _constants.append(constants)
    return len(_constants) - 1


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(key: int, hyperparameters: list[Value], tensors: list[Any], shared: Shared) -> list[torch.Tensor]:
    kernel_key, names = _constants[key]
    rule, clipping, differentiable = fields.join(kernel_key, iter(hyperparameters).__next__)
    active = {i: Operands(name, *own)._replace(seed=i) for (i, name), own in zip(names, tensors, strict=True)}
    stepped = recorded.step(Pipeline.of(rule, clipping, differentiable=differentiable), active, shared)
    return [tensor for own in stepped.values() for tensor in own.values()]
