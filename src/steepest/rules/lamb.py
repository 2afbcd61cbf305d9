"""LAMB."""

from collections.abc import Sequence
from dataclasses import dataclass

from steepest import ops
from steepest.graph import Value
from steepest.rules.adam import Moments
from steepest.rules.base import Slots, Update
from steepest.rules.staged import StagedRule, Tensors, Whole, norm


@dataclass(frozen=True)
class LAMB(Moments, StagedRule):
    """AdamW, each tensor's step scaled to its norm (You et al., 2020). Not for batches of ordinary size."""

    eps: Value = 1e-6
    weight_decay: Value = 1e-2

    _PREPARES = ("direction",)
    _READS_PARAM = True

    def _prepare(self, param: Value, grad: Value, state: Slots, step: Value) -> Slots:
        return {"direction": self._direction(self._moments(grad, state), step) + self.weight_decay * param}

    def _across(self, wholes: Sequence[Whole]) -> list[Tensors]:
        norms = [(norm(values["param"]), norm(values["direction"])) for values, _ in wholes]
        trusted = [((weight > 0) & (update > 0), weight, update) for weight, update in norms]
        return [{"factor": ops.where(ok, weight, 1) / ops.where(ok, update, 1)} for ok, weight, update in trusted]

    def update(self, param: Value, grad: Value, state: Slots, step: Value) -> Update:
        self._require_stages(state)
        direction = self._prepare(param, grad, state, step)["direction"]  # cheaper to compute again than to read
        return param - self.lr * state["factor"] * direction, self._moments(grad, state)
