"""Parameter groups: no weight decay on biases and norms, and rates that fall with depth."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_WEIGHT_LAYERS = (nn.Linear, nn.Bilinear, nn.Embedding, nn.RNNBase, nn.RNNCellBase, nn.modules.conv._ConvNd)


def param_groups(model: nn.Module, lr: float, weight_decay: float, layer_decay: float = 1.0) -> list[dict[str, Any]]:
    """Groups for any optimizer, the highest rate first.

    With L repeated blocks and a `layer_decay` of d, whatever follows the blocks gets `lr`, block i (from 0) gets
    `lr * d**(L - i)`, and what precedes them gets `lr * d**(L + 1)`. Biases and norms get no weight decay.
    A tied weight belongs to its lowest use, and a frozen one to no group.
    """
    if not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1, got {layer_decay!r}")
    if not (lr >= 0 and weight_decay >= 0):
        raise ValueError(f"lr and weight_decay must be 0 or more, got {lr!r} and {weight_decay!r}")
    blocks = _blocks(model) if layer_decay < 1 else []
    if layer_decay < 1 and not blocks:
        raise ValueError(
            f"layer_decay={layer_decay} needs repeated blocks, and {type(model).__name__} has none: "
            "keep them in an nn.ModuleList, or pass layer_decay=1.0"
        )

    depths = _depths(model, blocks)
    undecayed = {param for module in model.modules() for param in _biases_and_norms(module)}
    members: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for param in model.parameters():
        if param.requires_grad:
            factor = layer_decay ** (len(blocks) + 1 - depths[param])
            members[factor, 0.0 if param in undecayed else weight_decay].append(param)
    return [
        {"params": members[factor, decay], "lr": lr * factor, "weight_decay": decay}
        for factor, decay in sorted(members, reverse=True)
    ]


def final_shape(module: nn.Module, name: str, param: nn.Parameter) -> tuple[int, ...]:
    """The parameter's shape. For a lazy one, a stand-in that tells a matrix from a vector."""
    if not nn.parameter.is_lazy(param):
        return param.shape
    if isinstance(module, _WEIGHT_LAYERS) and name == "weight":
        return (2, 2)
    if name == "bias" or isinstance(module, nn.modules.batchnorm._NormBase):
        return (2,)
    raise ValueError(
        f"{type(module).__name__}.{name} is lazy, and has no shape yet to choose its group by: run a forward pass first"
    )


def _biases_and_norms(module: nn.Module) -> Iterator[nn.Parameter]:
    is_norm = isinstance(module, (nn.LayerNorm, nn.RMSNorm))  # their weights may have any shape
    for name, param in module.named_parameters(recurse=False):
        # A scale of shape (1, 1, width) is a vector, but the weight of a layer with one output is a matrix.
        shape = final_shape(module, name, param)
        is_vector = sum(size > 1 for size in shape) <= 1 and not isinstance(module, _WEIGHT_LAYERS)
        if is_norm or is_vector or len(shape) <= 1 or name == "bias":
            yield param


def _depths(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Parameter, int]:
    """0 before the blocks, i + 1 in block i or just before it, and L + 1 after the last."""
    depths: dict[nn.Parameter, int] = {}
    passed: set[nn.Module] = set()

    def visit(module: nn.Module) -> None:
        is_block = module in blocks
        is_input = not is_block and (not passed or isinstance(module, nn.Embedding))
        depth = 0 if is_input else len(passed) + 1
        for param in module.parameters(recurse=is_block):
            depths[param] = min(depth, depths.get(param, depth))
        if is_block:
            passed.add(module)
        else:
            for child in _children(module):
                visit(child)

    visit(model)
    return depths


def _children(module: nn.Module) -> list[nn.Module]:
    """In the order of definition, but some Hugging Face models define their head before their `base_model`."""
    base = getattr(module, "base_model", None)
    return sorted(module.children(), key=lambda child: child is not base)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, without minor repeats such as a list of output heads."""
    blocks = list(dict.fromkeys(_outermost_repeats(model)))
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[type(block).__name__] += _size(block)
    return [block for block in blocks if 10 * sizes[type(block).__name__] >= max(sizes.values())]


def _outermost_repeats(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if _size(child)]
    if isinstance(module, nn.ModuleList) and len({type(child).__name__ for child in children}) == 1:
        yield from children
        return
    # Elsewhere a block must have a twin and hold layers, or any two linear layers would be a stack.
    kinds = Counter(_kind(child) for child in children)
    for child in children:
        if isinstance(module, _CONTAINERS) and kinds[_kind(child)] > 1 and any(map(_size, child.children())):
            yield child
        else:
            yield from _outermost_repeats(child)


def _kind(module: nn.Module) -> object:
    """Its class; but that of a plain container says nothing, so there the shapes inside."""
    return tuple(param.shape for param in module.parameters()) if type(module) in _CONTAINERS else type(module)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
