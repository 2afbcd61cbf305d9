"""The L2 norms of gradients, as tensor operations."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from steepest import internals
from steepest.backends.quantized_grads import decode, scales_of
from steepest.tensors import derivatives
from steepest.tensors.devices import moved, widest_float
from steepest.tensors.layout import as_real, is_ordinary
from steepest.trace.graph import BLOCK

_SHRUNK_AT_A_TIME = 1 << 23  # elements
_DECODED_AT_A_TIME = 1 << 18
_SHRINK = 2.0**-80  # after which 2**32 squares of float32 have a finite sum


def total_norm(norms: Sequence[torch.Tensor]) -> torch.Tensor:
    """That of all the elements, from each tensor's own, on the first one's device."""
    if not norms:
        return torch.zeros((), dtype=torch.float64)
    return tensor_norm(torch.stack([moved(each, norms[0].device) for each in norms]))


def tensor_norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each one's own, in a few operations for all the ordinary ones. Float32 squares do not overflow it."""
    alike, is_recorded = defaultdict(list), torch.is_grad_enabled()
    for index, tensor in enumerate(() if is_recorded else tensors):
        if is_ordinary(tensor) and tensor.dtype != torch.int8:
            alike[tensor.device, tensor.dtype].append(index)
    found: dict[int, torch.Tensor] = {}
    for indices in alike.values():
        found.update(zip(indices, _norms([tensors[index] for index in indices]), strict=True))
    return [found[index] if index in found else tensor_norm(tensor) for index, tensor in enumerate(tensors)]


def _norms(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Of one device and dtype. Without float64, a norm that overflows is taken from a shrunk copy."""
    norms = internals.foreach_norm(tensors, 2, dtype := widest_float(tensors[0].device))
    if dtype == torch.float64 or tensors[0].dtype == torch.float16:
        return norms
    shrunk, ends = list[torch.Tensor](), itertools.accumulate(tensor.numel() for tensor in tensors)
    for _, run in itertools.groupby(zip(tensors, ends, strict=True), lambda pair: pair[1] // _SHRUNK_AT_A_TIME):
        shrunk += internals.foreach_norm(internals.foreach_mul([tensor for tensor, _ in run], _SHRINK), 2, dtype)
    plain = torch.stack(norms)
    return torch.where(plain == math.inf, torch.stack(shrunk) / _SHRINK, plain).unbind()


def tensor_norm(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int8:
        codes, scales = tensor.view(-1).split(_DECODED_AT_A_TIME), scales_of(tensor).split(_DECODED_AT_A_TIME // BLOCK)
        return total_norm([tensor_norm(decode(*pair)) for pair in zip(codes, scales, strict=True)])
    tensor = as_real(tensor.coalesce().values() if tensor.is_sparse else tensor)
    dtype = widest_float(tensor.device)
    if dtype != torch.float64 and tensor.numel():
        peak = tensor.detach().abs().amax().to(dtype).clamp(min=1e-30)
        result: torch.Tensor = peak * derivatives.sqrt((tensor.to(dtype) / peak).square().sum())
    elif torch.is_grad_enabled():
        result = derivatives.sqrt(tensor.to(dtype).square().sum())  # has a second derivative at 0
    else:
        result = torch.linalg.vector_norm(tensor, dtype=dtype)
    return result
