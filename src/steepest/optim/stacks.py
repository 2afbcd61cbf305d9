"""A tensor of three dimensions may be a convolution or a stack of matrices, and its shape does not tell."""

import warnings
from collections.abc import Container

import torch

from steepest.settings.options import Group


def warn_if_flattened(title: str, group: Group, convolutions: Container[torch.Tensor] = frozenset()) -> None:
    for param in () if "stacked" in group else group["params"]:
        if torch.nn.parameter.is_lazy(param) or param.ndim != 3 or min(param.shape) < 2 or param in convolutions:
            continue
        warnings.warn(
            f"{title} flattens a parameter of the shape {tuple(param.shape)} after its first dimension, as it would a "
            "convolution. For a stack of matrices, such as experts, give its group stacked=True; stacked=False keeps "
            "the flattening without this warning",
            stacklevel=2,
        )
        return
