"""New parameters that are just like one that was checked before, in this optimizer or in any other.

Searches and federated rounds build thousands of optimizers for one model, and a model repeats its shapes. A full
check costs several times as much as making the state, so for these the watch's scan takes its place.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from steepest.binding.inputs import Tensors
from steepest.binding.operands import Operands
from steepest.guard import compiled

T = TypeVar("T")
_MOST = 4096


class _Precedent(NamedTuple):
    outcome: object
    record: np.ndarray


class Precedents(Generic[T]):
    """Remembers the outcomes of checks."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Precedent] = {}

    def guess(
        self, kinds: Mapping[int, Hashable], inputs: Tensors, check: Callable[[int], tuple[Operands, T | None]]
    ) -> tuple[dict[int, T], dict[int, np.ndarray]]:
        """For these rows, the likely outcomes and the records that a watch must confirm them by.

        Args:
            kinds: For each row, whatever its check depends on beside its tensors.
            check: Is called for a row without precedent. An outcome of None means that it cannot be watched.
        """
        outcomes, records = {}, {}
        for index, kind in kinds.items():
            param = inputs.params[index]
            key = kind, param.shape, param.dtype, param.is_contiguous(), param.is_cpu
            if (precedent := self._known.get(key)) is None:
                operands, outcome = check(index)
                if outcome is None or (record := compiled.record_of(operands)) is None:
                    continue
                if len(self._known) >= _MOST:
                    self._known.clear()
                precedent = self._known[key] = _Precedent(outcome, record)
            outcomes[index], records[index] = precedent
        return outcomes, records  # type: ignore[return-value]
