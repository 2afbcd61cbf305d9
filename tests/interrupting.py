"""Does something between two lines of the library, as a signal handler or another thread does."""

import contextlib
import itertools
import sys
from pathlib import Path

import torch

import steepest


def meddled(work, line, action):
    """Call `action` before the library's `line`-th line. False if `work` ends first."""
    lines, library, before = itertools.count(), str(Path(steepest.__file__).parent), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            action()
        return trace if frame.f_code.co_filename.startswith(library) else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(lines) > line


def interrupted(work, line, error=KeyboardInterrupt):
    """Raise `error` before the library's `line`-th line. False if `work` ends first."""

    def interrupt():
        raise error

    with torch.enable_grad(), contextlib.suppress(error):
        return meddled(work, line, interrupt)
    return True
