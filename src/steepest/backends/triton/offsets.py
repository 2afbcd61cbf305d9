"""The Triton source that finds an element's place in a buffer of another shape or order.

A GPU has no integer division: one of 64 bits takes dozens of instructions, and many registers. So a chunk divides
only its first element's offset, and multiplies for the others.
"""

from typing import NamedTuple

from steepest.backends import table
from steepest.backends.triton.source import field
from steepest.trace.graph import Buffer
from steepest.trace.passes import Pass


class Mapping(NamedTuple):
    """Takes an offset apart by `lengths`, the innermost first. Each index, and lastly what is left, has a stride."""

    lengths: tuple[str, ...]
    strides: tuple[str, ...]

    def of(self, element: str) -> str:
        """By plain division."""
        terms = []
        for length, stride in zip(self.lengths, self.strides, strict=False):
            terms.append(f"({element}) % {length} * {stride}")
            element = f"({element}) // {length}"
        return f"({' + '.join([*terms, f'({element}) * {self.strides[-1]}'])})"

    def of_start(self, name: str, lanes: int) -> list[str]:
        """The lines that divide `start`, and that `of_lanes` needs for lanes below that number."""
        lines = [f"{name}_left = start", f"{name}_first = 0 * start"]
        for dim, (length, stride) in enumerate(zip(self.lengths, self.strides, strict=False)):
            own = f"{name}{dim}"
            lines += [
                f"{own}_length = {length}",
                f"{own}_outer = {name}_left // {own}_length",
                f"{own}_index = {name}_left - {own}_outer * {own}_length",
                f"{name}_first += {own}_index * {stride}",
                f"{name}_left = {own}_outer",
                # A longer dimension ends at most once among the lanes, as a shorter one does from a later index.
                f"{own}_short = tl.minimum({own}_length, {lanes}).to(tl.uint32)",
                f"{own}_from = tl.maximum({own}_index + {own}_short.to(tl.int64) - {own}_length, 0).to(tl.uint32)",
                f"{own}_inverse = tl.full((), {2**31}, tl.uint32) // {own}_short + 1",
            ]
        return [*lines, f"{name}_first += {name}_left * {self.strides[-1]}"]

    def of_lanes(self, name: str, lane: str) -> str:
        """Of the elements `start + lane`. The product gives the exact quotient while lanes are below 2**15."""
        lane, terms = f"({lane}).to(tl.uint32)", []
        for dim, stride in enumerate(self.strides[:-1]):
            own = f"{name}{dim}"
            outer = f"tl.umulhi(2 * ({own}_from + {lane}), {own}_inverse)"
            terms.append(f"({lane}.to(tl.int64) - {outer}.to(tl.int64) * {own}_length) * {stride}")
            lane = outer
        return f"({' + '.join([f'{name}_first', *terms, f'{lane}.to(tl.int64) * {self.strides[-1]}'])})"


def mapping(pass_: Pass, buffer: Buffer) -> Mapping | None:
    """From an element's offset to that of its value in `buffer`. None unless the buffer is spread or strided."""
    fields = table.fields_of(pass_)
    if buffer in pass_.spread:
        length, stride, _ = (f"tl.maximum({field(index)}, 1)" for index in fields.axes[buffer.level])
        return Mapping((stride, length), ("1", "0", stride))
    if pass_.is_strided(buffer):
        lengths = tuple([f"tl.maximum({field(length)}, 1)" for length, _ in fields.dims[:-1]])
        return Mapping(lengths, tuple([field(stride) for _, stride in fields.dims]))
    return None
