"""An update whose every operation torch can follow: for autograd, its transforms and `torch.compile`."""

from collections.abc import Mapping

import torch

from steepest.binding.inputs import Inputs
from steepest.binding.launcher import Record
from steepest.binding.tensors import TensorLauncher
from steepest.compiler.operands import Operands
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.formats.entries import GRAD
from steepest.functional.state import Shared
from steepest.runtime import routing, sparse_rows
from steepest.runtime.actions import Actions, Layout
from steepest.trace.graph import Level

Stepped = dict[int | None, dict[str, torch.Tensor]]
"""By the index of each leaf that has a gradient, its new parameter and state. Under None, the shared slots."""


class _Inputs(Inputs):
    overwrites = False

    def __init__(self, active: Mapping[int, Operands], shared: Shared, settings: Settings) -> None:
        grads = [active[index].grad if index in active else None for index in range(max(active) + 1)]
        super().__init__(grads, grads, [], [], [settings])
        self.operands, self._shared = dict(active), shared
        self.stepped: Stepped = {index: each.tensors() for index, each in active.items()}
        self.stepped[None] = dict(shared)

    def shared_slots(self, group: int, device: torch.device) -> Shared:
        return self._shared

    def store(self, index: int | None, targets: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
        self.stepped[index].update(values)


def step(pipeline: Pipeline, active: Mapping[int, Operands], shared: Shared) -> Stepped:
    settings, dense, rows = Settings(pipeline), dict(active), {}
    for index, (name, _, grad, *_) in active.items():
        if grad.is_sparse and sparse_rows.has_rows(grad):
            summed = sparse_rows.summed(name, grad, sparse_rows.of(name, grad))
            grad, rows[index] = summed.to_dense(), summed.indices
        dense[index] = active[index]._replace(grad=grad.to_dense() if grad.is_sparse else grad)
    records = {i: Record.of(each, routing.DIFFERENTIABLE, settings.program(each)) for i, each in dense.items()}
    inputs = _Inputs(dense, shared, settings)
    Actions([TensorLauncher(records, alone=records)], Layout([0] * len(inputs.params)), inputs).run(inputs)
    for index, each in active.items():
        new = inputs.stepped[index]
        del new[GRAD]
        for key in [key for key in new if pipeline.lazy and index in rows and pipeline.level(key) is not Level.TENSOR]:
            new[key] = each.tensors()[key].index_put(rows[index], new[key][rows[index]])
    return inputs.stepped
