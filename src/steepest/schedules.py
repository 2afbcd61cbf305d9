"""Picklable functions from a step to a factor of the learning rate, for `torch.optim.lr_scheduler.LambdaLR`.

Each rises in a line from 0 at step 0 to 1 at `warmup_steps`, and is 0 from `total_steps` on.
"""

import functools
import math
from collections.abc import Callable

__all__ = ["warmup_cosine", "warmup_linear", "warmup_stable_decay"]


def warmup_linear(warmup_steps: int, total_steps: int) -> Callable[[int], float]:
    """Warm up, then fall in a line, as `transformers.get_linear_schedule_with_warmup`."""
    _check(warmup_steps, total_steps)
    return functools.partial(_factor, warmup_steps, warmup_steps, total_steps, cosine=False)


def warmup_cosine(warmup_steps: int, total_steps: int) -> Callable[[int], float]:
    """Warm up, then fall along half a period of a cosine."""
    _check(warmup_steps, total_steps)
    return functools.partial(_factor, warmup_steps, warmup_steps, total_steps, cosine=True)


def warmup_stable_decay(warmup_steps: int, total_steps: int, decay_steps: int | None = None) -> Callable[[int], float]:
    """Warm up, hold, then fall in a line over the last `decay_steps`: by default a fifth of those after the warm-up."""
    _check(warmup_steps, total_steps)
    remaining = total_steps - warmup_steps
    if decay_steps is None:
        decay_steps = math.ceil(remaining / 5)
    _check_span("decay_steps", decay_steps, remaining, "total_steps - warmup_steps")
    return functools.partial(_factor, warmup_steps, total_steps - decay_steps, total_steps, cosine=False)


def _factor(warmup_steps: int, decay_start: int, total_steps: int, step: int, *, cosine: bool) -> float:
    if step >= total_steps:
        return 0.0
    if step < warmup_steps:
        return step / warmup_steps
    if step < decay_start:
        return 1.0
    left = (total_steps - step) / (total_steps - decay_start)
    return (1 - math.cos(math.pi * left)) / 2 if cosine else left


def _check(warmup_steps: int, total_steps: int) -> None:
    if not 1 <= total_steps < math.inf:
        raise ValueError(f"total_steps must be a finite number, 1 or more, got {total_steps!r}")
    _check_span("warmup_steps", warmup_steps, total_steps, "total_steps")


def _check_span(name: str, steps: int, limit: int, limit_name: str) -> None:
    if not 0 <= steps <= limit:
        raise ValueError(f"{name} must be between 0 and {limit_name} ({limit}), got {steps!r}")
    if 0 < steps < 1:
        raise ValueError(f"{name} is a number of steps, not a fraction of the run, got {steps!r}")
