"""Arguments as a configuration file gives them: `"1e-3"` for a number, a list for a tuple, `"bfloat16"` for a dtype."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from steepest.rules import Rule, fields
from steepest.settings import foreign
from steepest.settings.algorithm import wrapper_keys
from steepest.settings.options import TABLE, TORCH_FLAGS, refuse_unknown

Class = TypeVar("Class", bound=type)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_OPTIONS = (*TABLE, *TORCH_FLAGS)
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SHARED = "Keyword Args:"


def parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return tuple(map(parsed, value)) if isinstance(value, Sequence) else value
    return _parsed_text(value)


@functools.lru_cache(256)
def _parsed_text(text: str) -> Any:
    word = text.strip().lower()
    if word[:1] + word[-1:] in ("()", "[]") and word.count(word[0]) == 1:  # to YAML, Python's tuple is a string
        word = word[1:-1] + ","
    if "," in word and not {*word} & {*"()[]"}:
        return parsed(word.rstrip(", ").split(","))
    with contextlib.suppress(ValueError):
        return int(word) if word.isdigit() else float(word)
    dtype = _DTYPES.get(word) or vars(torch).get(word.removeprefix("torch."))
    return dtype if isinstance(dtype, torch.dtype) else _WORDS.get(word, word)


def _has_text(value: Any) -> bool:
    if type(value) in fields.PLAIN:  # which is quicker to ask
        return False
    entries = value if isinstance(value, Sequence) else ()
    return isinstance(value, str) or any(issubclass(each, str) for each in {*map(type, entries)})


def texts_in(settings: Mapping[str, Any], rule: type[Rule], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options and the rule's numbers that are given as text, parsed. Other keys may be meant as text."""
    found, own = {}, rule.__dataclass_fields__
    for name, value in settings.items():
        if type(value) in fields.PLAIN or not (name in own or name in _OPTIONS) or not _has_text(value):
            continue
        meant, field = parsed(value), own.get(name)
        if field is not None:
            may_be_text = isinstance(defaults.get(name, field.default), str) or re.search(r"\bstr\b", str(field.type))
            if may_be_text or _has_text(meant):
                continue
        found[name] = meant
    return found


def takes_text(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Result:
        return function(*map(_meant, args), **{name: _meant(value) for name, value in kwargs.items()})

    return wrapper


def _meant(value: Any) -> Any:
    return parsed(value) if _has_text(value) else value


def configurable(cls: Class) -> Class:
    """Let one of our classes take every argument as text, and let `help()` show the options that all share."""
    init = cls.__init__  # type: ignore[misc]
    known = [name for name in (*inspect.signature(cls).parameters, *_OPTIONS) if name != "options"]

    @takes_text
    @functools.wraps(init)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        kwargs = foreign.translated(type(self), kwargs, known)
        refuse_unknown(type(self).__name__, kwargs, known + wrapper_keys(kwargs))  # the base class takes any field
        init(self, *args, **kwargs)

    cls.__init__ = __init__  # type: ignore[misc]
    if cls.__doc__:
        base = next(each for each in reversed(cls.__mro__) if _SHARED in (each.__doc__ or ""))
        shared = inspect.cleandoc(base.__doc__ or "").partition(_SHARED)[2]
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{_SHARED}{shared}"
    return cls
