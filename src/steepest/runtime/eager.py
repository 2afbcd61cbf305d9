"""One parameter's step on the torch back end."""

from collections.abc import Mapping

import torch

from steepest.backends.torch import norms as torch_backend
from steepest.binding.operands import Operands
from steepest.compiler import fields
from steepest.compiler.clipping import GradSummary
from steepest.compiler.pipeline import Pipeline, TensorInfo, arithmetic_dtype
from steepest.compiler.tracing import Settings
from steepest.formats.entries import GRAD, PARAM
from steepest.runtime import sparse_rows
from steepest.trace.graph import Level, Value


def _on(device: torch.device, value: Value) -> Value:
    return torch_backend.moved(value.reshape(()), device) if isinstance(value, torch.Tensor) else value


def _arguments(
    pipeline: Pipeline, operands: Operands, stats: GradSummary
) -> tuple[torch_backend.Formula, dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The formula, the tensors with elements (but for the gradient), and the scalars."""
    if pipeline.clipping.needs_norm or pipeline.clipping.loss_scaled:
        stats = stats.on(operands.param.device)
    dtypes, state = operands.dtypes(), operands.state

    def formula(old: Mapping[str, Value]) -> tuple[Mapping[str, Value], Value]:
        index, like = None, old[PARAM]
        if any(dtype.itemsize < 4 for key, dtype in dtypes.items() if key != GRAD):
            index = torch.arange(like.numel(), device=like.device).int().view(like.shape)
        # Spelled out, because torch.compile in torch 2.9 cannot call a frozen dataclass that it saw being built.
        return Pipeline.__call__(pipeline, old, stats, TensorInfo(dtypes, operands.seed, index))

    scalars = {key: value for key, value in state.items() if pipeline.level(key) is Level.TENSOR}
    return formula, {PARAM: operands.param, **{key: state[key] for key in state if key not in scalars}}, scalars


def step(pipeline: Pipeline, operands: Operands, stats: GradSummary) -> dict[str, torch.Tensor]:
    """The new parameter and state."""
    formula, elements, scalars = _arguments(pipeline, operands, stats)
    grad, dtype = operands.grad, arithmetic_dtype(operands.param.dtype)
    if not (grad.is_sparse and sparse_rows.has_rows(grad)):
        return torch_backend.evaluate(
            formula, elements | {GRAD: grad.to_dense() if grad.is_sparse else grad}, scalars, dtype
        )
    grad = sparse_rows.summed(operands.name, grad, sparse_rows.of(operands.name, grad))
    new = torch_backend.evaluate(formula, elements | {GRAD: grad.to_dense()}, scalars, dtype)
    rows = tuple(grad.indices())
    return new | {key: old.index_put(rows, new[key][rows]) for key, old in elements.items() if pipeline.lazy}


def step_(settings: Settings, operands: Operands, stats: GradSummary) -> None:
    """Of a dense gradient."""
    hyperparameters = iter(settings.hyperparameters)
    pipeline: Pipeline = fields.join(settings.kernel_key, lambda: _on(operands.param.device, next(hyperparameters)))
    pipeline = pipeline.with_table(settings.table_at(operands.whole_shape()))
    formula, elements, scalars = _arguments(pipeline, operands, stats)
    torch_backend.run(formula, elements | {GRAD: operands.grad}, scalars, arithmetic_dtype(operands.param.dtype))
