"""The moving average of the weights. It is kept one step behind, so that it has them as the user left them.

A step takes in the weights that it finds, and whoever reads the average takes in the current ones.

| Entry | Holds |
| --- | --- |
| `EMA` | The average without the latest step's weights |
| `EMA_SHARE` | The share that those are to get |
| `EMA_STEPS` | How many steps were averaged. Negative until one has moved the weights: so long they are the average |
| `EMA_TIME` | In a lazy group: minus the logarithm of the product of all decays so far |
| `EMA_ROWS` | Of a table that is stepped by rows, in place of the share: the time at which each row was last averaged |
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from steepest import internals, ops
from steepest.formats.entries import EMA, EMA_ROWS, EMA_SHARE, EMA_STEPS, EMA_TIME
from steepest.tensors import layout
from steepest.tensors.layout import as_real
from steepest.trace.graph import Value

_LEAST_DECAY = 1e-20  # as good as 0, and it has a logarithm


def share_at(steps: Value, decay: Value, warmup: bool) -> Value:
    """That of the weights after so many steps. A decay on a GPU has not been checked."""
    return 1 - ops.clamp(decay, 0, (1 + steps) / (10 + steps) if warmup else 1)


def counted(old: Mapping[str, Value], decay: Value, warmup: bool, moves: Value) -> dict[str, Value]:
    """The scalars after one more step.

    `torch.distributed.checkpoint` takes a step at rate 0 to make the state, and only then loads the weights. So the
    average starts with the first step that `moves` them.
    """
    steps = abs(old[EMA_STEPS]) + 1
    share = share_at(steps, decay, warmup)
    new = {EMA_STEPS: ops.where((old[EMA_STEPS] > 0) | moves, steps, -steps), EMA_SHARE: share}
    return new | {EMA_TIME: old[EMA_TIME] + _time_for(share)} if EMA_TIME in old else new


def _time_for(share: Value) -> Value:
    return -ops.log(ops.maximum(1 - share, _LEAST_DECAY))


def set_share(state: Mapping[str, Any], share: torch.Tensor) -> None:
    """In place of the one that the latest step has given."""
    if EMA_TIME in state:
        state[EMA_TIME].add_(_time_for(share) - _time_for(state[EMA_SHARE]))
    state[EMA_SHARE].copy_(share)


def taken_in(old: Mapping[str, Value], weights: Value) -> Value:
    """The average with these weights."""
    return ops.where(old[EMA_STEPS] > 0, ops.lerp(old[EMA], weights, old[EMA_SHARE]), weights)


def current(state: Mapping[str, Any], weights: torch.Tensor) -> torch.Tensor:
    """The same outside a step, also for a table. The state stays as it is."""
    average = state[EMA]
    share = _owed(state, state[EMA_ROWS]) if EMA_ROWS in state else state[EMA_SHARE]
    return torch.where(state[EMA_STEPS] > 0, _mixed(average, weights.to(average), share), weights.to(average))


def _owed(state: Mapping[str, Any], times: torch.Tensor) -> torch.Tensor:
    """The share of the weights of rows that have not changed since then."""
    return -torch.expm1(times - state[EMA_TIME])


def _mixed(average: torch.Tensor, weights: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    return average.lerp(weights, share.to(average.dtype).reshape(share.shape + (1,) * (average.ndim - share.ndim)))


def start_rows(state: MutableMapping[str, Any]) -> None:
    """From now on each row catches up only when it is looked up."""
    if EMA_ROWS not in state:
        state[EMA_ROWS] = (state[EMA_TIME] - _time_for(state[EMA_SHARE])).repeat(len(state[EMA]))


def check_rows(name: str, state: Mapping[str, Any], weights: torch.Tensor) -> None:
    if EMA_ROWS in state and state[EMA_ROWS].shape != weights.shape[:1]:
        raise ValueError(
            f"the state {EMA_ROWS!r} of {name} needs a number for each of its {len(weights)} rows, and has the shape "
            f"{tuple(state[EMA_ROWS].shape)}: resize it with the table"
        )


@torch.no_grad()
def catch_up_rows(
    state: MutableMapping[str, Any], weights: torch.Tensor, rows: torch.Tensor, skipped: Value, is_compiled: bool
) -> None:
    """Before these rows change. They may repeat. `skipped` is a tensor only where reading it would wait."""
    start_rows(state)
    average, times = state[EMA], state[EMA_ROWS]
    is_plain = times.dtype == torch.float64 and times.is_cpu and times.shape == weights.shape[:1]
    if is_compiled and is_plain and all(x.is_contiguous() and layout.is_backed(x) for x in (average, weights, times)):
        from steepest.backends.llvm import catch_up as kernel  # LLVM is slow to load

        kernel.run(as_real(average), as_real(weights), times, rows, state[EMA_TIME].item())
        return
    old, now = times.index_select(0, rows), state[EMA_TIME].expand(len(rows))
    share, now = _owed(state, old), ops.where(skipped, old, now)
    found = weights.index_select(0, rows).to(average.dtype)
    average.index_copy_(0, rows, _mixed(average.index_select(0, rows), found, ops.where(skipped, 0, share)))
    times.index_copy_(0, rows, now)


@torch.no_grad()
def catch_up(state: MutableMapping[str, Any], weights: torch.Tensor) -> None:
    """Of the whole tensor, which then owes nothing."""
    new = [as_real(current(state, weights)), torch.zeros_like(state[EMA_SHARE])]
    internals.foreach_copy_([as_real(state[EMA]), state[EMA_SHARE]], new)
    state.pop(EMA_ROWS, None)
