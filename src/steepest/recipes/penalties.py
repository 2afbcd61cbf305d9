"""Penalties on the gradient of a discriminator with respect to its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steepest.recipes.exact import exact_gradients
from steepest.tensors.devices import without_autocast


@torch.enable_grad()
def gradient_penalty(discriminator: Callable[..., Tensor], real: Tensor, fake: Tensor, *condition: Any) -> Tensor:
    """WGAN-GP (Gulrajani et al., 2017): the mean of `(|grad| - 1)**2` at a random point between each pair of samples.

    The result can be differentiated with respect to the discriminator's weights, but not the samples.
    """
    if real.shape != fake.shape:
        raise ValueError(f"real and fake must have one shape, got {tuple(real.shape)} and {tuple(fake.shape)}")
    share = torch.rand(len(real), *[1] * (real.ndim - 1), dtype=real.dtype, device=real.device)
    between = torch.lerp(real.detach(), fake.detach().to(real.dtype), share)
    norms: Tensor = torch.linalg.vector_norm(_input_gradients(discriminator, between, condition), dim=1)
    return (norms - 1).square().mean()


@torch.enable_grad()
def r1_penalty(discriminator: Callable[..., Tensor], real: Tensor, *condition: Any) -> Tensor:
    """R1 (Mescheder et al., 2018): the mean of `|grad|**2` at the real samples, without the paper's factor of a half.

    The result can be differentiated with respect to the discriminator's weights, but not the samples.
    """
    return _input_gradients(discriminator, real, condition).square().sum(dim=1).mean()


def _input_gradients(discriminator: Callable[..., Tensor], samples: Tensor, condition: tuple[Any, ...]) -> Tensor:
    """One row for each sample: the gradient of the sum of its scores, in at least float32."""
    samples = samples.detach().requires_grad_()
    with exact_gradients():
        scores = discriminator(samples, *condition)
    with without_autocast(samples.device):
        (grad,) = torch.autograd.grad(scores.sum(), samples, create_graph=True)
    return grad.reshape(len(samples), -1).to(torch.promote_types(grad.dtype, torch.float32))
