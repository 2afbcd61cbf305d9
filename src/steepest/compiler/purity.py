"""A rule is called once, so a number that Python draws in it would be the same on every step."""

import random
import time
from collections.abc import Callable

import numpy as np

from steepest.trace.graph import Trace
from steepest.trace.refusals import TraceError


def check(title: str, first: Trace, second: Trace, trace_again: Callable[[], object]) -> None:
    """Raise if the rule has other constants the second time, or has drawn a number to branch on."""
    before = _generators()
    trace_again()
    has_drawn = (after := _generators()) != before
    if has_drawn:
        time.sleep(0.05)  # it may have been another thread, which then goes on drawing
    if not _constants(second) <= _constants(first) or (has_drawn and _generators() == after):
        raise TraceError(
            f"{title} uses a random number, or another that changes from call to call. A rule is traced once, so "
            "every step and element would get the same: write ops.normal(seed) or ops.uniform(seed), or use a field"
        )


def _generators() -> object:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), bytes(key), position  # type: ignore[arg-type]


def _constants(trace: Trace) -> set[str]:
    return {repr(node.detail) for node in trace.nodes.values() if node.op == "constant"}
