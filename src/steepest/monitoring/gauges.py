"""The norms of `track_norms`: of each parameter's gradient, weight and update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from steepest.backends.torch.norms import tensor_norm
from steepest.distributed import shards
from steepest.distributed.ranks import by_cuts
from steepest.internals import sharding
from steepest.runtime import norms
from steepest.runtime.statistics import GradStatistics
from steepest.tensors.devices import moved, takes_at_once, widest_float
from steepest.trace.graph import Level

KINDS = ("grad_norm", "weight_norm", "update_norm")
_GRAD, _WEIGHT, _UPDATE, _PRESENT = range(4)  # the columns of a table of squares. One below 0 is not known


class Part(NamedTuple):
    """What one part of a step has measured. Only `step_in_backward` makes several."""

    gauges: Mapping[tuple[int, ...], torch.Tensor]
    has_gradient: Mapping[int, bool]
    skips: GradStatistics | None


class Gauges:
    """Those of one step. Nothing is computed until somebody asks, unless other ranks are needed for it.

    Args:
        before: Those of the step before.
    """

    def __init__(self, parts: Sequence[Part], params: Sequence[Any], before: "Gauges | None") -> None:
        self._parts, self._params, self._squares = parts, params, None
        if cuts := by_cuts(params):
            known = before._squares if before and before._params is params else None
            self._squares = self._of_wholes(cuts, known)

    def _of_parts(self, device: torch.device) -> torch.Tensor:
        table = torch.zeros(len(self._params), 4, dtype=widest_float(device), device=device)
        for gauges, has_gradient, skips in self._parts:
            for indices, values in gauges.items():
                places = [place for place, index in enumerate(indices) if has_gradient[index]]
                active, values = [indices[place] for place in places], moved(values, device)[_listed(places, device)]
                if skips and active:
                    values = torch.where(
                        skips.skipped(active).to(device)[:, None], self._idle(skips, active, device), values
                    )
                table[_listed(active, device)] = torch.nn.functional.pad(values, (0, 1), value=1)
        return table

    def _idle(self, skips: GradStatistics, indices: list[int], device: torch.device) -> torch.Tensor:
        """Of a step that was skipped. Only a loss scaler skips without having taken the gradients' norms."""
        found, table = skips.norms(), torch.zeros(len(indices), 3, dtype=widest_float(device), device=device)
        table[:, :_UPDATE] = -1
        if found:
            cuts = [self._pieces(index) if skips.clipping.by_tensor else 1 for index in indices]  # those are whole ones
            table[:, _GRAD] = torch.stack(
                [moved(found[i], device).square() / n for i, n in zip(indices, cuts, strict=True)]
            )
        return table

    def _pieces(self, index: int) -> int:
        return shards.Shard(param).pieces(Level.ELEMENT) if shards.is_sharded(param := self._params[index]) else 1

    def _of_wholes(self, cuts: Mapping[tuple[Any, ...], list[int]], known: torch.Tensor | None) -> torch.Tensor:
        device = shards.device_of(next(filter(shards.is_sharded, self._params)))
        table = self._of_parts(device)
        for (index, *others), values in [each for part in self._parts for each in part.gauges.items()]:
            if not others and values.is_cpu and values[0, _WEIGHT] < 0:  # it was stepped by its rows
                table[index, _WEIGHT] = moved(
                    tensor_norm(sharding.local(self._params[index]).detach()), device
                ).square()
        for groups, indices in cuts.items():
            own = table[rows := _listed(indices, device)]
            for group in groups:
                torch.distributed.all_reduce(own, group=group)
            table[rows] = own
        if known is not None:  # a skipped step leaves the weights as they were
            is_kept = (table[:, _WEIGHT] < 0) | (table[:, _PRESENT] == 0)
            table[:, _WEIGHT] = torch.where(is_kept, known[:, _WEIGHT], table[:, _WEIGHT])
        else:
            table[:, _WEIGHT].masked_fill_(table[:, _PRESENT] == 0, -1)
        return table

    @torch.no_grad()
    def read(self, backend: str) -> dict[torch.Tensor, dict[str, float]]:
        """For each parameter that had a gradient, by `KINDS`."""
        table, found = self._of_parts(torch.device("cpu")) if self._squares is None else self._squares, {}
        for param, (*squares, is_present) in zip(self._params, table.tolist(), strict=True):
            if is_present:
                own = found[param] = {kind: math.sqrt(x) for kind, x in zip(KINDS, squares, strict=True) if not x < 0}
                if squares[_WEIGHT] < 0 and not shards.is_sharded(param):
                    own[KINDS[_WEIGHT]] = norms.norm([param.detach()], backend).item()
        return found


def _listed(indices: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(indices, dtype=torch.int64, device="cpu").to(device, non_blocking=takes_at_once(device))
