"""A model's repeated blocks, and its parameters in their order."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence, Set
from dataclasses import dataclass

from torch import nn

from steepest.reading.tensors import Use, all_uses, uses

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass(frozen=True, eq=False)
class Place:
    """Where a parameter is used."""

    use: Use
    ancestors: tuple[nn.Module, ...]  # from the model down to the module that holds it
    block: nn.Module | None


def places(model: nn.Module, blocks: Sequence[nn.Module], as_defined: bool = False) -> list[Place]:
    """In the order in which data seems to pass them; or `as_defined`, but for a `base_model`."""
    found, known = list[Place](), set(blocks)

    def visit(path: str, ancestors: tuple[nn.Module, ...], block: nn.Module | None) -> None:
        module = ancestors[-1]
        inside = module if block is None and module in known else block
        found.extend(Place(use, ancestors, inside) for use in uses(module, path))
        for name, child in _in_order(module, set() if as_defined or inside is not None else known):
            if child not in ancestors:
                visit(f"{path}{name}.", (*ancestors, child), inside)

    visit("", (model,), None)
    return found


def _in_order(module: nn.Module, blocks: Set[nn.Module]) -> list[tuple[str, nn.Module]]:
    """Its children as they are defined, but a `base_model` before its head, and the bottom of a U before the way up."""
    base = getattr(module, "base_model", None)
    children = [(name, child) for name, child in module._modules.items() if child is not None]
    children.sort(key=lambda pair: pair[1] is not base)
    stacks = [pair for pair in children if blocks and not blocks.isdisjoint(pair[1].modules())]
    if (
        len(stacks) > 1
        and not isinstance(module, _CONTAINERS)
        and _is_bottom(*[child for _, child in stacks[::-1][:3]])
    ):
        children.remove(stacks[-1])
        children.insert(children.index(stacks[-2]), stacks[-1])
    return children


def _is_bottom(middle: nn.Module, up: nn.Module, down: nn.Module | None = None) -> bool:
    """Whether `middle`, which is defined last, has the width that the stages of `up` start with and `down` ends in."""
    if isinstance(middle, nn.ModuleList) or not isinstance(up, nn.ModuleList) or not _is_full_block(up):
        return False
    if isinstance(down, nn.ModuleList) and len(down) == len(up) and _is_full_block(middle):
        return _width(middle) == _width(down[-1]) and any(use.is_convolution for use in all_uses(down))
    return _width(up[0]) == _width(middle) != _width(up[-1])


def _width(module: nn.Module) -> int:
    """What most of its layers give."""
    widths = Counter(use.widths[1] for use in all_uses(module) if use.is_layer)
    return widths.most_common(1)[0][0] if widths else 0


def has_blocks(module: nn.Module) -> bool:
    return next(_repeats(module), None) is not None


def innermost(model: nn.Module) -> list[nn.Module]:
    """The repeated modules, without minor repeats such as a list of heads. A stage gives way to its blocks."""
    listed = [
        (module, child)
        for module in model.modules()
        for child in (module.children() if isinstance(module, _CONTAINERS) else ())
        if type(child) not in _CONTAINERS and _is_full_block(child)
    ]
    classes = Counter(type(child).__name__ for _, child in listed)
    full = {child for module, child in listed if classes[type(child).__name__] > 1 or isinstance(module, nn.ModuleList)}

    def opened(module: nn.Module) -> Iterator[nn.Module]:
        inner = list(_repeats(module, full))
        is_stage = all(map(_is_full_block, inner)) and 2 * sum(map(_size, inner)) > _size(module)
        if is_stage and (type(module) is nn.Sequential or len({type(each).__name__ for each in inner}) == 1):
            yield from (block for each in inner for block in opened(each))
        else:
            yield module

    blocks = list(dict.fromkeys(block for each in _repeats(model, full) for block in opened(each)))
    major = set(_major(blocks))
    return [block for block in blocks if block in major or block in full] or _unlisted(model)


def _unlisted(model: nn.Module) -> list[nn.Module]:
    """Blocks that are attributes of their own, as in `self.block1` and `self.block2`."""
    full = [module for module in model.modules() if module is not model and _is_full_block(module)]
    classes = Counter(type(module).__name__ for module in full if type(module) not in _CONTAINERS)
    twins = {module for module in full if classes[type(module).__name__] > 1}
    return [module for module in full if module in twins and twins.isdisjoint([*module.modules()][1:])]


def _is_full_block(module: nn.Module) -> bool:
    """Whether it has a norm and several matrices, which an expert, an attention head or a lone convolution has not."""
    has_norm = any(own and all(use.is_vector for use in own) for own in ([*uses(each)] for each in module.modules()))
    return has_norm and sum(use.is_map for use in all_uses(module)) > 1


def _major(blocks: list[nn.Module]) -> list[nn.Module]:
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[type(block).__name__] += _size(block)
    return [block for block in blocks if 10 * sizes[type(block).__name__] >= max(sizes.values())]


def _repeats(module: nn.Module, known: Container[nn.Module] = ()) -> Iterator[nn.Module]:
    children = [child for child in module.children() if _size(child)]
    if isinstance(module, nn.ModuleList) and len({type(child).__name__ for child in children}) == 1:
        yield from children
        return
    # Elsewhere a block must have a twin and hold layers, or any two linear layers would be a stack.
    kinds = Counter(_kind(child) for child in children) if isinstance(module, _CONTAINERS) else Counter()
    for child in children:
        if child in known or (kinds and kinds[_kind(child)] > 1 and any(map(_size, child.children()))):
            yield child
        else:
            yield from _repeats(child, known)


def _kind(module: nn.Module) -> object:
    """Its class; but that of a plain container says nothing, so there the shapes inside."""
    return tuple(use.shape for use in all_uses(module)) if type(module) in _CONTAINERS else type(module)


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(param) else param.numel() for param in module.parameters())
