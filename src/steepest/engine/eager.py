"""One parameter's step on the torch back end."""

from collections.abc import Mapping

import torch

from steepest.backends import torch as torch_backend
from steepest.engine import fields
from steepest.engine.pipeline import (
    CODES,
    EMA,
    GRAD,
    PARAM,
    Pipeline,
    Settings,
    Signals,
    Site,
    arithmetic_dtype,
    dtypes_of,
)
from steepest.engine.routing import Item
from steepest.graph import Level, Value, widest_float
from steepest.interrupts import on_interrupt


def _on(device: torch.device, value: Value) -> Value:
    return torch_backend.moved(value.reshape(()), device) if isinstance(value, torch.Tensor) else value


def signals_on(device: torch.device, signals: Signals) -> Signals:
    dtype = widest_float(device)
    return Signals(
        *(
            _on(device, value) if isinstance(value, torch.Tensor) else torch.full((), value, dtype=dtype, device=device)
            for value in signals
        )
    )


def _arguments(
    pipeline: Pipeline, item: Item, grad: torch.Tensor, signals: Signals
) -> tuple[torch_backend.Formula, dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The formula, the tensors with elements (but for the gradient), and the scalars."""
    if pipeline.gate.needs_norm or pipeline.gate.loss_scaled:
        signals = signals_on(item.param.device, signals)
    dtypes = dtypes_of(item.param, grad, item.state)

    def formula(old: Mapping[str, Value]) -> tuple[Mapping[str, Value], Value]:
        index, like = None, old[PARAM]
        if any(dtype.itemsize < 4 for key, dtype in dtypes.items() if key != GRAD):
            index = torch.arange(like.numel(), device=like.device).int().view(like.shape)
        # Spelled out, because torch.compile in torch 2.9 cannot call a frozen dataclass that it saw being built.
        return Pipeline.__call__(pipeline, old, signals, Site(dtypes, item.place, index))

    scalars = {key: value for key, value in item.state.items() if pipeline.level(key) is Level.TENSOR}
    return formula, {PARAM: item.param, **{key: item.state[key] for key in item.state if key not in scalars}}, scalars


def step(pipeline: Pipeline, item: Item, grad: torch.Tensor, signals: Signals) -> dict[str, torch.Tensor]:
    """The new parameter and state."""
    formula, elements, scalars = _arguments(pipeline, item, grad, signals)
    elements[GRAD] = grad.to_dense() if grad.is_sparse else grad
    return torch_backend.evaluate(formula, elements, scalars, arithmetic_dtype(item.param.dtype))


def step_(settings: Settings, item: Item, grad: torch.Tensor, signals: Signals) -> None:
    numbers = iter(settings.numbers)
    pipeline: Pipeline = fields.join(settings.structure, lambda: _on(item.param.device, next(numbers)))
    formula, elements, scalars = _arguments(pipeline, item, grad, signals)
    dtype = arithmetic_dtype(item.param.dtype)
    by_rows = grad.is_sparse and grad.sparse_dim() and not any(key == EMA or key.endswith(CODES) for key in elements)
    if by_rows and pipeline.rule._rests_without_gradient():
        _step_rows(formula, elements, scalars, grad.coalesce(), dtype)
    else:
        torch_backend.run(formula, elements | {GRAD: grad.to_dense()}, scalars, dtype)


def _step_rows(
    formula: torch_backend.Formula,
    elements: Mapping[str, torch.Tensor],
    scalars: Mapping[str, torch.Tensor],
    grad: torch.Tensor,
    dtype: torch.dtype,
) -> None:
    """Step only the rows that a sparse gradient has."""
    rows = tuple(grad.indices())
    gathered = {name: tensor[rows] for name, tensor in elements.items()}
    new = torch_backend.evaluate(formula, gathered | {GRAD: grad.values()}, scalars, dtype)

    def scatter() -> None:
        for name, value in new.items():
            if name in scalars:
                scalars[name].copy_(value)
            else:
                elements[name].index_put_(rows, value)

    with on_interrupt(scatter):  # writing twice is harmless; stopping half way is not
        scatter()
