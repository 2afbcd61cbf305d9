"""Frozen copies of a model's blocks, such as a teacher or a target network. They are no levels of their own."""

import copy
from collections import Counter
from collections.abc import Container, Hashable, Iterator

from torch import nn

from steepest.reading import blocks
from steepest.reading.tensors import all_uses


def find(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each copy, with the module that is trained."""
    parts = [part for part in _parts(model) if next(part.parameters(), None) is not None]
    frozen = {part for part in parts if not any(param.requires_grad for param in part.parameters())}
    trained = {_outline(part): part for part in parts if part not in frozen} if frozen else {}
    found: dict[nn.Module, nn.Module] = {}
    inside: set[nn.Module] = set()
    for part in parts:
        if part in frozen and part not in inside and blocks.has_blocks(part) and _outline(part) in trained:
            found[part] = trained[_outline(part)]
            inside.update(part.modules())
    return found


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost first. What a list repeats are blocks, of which any may be frozen, and so may their parts."""
    listed = Counter(type(child) for name, child in module.named_children() if name.isdigit())
    for name, child in module.named_children():
        if not name.isdigit() or listed[type(child)] == 1:
            yield child
            yield from _parts(child)


def _outline(module: nn.Module) -> Hashable:
    return type(module), *[(use.name, use.shape) for use in all_uses(module)]


def without(model: nn.Module, parts: Container[nn.Module]) -> nn.Module:
    """A stand-in that has the model's other modules."""
    if not any(module in parts for module in model.modules()):
        return model
    rest = copy.copy(model)
    kept = [(name, child) for name, child in model._modules.items() if child is not None and child not in parts]
    rest._modules = {name: without(child, parts) for name, child in kept}
    return rest
