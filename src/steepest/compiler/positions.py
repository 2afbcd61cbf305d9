"""A kernel knows an element's offset in this rank's memory. This leads from there to its place in the parameter."""

from steepest.trace import graph
from steepest.trace.graph import Kind, Level, Node
from steepest.trace.passes import Pass


def from_offsets(pass_: Pass, runs: int) -> Pass:
    """The `"place"` nodes are the first element's position, and then each run's length and stride, innermost first."""
    if not pass_.has_positions:
        return pass_
    position, *places = [Node("place", (), Kind.BITS, Level.TENSOR, index) for index in range(1 + 2 * runs)]
    rest = graph.index()
    for length, stride in zip(places[:-2:2], places[1:-2:2], strict=True):
        outer = graph.apply("udiv", rest, length)
        position, rest = position + (rest - outer * length) * stride, outer
    return pass_.with_nodes({node: position + rest * places[-1] for node in pass_.body if node.op == "position"})
