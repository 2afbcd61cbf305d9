"""Our Adam beside torch's in float64."""

import pytest
import torch
from torch.testing import assert_close

from tests.table import Case

ADAM = Case("Adam", {"lr": 0.1, "eps": 0.01})
may_be_unfused = pytest.mark.filterwarnings("ignore:steepest steps .* unfused")


def wide(tensor):
    """A contiguous copy on the CPU, in double precision."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def assert_near(actual, expected):
    eps = torch.finfo(actual.dtype).eps
    tolerance = 4 * eps if eps > 1e-6 else 50 * eps
    assert_close(wide(actual), expected.detach(), rtol=tolerance, atol=tolerance)


class Twins:
    """Our Adam on `params`, beside torch's on contiguous float64 copies."""

    def __init__(self, params, backend, **options):
        self.params, self.copies = params, [wide(param) for param in params]
        self.ours, self.torchs = ADAM.ours(params, backend=backend.name, **options), ADAM.torchs(self.copies)
        self.max_grad_norm = options.get("max_grad_norm")

    def step(self, grads=None):
        grads = grads or [torch.randn_like(param) for param in self.params]
        for param, other, grad in zip(self.params, self.copies, grads, strict=True):
            param.grad, other.grad = grad, wide(grad)
        if self.max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_(self.copies, self.max_grad_norm)
        self.ours.step()
        self.torchs.step()
        if self.max_grad_norm:
            assert self.ours.last_step.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        for param, other in zip(self.params, self.copies, strict=True):
            assert_near(param, other)
