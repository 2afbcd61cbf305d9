"""Finds the output layers: those outside the blocks whose result no other layer can be reading."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence, Set

from torch import nn

from steepest.reading.blocks import Place
from steepest.reading.depths import Towers

_NEVER_LAST = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def find(places: Sequence[Place], declared: Set[nn.Parameter], towers: Towers) -> dict[Place, bool]:
    """Each with whether that is sure."""
    flow = _Flow([place for place in places if place.use.is_map], towers)
    heads = {place: True for place in flow.loose if place.use.param in declared}
    early = [place for place in flow.loose if flow.is_defined_early(place)]
    for place in reversed([place for place in flow.loose if place not in heads and not flow.is_followed(place)]):
        readers, (inputs, outputs) = flow.readers(place), place.use.widths
        if readers:  # which may be heads beside it, if its width happens to be that of their input
            if flow.blocks and all(each in heads and each.use.widths[1] == outputs for each in readers):
                heads[place] = len(towers.heights) > 1
            elif all(flow.is_like_the_first(each) for each in readers):
                heads[place] = False
        elif not any(head is not place and flow.feeds(place, head) for head in early):
            heads[place] = flow.is_at_an_end(place) or all(later in heads for later in flow.after(place))
        elif flow.blocks and inputs == outputs:  # it feeds a head that is defined before it, or is another
            heads[place] = False
    if plain := {place: is_sure for place, is_sure in heads.items() if not flow.modulates(place)}:
        return plain
    return heads if heads or declared else dict.fromkeys(flow.last_resort(), False)


class _Flow:
    """The maps of a model in their order, and what their widths and containers tell of which feeds which."""

    def __init__(self, maps: list[Place], towers: Towers) -> None:
        self.maps, self._towers = maps, {place: towers.holding(place) for place in maps}
        self._positions = {place: position for position, place in enumerate(maps)}
        self._within: dict[nn.Module, list[Place]] = defaultdict(list)
        for place in maps:
            for module in place.ancestors:
                self._within[module].append(place)
        repeated = {place.block for place in maps if place.block is not None}
        self.blocks = {block for block in repeated if not _is_a_funnel(self._within[block])}
        self._in_blocks: dict[nn.Module | None, list[int]] = defaultdict(list)  # the positions in each tower
        for place in (place for place in maps if place.block in self.blocks):
            self._in_blocks[self._towers[place]].append(self._positions[place])
        self.loose = [
            place
            for place in maps
            if place.use.is_layer
            and place.block not in self.blocks
            and not any(isinstance(module, _NEVER_LAST) for module in place.ancestors)
        ]
        self.readers = functools.cache(self._readers)

    def after(self, place: Place) -> list[Place]:
        return self.maps[self._positions[place] + 1 :]

    def _sequences(self, place: Place) -> list[tuple[list[Place], list[Place]]]:
        """For each `Sequential` around it, the outermost first: its maps, and those of its child that holds `place`."""
        pairs = itertools.pairwise(place.ancestors)
        return [
            (self._within[outer], self._within[inner]) for outer, inner in pairs if isinstance(outer, nn.Sequential)
        ]

    def chain_start(self, place: Place) -> Place:
        """The first of the maps that lead to it through a `Sequential`."""
        return next((outer[0] for outer, inner in self._sequences(place) if outer[0] is not inner[0]), place)

    def is_followed(self, place: Place) -> bool:
        """Whether a map comes after it in a `Sequential`, or it opens a unit, such as attention, that one closes."""
        if any(outer[-1] is not inner[-1] for outer, inner in self._sequences(place)):
            return True
        lists = [
            self._within[module] for module in place.ancestors if isinstance(module, nn.Sequential | nn.ModuleList)
        ]
        if any(maps[-1].block in self.blocks for maps in lists):  # as a downsampling between stages
            return True
        if self._lies_between_blocks(place) and place.use.widths[0] == place.use.widths[1]:  # as after an attention
            return True
        unit = self._within[place.ancestors[-2]] if len(place.ancestors) > 1 else self.maps
        last = unit[-1]
        is_closed = last is not place and last.use.is_layer and last.use.widths[1] == place.use.widths[0]
        if is_closed and len(unit) == 2:  # then the last must take all of its result, or an equal part
            is_closed = place.use.widths[1] % max(last.use.widths[0], 1) == 0
        return is_closed and last.block is place.block and len(unit) < len(self.maps)

    def _readers(self, place: Place) -> list[Place]:
        """The later maps that can take its result."""
        return [later for later in self.after(place) if self.can_read(later, place)]

    def can_read(self, reader: Place, place: Place) -> bool:
        return self._takes(reader, place) and not self._is_beside(reader, place)

    def feeds(self, place: Place, early: Place) -> bool:
        """For a layer that is defined before it. Beside blocks, a width that merely divides is no sign of that."""
        return self.can_read(early, place) and (not self.blocks or early.use.widths[0] in (0, place.use.widths[1]))

    def _takes(self, later: Place, place: Place) -> bool:
        width, is_in_block = place.use.widths[1], later.block in self.blocks
        if later.block is not None and is_in_block and later is not self._within[later.block][0]:
            # Further inside, a block takes only a condition: a width that is no part of one that it makes itself.
            made = (each.use.widths[1] for each in self._within[later.block] if each.use.is_layer)
            return later.use.is_layer and later.use.widths[0] == width > 0 and all(x % width for x in made)
        if not later.use.is_layer:
            return width in later.use.shape
        is_flattened = place.use.is_convolution and not later.use.is_convolution and not is_in_block
        inputs = later.use.widths[0]
        return inputs in (0, width) or (is_flattened and inputs % max(width, 1) == 0 and inputs != place.use.widths[0])

    def _is_beside(self, later: Place, place: Place) -> bool:
        """Whether it is in another tower, or starts a chain from the same input, as a critic beside an actor does."""
        if len({self._towers[place], self._towers[later]} - {None}) > 1:
            return True
        start = self.chain_start(place)
        starts_a_chain = self.chain_start(later) is later and bool(self._sequences(later))
        is_same_input = later.use.is_layer and later.use.widths[0] == start.use.widths[0] != place.use.widths[0]
        return start is not place and starts_a_chain and is_same_input

    def is_like_the_first(self, place: Place) -> bool:
        """Whether it may read the model's input again, as a critic does after an actor."""
        first = self.maps[0].use
        is_alike = first.is_layer and place.use.is_layer and place.use.widths == first.widths
        return is_alike and not self.blocks and len(set(first.widths) - {0}) == 2

    def is_at_an_end(self, place: Place) -> bool:
        """A layer in the middle whose width nothing takes may still be read, through a concatenation."""
        if self.chain_start(place) is not place or place is self.maps[0]:
            return True
        return bool(self.blocks) and not self._lies_between_blocks(place)

    def _lies_between_blocks(self, place: Place) -> bool:
        """Of its own tower."""
        positions = self._in_blocks[self._towers[place]]
        return bool(positions) and positions[0] < self._positions[place] < positions[-1]

    def is_defined_early(self, place: Place) -> bool:
        """Whether it stands alone and nothing takes its result, though layers that do feed others come after it."""
        if self.is_followed(place) or self.chain_start(place) is not place or self.readers(place):
            return False
        return any(
            each.block in self.blocks or (each.use.is_layer and self.readers(each)) for each in self.after(place)
        )

    def modulates(self, place: Place) -> bool:
        """Whether it turns a condition into shifts and scales: a SiLU, and then several times the blocks' width."""
        siblings = list(place.ancestors[-2].children()) if len(place.ancestors) > 2 else []
        before = siblings[: siblings.index(place.use.module)] if place.use.module in siblings else []
        inputs, outputs = place.use.widths
        return bool(self.blocks and before) and isinstance(before[-1], nn.SiLU) and outputs >= 2 * inputs > 0

    def last_resort(self) -> list[Place]:
        """Where no layer stands out: a square one outside the blocks, or else the last of a plain list of layers."""
        square = [place for place in self.loose if len(set(place.use.widths)) == 1 and not place.use.is_convolution]
        plain = [place for place in self.maps[-1:] if place.use.is_layer and place.block is place.use.module]
        return [place for place in square if not (self.is_followed(place) or self._ends_an_input(place))][-1:] or plain

    def _ends_an_input(self, place: Place) -> bool:
        """Whether it is the last of a unit before the blocks, such as the embedding of a time."""
        unit = self._within[place.ancestors[-2]] if len(place.ancestors) > 2 else []
        return len(unit) > 1 and any(each.block in self.blocks for each in self.after(place))


def _is_a_funnel(maps: Sequence[Place]) -> bool:
    """Whether a repeated module is a mere chain of layers to another width, as in a list of heads or of layers."""
    widths = [place.use.widths for place in maps if place.use.is_layer]
    is_chain = len(widths) == len(maps) and all(one[1] == other[0] for one, other in itertools.pairwise(widths))
    has_attention = sum(inputs == outputs for inputs, outputs in widths) > 2
    return is_chain and not has_attention and widths[0][0] != widths[-1][1]
