"""The parameters of one step that the plan's launchers do not have: those of the torch back end, and staged ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from steepest.engine import eager, norms, stages
from steepest.engine.clipping import GradStats
from steepest.engine.operands import Operands
from steepest.engine.tracing import Settings


class Apart:
    """Each parameter and its back end go by its index in the plan."""

    def __init__(
        self, params: Mapping[int, Operands], backends: Mapping[int, str], settings: Sequence[Settings]
    ) -> None:
        self._params, self._backends, self._settings = params, backends, settings
        self.staged = {i: each for i, each in params.items() if stages.is_staged(settings[each.group].pipeline, each)}

    def norm_parts(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Tensors whose squares add up to those of the gradients, each after its bucket."""
        for_kernels = defaultdict(list)
        for index, operands in self._params.items():
            if self._backends[index] == "torch":
                yield operands.bucket, operands.grad
            else:
                for_kernels[operands.bucket, self._backends[index]].append(operands.grad)
        for (bucket, backend), grads in for_kernels.items():
            yield bucket, norms.norm(grads, backend)

    def step(self, stats: GradStats) -> None:
        for index, operands in sorted(self._params.items()):  # in order, since they may share memory
            if index not in self.staged:
                eager.step_(self._settings[operands.group], operands, stats)
        for indices in stages.batches(dict(sorted(self.staged.items()))):
            batch, backends = [self.staged[i] for i in indices], [self._backends[i] for i in indices]
            stages.step_(self._settings[batch[0].group], batch, backends, stats)
