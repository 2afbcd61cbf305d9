"""Our classes with quantized state, under the names that bitsandbytes and torchao have for theirs."""

import inspect
from typing import Any, ClassVar

import torch

from steepest.optim.adams import Adam, AdamW
from steepest.optim.modern import Lion
from steepest.optim.optimizer import Optimizer
from steepest.rules.base import INT4
from steepest.settings.parsing import parsed


class _Quantized(Optimizer):
    _state_dtype: ClassVar[torch.dtype] = torch.int8
    _their_defaults: ClassVar[dict[str, tuple[int, ...]]] = {"optim_bits": (8, 32)}  # bitsandbytes ignores that one

    def __init__(self, *args: Any, **options: Any) -> None:
        options = {name: x for name, x in options.items() if parsed(x) not in self._their_defaults.get(name, ())}
        if parsed(options.setdefault("state_dtype", self._state_dtype)) != self._state_dtype:
            raise ValueError(f"{type(self).__name__} has state_dtype={self._state_dtype}: use the plain class")
        super().__init__(*args, **options)


class AdamW8bit(_Quantized, AdamW):
    """`AdamW` with `state_dtype=torch.int8`. It takes the arguments of bitsandbytes' and torchao's class too."""


class Adam8bit(_Quantized, Adam):
    """`Adam` with `state_dtype=torch.int8`. Its `weight_decay` is torchao's L2 penalty; bitsandbytes' is AdamW's."""


class Lion8bit(_Quantized, Lion):
    """`Lion` with `state_dtype=torch.int8`. It takes the arguments of bitsandbytes' class too."""


class AdamW4bit(_Quantized, AdamW):
    """`AdamW` with `state_dtype=torch.int4`. It takes the arguments of torchao's class too."""

    _state_dtype = INT4
    _their_defaults: ClassVar[dict[str, tuple[int, ...]]] = {"block_size": (128,)}


for _cls in AdamW8bit, Adam8bit, Lion8bit, AdamW4bit:  # trainers and `help()` read the arguments from the class
    _cls.__signature__ = inspect.signature(_cls.__bases__[1])  # type: ignore[union-attr]
