"""Functions whose derivative at 0 is taken as 0, so that a zero gradient does not poison a meta-gradient."""

import torch


def sqrt(x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return x.sqrt()
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return torch.atan2(y, x)
    origin = (y == 0) & (x == 0)
    return torch.where(origin, torch.atan2(y, x).detach(), torch.atan2(y, torch.where(origin, 1, x)))
