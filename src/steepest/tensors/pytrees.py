"""Mappings, lists, tuples and dataclasses within each other. Unlike torch's pytrees, they need no registration."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

PyTree: TypeAlias = Any
_USUAL_LEAVES = (torch.Tensor, torch.nn.Parameter, float, int, bool, str, type(None))


def children(tree: PyTree) -> dict[Any, PyTree] | None:
    """By key, index or field. None for a leaf."""
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if isinstance(tree, dict) or (hasattr(type(tree), "keys") and isinstance(tree, Mapping)):  # which is slow to ask
        return dict(tree)
    if not hasattr(type(tree), "__dataclass_fields__"):
        return None
    return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}


def mapped(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """`tree` with `function` applied to each leaf."""
    if type(tree) in _USUAL_LEAVES:
        return function(tree)
    if isinstance(tree, (list, tuple)):
        cls = tuple if isinstance(tree, torch.Size) else type(tree)
        entries = [function(x) if type(x) in _USUAL_LEAVES else mapped(function, x) for x in tree]
        return cls(*entries) if hasattr(tree, "_fields") else cls(entries)
    if (old := children(tree)) is None:
        return function(tree)
    new = {key: mapped(function, child) for key, child in old.items()}
    if isinstance(tree, Mapping):
        return OrderedDict(new) if isinstance(tree, OrderedDict) else new
    record = copy.copy(tree)
    for name, value in new.items():
        object.__setattr__(record, name, value)
    return record


def leaves(tree: PyTree) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found
