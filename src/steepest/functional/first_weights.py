"""Reproducible first weights."""

import torch

from steepest.functional import trees
from steepest.rules import checks
from steepest.tensors import layout
from steepest.tensors.pytrees import PyTree

_PIECE = 1 << 20  # elements drawn at a time


@torch.no_grad()
def init_normal_(params: torch.nn.Module | PyTree, seed: int, std: float = 1.0) -> None:
    """Fill a module's parameters, or a pytree of tensors or NumPy arrays, with normal values.

    The values depend on the seed and on the shapes in their order; not on the device, layout or thread count.
    Tied weights are filled once, and torch's global generator is left alone.
    """
    checks.non_negative(std=std)
    tree = dict(params.named_parameters()) if isinstance(params, torch.nn.Module) else params
    tensors: dict[object, torch.Tensor] = {}
    for path, leaf in trees.paired(tree, tree, "params"):
        tensor = trees.as_tensor(path, leaf, in_place=True)
        if not layout.is_plain(tensor) or layout.is_expanded(tensor):
            raise ValueError(f"{path} has no plain memory of its own to fill (it is meta, sparse, sharded or expanded)")
        # A transposed tie is the same memory too.
        tensors.setdefault(
            (tensor.device, tensor.data_ptr(), *sorted(zip(tensor.stride(), tensor.shape, strict=True))), tensor
        )
    torch.clear_autocast_cache()
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        rows = torch.atleast_1d(tensor)
        for piece in rows.split(max(1, _PIECE * len(rows) // max(1, rows.numel()))):
            dtype = torch.complex64 if piece.is_complex() else torch.float32
            values = torch.randn(piece.shape, generator=generator, dtype=dtype, device="cpu")
            piece.copy_(values.mul_(std))
