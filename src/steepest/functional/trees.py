"""The leaves of a caller's pytrees, which are tensors or NumPy arrays."""

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from steepest.tensors.pytrees import PyTree, children, mapped


def paired(like: PyTree, tree: PyTree, path: str, spread: bool = False) -> list[tuple[str, Any]]:
    """The path and value in `tree` of each leaf of `like`. Dicts are matched by key.

    With `spread`, a leaf of `tree` may stand for a whole branch. None always may.
    """
    if like is None:
        return []
    wanted, found = children(like), children(tree)
    if wanted is None and found is None:
        return [(path, tree)]
    if wanted is not None and found is None and (spread or tree is None):
        found = {key: tree for key in wanted}  # noqa: C420 (torch.compile cannot trace dict.fromkeys everywhere)
    if wanted is None or found is None or set(wanted) != set(found):
        raise ValueError(f"{path} does not have the structure of params: it is {_shape(tree)}, not {_shape(like)}")
    return [leaf for key, child in wanted.items() for leaf in paired(child, found[key], f"{path}[{key!r}]", spread)]


def _shape(tree: PyTree) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    return f"a sequence of {len(tree)}" if isinstance(tree, (list, tuple)) else "a leaf"


def rebuild(like: PyTree, values: Iterable[Any]) -> PyTree:
    """A pytree with the structure of `like`, whose leaves are `values`."""
    remaining = iter(values)
    return mapped(lambda leaf: None if leaf is None else next(remaining), like)


def is_numpy(leaf: object) -> bool:
    return not isinstance(leaf, torch.Tensor) and isinstance(leaf, (np.ndarray, np.generic))


def as_tensor(path: str, leaf: Any, in_place: bool = False) -> torch.Tensor:
    """A leaf as a tensor over the same memory."""
    if isinstance(leaf, torch.Tensor):
        tensor = leaf
    elif isinstance(leaf, np.ndarray if in_place else (np.ndarray, np.generic, numbers.Real)):
        tensor = _from_numpy(path, np.asarray(leaf, dtype=None if is_numpy(leaf) else float), in_place)
    else:
        raise TypeError(f"{path} must be a tensor or a NumPy array, got {type(leaf).__name__}")
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"{path} is {tensor.dtype}; it must be floating-point")
    return tensor


def _from_numpy(path: str, array: np.ndarray, in_place: bool) -> torch.Tensor:
    if array.dtype.kind not in "fc" or array.real.dtype.itemsize > 8:
        raise TypeError(f"{path} is {array.dtype}; it must be a float of 16, 32 or 64 bits, or complex")
    if not array.dtype.isnative:
        raise ValueError(f"{path} is byte-swapped ({array.dtype.str}): convert it with astype({array.dtype.name!r})")
    if in_place and not array.flags.writeable:
        raise ValueError(f"{path} is read-only: copy it, or open its file with mode 'r+'")
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        if in_place:
            raise ValueError(f"{path} has the strides {array.strides}, which cannot be stepped in place: copy it")
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns against writing to it, and it is only read
        return torch.from_numpy(array)


def like(leaf: Any, tensor: torch.Tensor) -> Any:
    """NumPy in, NumPy out."""
    return tensor.detach().numpy() if is_numpy(leaf) else tensor
