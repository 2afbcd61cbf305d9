"""The guard against Ctrl-C, and against any other exception that a signal handler raises between two lines."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_interrupt(finish: Callable[[], object]) -> Iterator[None]:
    """Call `finish` if the block is cut short. It must be right wherever the block stopped, even at its very end."""
    try:
        yield
    except BaseException:
        finish()
        raise
