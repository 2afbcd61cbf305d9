"""The work of one of our steps, done without steepest."""

from collections.abc import Callable, Iterable
from importlib import import_module, util
from types import ModuleType
from typing import Any

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

Step = Callable[[], object]


def fast_path(name: str, device: torch.device) -> str:
    """The flag that speeds up torch's class `name` on `device`: "fused" if it has a kernel there, else "foreach"."""
    param = torch.zeros(1, device=device)
    param.grad = torch.zeros_like(param)
    try:  # which kernels exist depends on the device and on torch's version, and only a step tells
        getattr(torch.optim, name)([param], fused=True).step()
    except (TypeError, RuntimeError):
        return "foreach"
    return "fused"


def bitsandbytes() -> ModuleType | None:
    """Its optimizers, where it is installed."""
    return import_module("bitsandbytes.optim") if util.find_spec("bitsandbytes") else None


class TorchStep:
    """The class `name` of torch or another `library`, with separate passes to clip and to average."""

    def __init__(
        self,
        name: str,
        params: Iterable[torch.Tensor],
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        library: ModuleType = torch.optim,
        **options: Any,
    ) -> None:
        self.params, self.max_grad_norm, self.ema_decay = list(params), max_grad_norm, ema_decay
        self.optimizer = getattr(library, name)(self.params, **options)
        self.average = [] if ema_decay is None else [param.detach().clone() for param in self.params]

    def __call__(self) -> None:
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.params, self.max_grad_norm)
        self.optimizer.step()
        if self.ema_decay is not None:
            get_ema_multi_avg_fn(self.ema_decay)(self.average, self.params, None)
