"""Wraps a rule, and finds out at once whether the wrappers can work over it."""

import torch

from steepest.compiler.clipping import Clipping
from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.rules import Rule, Wrapper, fields, wrapped
from steepest.rules.base import WrapperError


def wrap(rule: Rule, *wrappers: Wrapper) -> Rule:
    """One rule with the fields and slots of all. The first wrapper is the innermost.

    A wrapper's fields and slots have its name as a prefix, as in `lookahead_k`.
    """
    fields.check_rule(rule)
    for wrapper in wrappers:
        check_wrapper(wrapper)
    made = wrapped.Wrapped.of(rule, *wrappers)
    check_fit(made)
    return made


def check_wrapper(wrapper: object) -> None:
    if not isinstance(wrapper, Wrapper):
        raise TypeError(
            f"a wrapper must be an instance of a Wrapper, such as one of steepest.wrappers; got {wrapper!r}"
        )
    fields.check_record(wrapper, Wrapper)


def check_fit(rule: Rule) -> None:
    """What a wrapper needs of a rule shows when they are traced."""
    if not isinstance(rule, wrapped.Wrapped):
        return
    settings = Settings(Pipeline.of(rule, Clipping()))
    for shape in (24, 24), (24,):
        try:
            settings.outline(shape, torch.device("cpu"))
        except WrapperError:
            raise
        except Exception:  # it need not take this shape. A faulty rule fails again at its step, with its parameter
            continue
