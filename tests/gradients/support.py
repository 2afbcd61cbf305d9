"""Gradients that arrive as autograd brings them."""

import torch

import steepest
from steepest.gradients.tensor import QuantizedGrad

TOP = 126


def arrive(param, grad):
    param.backward(grad.clone())


def held(values, backend="auto", **options):
    """An optimizer, and its parameter, which has got `values` for a gradient."""
    param = torch.nn.Parameter(torch.zeros_like(values))
    optimizer = steepest.SGD([param], lr=1, grad_dtype=torch.int8, backend=backend, **options)
    arrive(param, values)
    assert is_quantized(param)
    return optimizer, param


def is_quantized(param):
    grad = getattr(param.grad, "_local_tensor", param.grad)
    return isinstance(grad, QuantizedGrad) and grad.codes() is not None


def gaps(values):
    """At each element, the distance between the two codes around it."""
    flat = values.double().reshape(-1).abs()
    largest = torch.nn.functional.pad(flat, (0, -len(flat) % 256)).view(-1, 256).amax(1)
    unit = (largest.repeat_interleave(256)[: len(flat)] / TOP**2).clamp(min=2**-108)
    return ((2 * (flat / unit).sqrt() + 1) * unit).view(values.shape)


def assert_within_a_code(actual, expected):
    slack = (torch.finfo(actual.dtype).eps + 1e-6) * expected.double().abs() + torch.finfo(actual.dtype).tiny
    assert ((actual.double() - expected.double()).abs() <= gaps(expected) + slack).all()
