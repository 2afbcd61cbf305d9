"""The back ends that the shared tests run on, and a few helpers."""

import importlib.util
import io
import os
from typing import NamedTuple

import torch
from torch.utils import _pytree

from steepest.compiler.operands import Operands


class Backend(NamedTuple):
    name: str
    device: str

    def __str__(self):
        return f"{self.name}-{self.device}"


BACKENDS = [Backend("llvm", "cpu"), Backend("torch", "cpu")]
if torch.cuda.is_available():
    BACKENDS += [Backend("triton", "cuda"), Backend("torch", "cuda")]
elif importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    BACKENDS += [Backend("triton", "cpu")]


TRITON_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
COMPILED = [backend for backend in BACKENDS if backend != Backend("triton", "cpu")]
"""Without Triton's interpreter, which is slow."""
BITWISE = {"rtol": 0, "atol": 0}
FLOAT64_ROUNDING = {"rtol": 1e-12, "atol": 1e-12}
MATRICES = ((6, 6), (4, 2, 2), (6, 6))
"""Shapes for any optimizer: Muon takes no vector, and SOAP's first basis is unique only for a square gradient."""


def make_params(device="cpu", dtype=torch.float32, shapes=((5, 7), (3,))):
    """The same values on every call."""
    generator = torch.Generator().manual_seed(1)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def set_grads(params, step, scale=1.0):
    """Gradients that depend only on `step` and the shapes."""
    generator = torch.Generator().manual_seed(100 + step)
    for param in params:
        param.grad = (scale * torch.randn(param.shape, generator=generator)).to(param.device, param.dtype)


def train(optimizer, steps):
    """Step through the range `steps`, with the gradients of `set_grads`."""
    for step in steps:
        set_grads([param for group in optimizer.param_groups for param in group["params"]], step)
        optimizer.step()


def program_of(case, dtype=torch.float32, shape=(4096,), for_sparse_rows=False, **options):
    """The traced procedure that a step of `case` runs."""
    optimizer = case.ours(make_params(dtype=dtype, shapes=[shape]), backend="torch", **options)
    train(optimizer, range(1))
    ((param, state),), (settings,) = optimizer.state.items(), optimizer._stepper.plan.settings
    return (settings.for_sparse_rows if for_sparse_rows else settings.program)(Operands("", param, param.grad, state))


def pass_of(case, dtype=torch.float32, **options):
    """Of an elementwise rule."""
    (only,) = program_of(case, dtype, **options).passes
    return only


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_same(actual, expected):
    """Two nests of tensors have equal values, dtypes and shapes."""
    torch.testing.assert_close(_pytree.tree_leaves(actual), _pytree.tree_leaves(expected), **BITWISE)


def through_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)
