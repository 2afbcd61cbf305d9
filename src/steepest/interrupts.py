"""The guard against Ctrl-C, and against any other exception that a signal handler raises between two lines."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast


@contextlib.contextmanager
def on_interrupt(finish: Callable[[], object]) -> Iterator[None]:
    """Call `finish` if the block is cut short. It must be right wherever the block stopped, even at its very end."""
    try:
        yield
    except BaseException:
        finish()
        raise


class _Postponed(threading.local):
    interrupts: list[BaseException] | None = None


_postponed = _Postponed()


@contextlib.contextmanager
def postponing() -> Iterator[None]:
    """The first Ctrl-C takes effect at the block's end. It is for work that other processes wait for."""
    held: list[BaseException] = []
    is_ours = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_ours else None

    def hold(number: int, frame: Any) -> None:
        try:
            cast(Callable[..., object], handler)(number, frame)
        except BaseException as interrupt:
            if not postpone(interrupt):
                raise

    try:
        _postponed.interrupts = held
        if callable(handler):
            signal.signal(signal.SIGINT, hold)
        yield
    finally:
        _postponed.interrupts = None
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
    if held:
        raise held[0]


def is_postponing() -> bool:
    return _postponed.interrupts is not None


def postpone(interrupt: BaseException) -> bool:
    """Whether `postponing` has taken it, so that the caller must go on."""
    if (held := _postponed.interrupts) is None or held:
        return False
    held.append(interrupt)
    return True
