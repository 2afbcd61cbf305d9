"""Optimizers by name, for configuration files."""

import inspect
import re
from typing import Any

import torch

from steepest.optim import adams, classic, modern, muon, prodigy, quantized, stable
from steepest.optim.optimizer import Optimizer, Params
from steepest.rules.base import INT4
from steepest.settings import foreign
from steepest.settings.algorithm import wrapper_keys
from steepest.settings.options import TABLE, Group, nearest, refuse_unknown

OPTIMIZERS: dict[str, type[Optimizer]] = {
    name: cls
    for module in (classic, adams, modern, muon, prodigy, stable)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
}
BY_NAME = OPTIMIZERS | {"AdamWScheduleFree": modern.ScheduleFreeAdamW}
BY_NAME |= {x.__name__: x for x in (quantized.AdamW8bit, quantized.Adam8bit, quantized.Lion8bit, quantized.AdamW4bit)}
_MEANINGS: dict[str, tuple[type[Optimizer], Group]] = {name.lower(): (cls, {}) for name, cls in BY_NAME.items()} | {
    "sgdnesterov": (classic.SGD, {"momentum": 0.9, "nesterov": True}),  # kohya's
    "adoptadamw": (stable.ADOPT, {"decoupled": True}),  # axolotl's, as is the next
    "optimiadamw": (adams.AdamW, {"rounding": "compensated"}),
}
_IMPLEMENTATIONS = {"torch", "pytorch", "fused", "bnb", "ao", "hf", "apex", "xla", "npu"}
_NAME = re.compile(r"^(paged)?(.*?)(4bit|8bit|32bit)?$")
_DTYPES = {"4bit": INT4, "8bit": torch.int8, "32bit": torch.float32}


def named(name: str) -> tuple[type[Optimizer], Group]:
    """The class, and the options that the name stands for."""
    words = [word for word in re.split(r"[\s_-]+", name.lower()) if word not in _IMPLEMENTATIONS]
    paged, algorithm, bits = _NAME.findall("".join(words))[0]
    if algorithm not in _MEANINGS or min(map(len, words)) == 1:
        raise ValueError(f"there is no optimizer {name!r}; {nearest(name, BY_NAME)}")
    if paged:
        cls, _ = _MEANINGS.get(algorithm + "8bit", (None, None))
        instead = cls.__name__ if cls else f"{_MEANINGS[algorithm][0].__name__} with state_dtype='int8'"
        raise ValueError(f"{name!r} pages its state out to the CPU, which steepest does not: use {instead}")
    cls, options = _MEANINGS[algorithm]
    return _MEANINGS.get(algorithm + bits) or (cls, options | {"state_dtype": _DTYPES[bits]})


def create(name: str, params: Params, **options: Any) -> Optimizer:
    """The optimizer called `name`, in any letter case, or as trainers call it: `"adamw_bnb_8bit"`, `"lion_8bit"`.

    Options may be as YAML gives them: `"1e-3"` for a number, a list for a tuple, `"bfloat16"` for a dtype.
    """
    cls, implied = named(name)
    arguments = [argument for argument in inspect.signature(cls).parameters if argument not in ("params", "options")]
    ours = [key for key in options if key not in foreign.names(cls)]
    refuse_unknown(cls.__name__, ours, [*arguments, *TABLE, *wrapper_keys(options)], ValueError)
    return cls(params, **implied | options)
