"""One parameter's step on the torch back end."""

import functools
from collections.abc import Mapping

import torch

from steepest.backends import torch as torch_backend
from steepest.engine import fields
from steepest.engine.pipeline import GRAD, PARAM, Pipeline, Settings, Signals, arithmetic_dtype
from steepest.engine.routing import Item
from steepest.graph import Level, Value, widest_float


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


def step_(settings: Settings, item: Item, grad: torch.Tensor, signals: Signals) -> None:
    param = item.param
    numbers = iter(settings.numbers)
    pipeline: Pipeline = fields.join(settings.structure, lambda: _on(param.device, next(numbers)))
    if pipeline.gate.needs_norm or pipeline.gate.loss_scaled:
        signals = signals_on(param.device, signals)
    formula = functools.partial(pipeline, signals=signals)
    levels, dtype = pipeline.entries(), arithmetic_dtype(param.dtype)
    scalars = {key: value for key, value in item.state.items() if levels[key] is Level.TENSOR}
    elements = {PARAM: param} | {key: value for key, value in item.state.items() if key not in scalars}
    if grad.is_sparse and grad.sparse_dim() and pipeline.ema_decay is None and pipeline.rule._rests_without_gradient():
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

    try:
        scatter()
    except KeyboardInterrupt:  # writing twice is harmless; stopping half way is not
        scatter()
        raise
