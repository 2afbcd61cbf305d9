"""How deep in a model each parameter lies: a level for each block, in towers that each end at the top."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from steepest.reading import declared
from steepest.reading.blocks import Place

_MOST_COLOURS = 4


def reading_pixels(places: Sequence[Place]) -> set[Place]:
    """The convolutions that take an image or a latent: of few channels, or of a width that no layer before gives.

    The latter is the model's first layer, or cuts patches.
    """
    found, widths = set(), set[int]()
    for place in [place for place in places if place.use.is_layer]:
        use, (inputs, outputs) = place.use, place.use.widths
        if use.is_convolution and place.block is None:
            is_new = inputs not in widths and inputs < outputs and (use.cuts_patches or not widths)
            found |= {place} if is_new or inputs <= _MOST_COLOURS else set()
        widths.add(outputs)
    return found


class Towers(NamedTuple):
    """The branches of a model that have blocks and an input of their own. The blocks of the rest form one more."""

    branches: list[nn.Module]
    heights: Counter[nn.Module | None]

    @staticmethod
    def of(places: Sequence[Place]) -> "Towers":
        in_blocks = [place for place in places if place.block is not None]
        branches = _branches(in_blocks, _inputs(places), 0) if in_blocks else []
        towers = Towers(branches, Counter())
        towers.heights.update({place.block: towers.holding(place) for place in in_blocks}.values())
        return towers

    @property
    def top(self) -> int:
        """The depth of what follows the blocks."""
        return max(self.heights.values(), default=0) + 1

    def holding(self, place: Place) -> nn.Module | None:
        return next((branch for branch in self.branches if branch in place.ancestors), None)

    def depths(self, places: Sequence[Place]) -> list[int]:
        """For each place. Block i of the highest tower has i + 1, and so has what lies just before it."""
        passed: dict[nn.Module | None, dict[nn.Module, int]] = {tower: {} for tower in (None, *self.branches)}
        found = []
        for place in places:
            tower, is_input = self.holding(place), place.use.is_lookup
            own, height = passed[tower], self.heights[tower]
            if place.block is not None:
                level = own.setdefault(place.block, len(own) + 1)
            elif height:
                level = 0 if is_input or not own else len(own) + 1
            else:  # beside all the towers
                found.append(0 if is_input else self.top)
                continue
            found.append(self.top - 1 - height + level)
        return found


def _inputs(places: Sequence[Place]) -> list[Place]:
    """The layers that take data: tables, and those of a width that nothing before them has."""
    found, widths, stems = [], set[int](), reading_pixels(places)
    for place in places:
        use = place.use
        is_new = use.is_layer and not any(use.widths[0] % width == 0 for width in widths if width > _MOST_COLOURS)
        if place.block is None and (use.is_lookup or place in stems or is_new):
            found.append(place)
        if use.is_layer or use.is_lookup:
            widths.add(use.widths[1] if use.is_layer else use.shape[1])
    return found


def _branches(in_blocks: Sequence[Place], inputs: Sequence[Place], level: int) -> list[nn.Module]:
    """The towers within the module at `level` that holds all of these places."""
    module = in_blocks[0].ancestors[level]
    if module is in_blocks[0].block or declared.is_encoder_decoder(module):
        return []
    children = list(dict.fromkeys(place.ancestors[level + 1] for place in in_blocks))
    if len(children) == 1:
        return _branches(in_blocks, inputs, level + 1)
    if isinstance(module, nn.Sequential):
        return []
    fed = [child for child in children if any(child in place.ancestors for place in inputs)]
    has_other_input = any(not any(child in place.ancestors for child in fed) for place in inputs)
    return fed if len(fed) > 1 or has_other_input else []
