"""Random numbers for rules: a hash of a seed, the step, the parameter and the element. There is no state to keep."""

from steepest.trace import bits, graph
from steepest.trace.graph import Kind, Node, Value
from steepest.trace.refusals import TraceError


def drawn(seed: Value, stream: int, width: int) -> Node:
    """A whole number of so many bits for each element. Each `stream` has others."""
    if not graph.is_tracing():
        raise TraceError("ops.normal and ops.uniform are for a rule's update(): pass their result to a whole function")
    first, second = bits.to_int(graph.lift(stream, Kind.FLOAT)), graph.seed()
    for part in graph.lift(seed, Kind.FLOAT), graph.active().step:  # two words, so that no two steps share a key
        first = bits.mixed(first + bits.mixed(second + bits.to_int(part)))
        second = bits.mixed(second ^ first) + 1
    words = bits.mixed(bits.mixed(graph.position() ^ first) + second)
    found: Node = bits.to_float(bits.shift_right(words, 32 - width))
    return found
