"""Each parameter's role, depth and decay."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import nn

from steepest.reading import blocks, copies, declared, heads
from steepest.reading.blocks import Place
from steepest.reading.depths import Towers, reading_pixels
from steepest.reading.tensors import Use, all_uses, check_has_shapes

Kind = Literal["embedding", "hidden", "head", "other"]
KINDS: tuple[Kind, ...] = ("embedding", "head", "hidden", "other")  # a tied parameter has the first of its roles


class Role(NamedTuple):
    """What `steepest.roles` says of one parameter."""

    shape: tuple[int, ...]
    role: Kind
    """`"hidden"` is for the matrices that Muon should take."""
    depth: int
    """0 before the blocks, i + 1 in block i, and one more after the last. A shorter tower starts higher."""
    decay: bool
    stacked: bool = False
    """Whether its last two dimensions are the matrix, and the others count matrices."""
    split: int = 1
    """How many equal matrices it is, which each give some of the outputs."""


class Reading(NamedTuple):
    roles: dict[nn.Parameter, Role]
    top: int  # the depth of what follows the blocks
    unsure: set[nn.Parameter]
    stacks: set[nn.Parameter]  # if they are hidden
    transposed: set[nn.Parameter]  # their columns are the outputs, as in GPT-2


def read(model: nn.Module) -> Reading:
    check_has_shapes(model)
    originals = copies.find(model)
    reading = _read(copies.without(model, originals))
    for part, original in originals.items():
        for use, twin in zip(all_uses(part), all_uses(original), strict=True):
            reading.roles.setdefault(use.param, reading.roles[twin.param])
            reading.transposed.update({use.param} if twin.param in reading.transposed else ())
    return reading


def _read(model: nn.Module) -> Reading:
    places = blocks.places(model, blocks.innermost(model))
    towers, embeddings, undecayed = Towers.of(places), declared.embeddings(model), declared.undecayed(model)
    stems = reading_pixels(places) if towers.top > 1 else set()
    outputs = heads.find(places, declared_heads := declared.heads(model), towers)
    outputs = {place: is_sure for place, is_sure in outputs.items() if place not in stems}
    kinds = {place.use.kind for place in places if place.use.is_transposed}
    transposed = {x.use.param for x in places if x.use.kind in kinds and x.use.is_transposed is not False}
    output_modules = {place.use.module for place in outputs if place.block is None}

    def kind_of(place: Place) -> tuple[Kind, bool]:
        """And whether that is sure."""
        use = place.use
        if use.is_vector or use.is_offset or use.is_depthwise:
            return "other", True
        if use.is_table or use.param in embeddings or place in stems:
            return "embedding", True
        if place in outputs or use.param in declared_heads:
            return "head", outputs.get(place, True)
        if use.is_layer:
            return "other" if 1 in use.shape[:2] and not use.is_convolution else "hidden", not use.may_be_a_stack
        return ("other", True) if use.param in undecayed else _kind_of_bare(place, places)

    spared = undecayed | {place.use.param for place in places if _is_spared(place.use)}
    stacks = {place.use.param for place in places if len(place.use.shape) > 2 and not place.use.is_convolution}
    reading = Reading({}, towers.top, set(), stacks, transposed)
    for place, depth in zip(places, towers.depths(places), strict=True):
        use, (kind, is_sure) = place.use, kind_of(place)
        role = Role(
            shape=() if nn.parameter.is_lazy(use.param) else use.shape,
            role=kind,
            depth=towers.top if use.module in output_modules else depth,
            decay=not (use.is_vector or use.param in spared),
            stacked=kind == "hidden" and use.param in stacks,
        )
        reading.roles[use.param] = _tied(reading.roles.get(use.param, role), role)
        if not is_sure:
            reading.unsure.add(use.param)
    return reading


def _is_spared(use: Use) -> bool:
    """Learned positions and tokens, and biases of several dimensions. A weight norm's length is the weight's."""
    return not (use.is_vector or use.is_map or use.is_lookup or use.name.endswith("weight_g"))


def _tied(one: Role, other: Role) -> Role:
    first = min(one, other, key=lambda role: KINDS.index(role.role))
    return first._replace(depth=min(one.depth, other.depth), decay=one.decay and other.decay)


def _kind_of_bare(place: Place, places: Sequence[Place]) -> tuple[Kind, bool]:
    """Of a matrix or a stack that is not a layer's weight. A map shares a width with its neighbours."""
    use = place.use
    if len(use.shape) > 3 or (place.block is None and len(use.shape) == 2):
        return "other", False
    neighbours = [
        each.use for each in places if each.block is place.block and (each.use.is_layer or each.use.is_vector)
    ]
    fits = not neighbours or any(size in each.shape for each in neighbours for size in use.shape[-2:])
    return "hidden" if fits or len(use.shape) == 2 or "weight" in use.name else "other", fits
