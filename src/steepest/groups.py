"""Parameter groups: no weight decay on biases and norms, and learning rates that fall with depth."""

from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from steepest.reading import blocks
from steepest.reading.table import Roles


class Listing(NamedTuple):
    """What `param_groups` knew of a parameter. Its groups have no names, so loading a checkpoint may need this."""

    call: object  # the same for all that were grouped together
    group: int
    name: str
    position: int  # in `model.parameters()`
    height: tuple[bool, int]  # orders the parameters by their first use, after the tables outside the blocks
    is_vector: bool


listings = WeakIdKeyDictionary()


def param_groups(model: nn.Module, lr: float, weight_decay: float, layer_decay: float = 1.0) -> list[dict[str, Any]]:
    """`steepest.roles(model).groups`, without the parameters' names. The highest learning rate comes first.

    With L repeated blocks and a `layer_decay` of d, whatever follows the blocks gets `lr`, block i (from 0) gets
    `lr * d**(L - i)`, and what precedes them gets `lr * d**(L + 1)`. Biases, norms and learned positions get no
    weight decay. A tied weight belongs to its lowest use, and a frozen one to no group.
    """
    groups = Roles(model, {}).groups(lr, weight_decay, layer_decay)
    positions, call = {param: index for index, param in enumerate(model.parameters())}, object()
    heights: dict[nn.Parameter, tuple[bool, int]] = {}
    vectors = set()
    for index, place in enumerate(blocks.places(model, blocks.innermost(model), as_defined=True)):
        height = place.block is not None or not isinstance(place.use.module, nn.Embedding), index
        heights[place.use.param] = min(height, heights.get(place.use.param, height))
        vectors.update([place.use.param] * place.use.is_vector)
    for index, group in enumerate(groups):
        for name, param in group["params"]:
            listings[param] = Listing(call, index, name, positions[param], heights[param], param in vectors)
    return [group | {"params": [param for _, param in group["params"]]} for group in groups]
