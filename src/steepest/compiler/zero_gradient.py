"""Finds from the traced rule whether a zero gradient leaves everything as it is."""

from collections.abc import Mapping, Sequence

from steepest.formats.entries import GRAD, PARAM
from steepest.trace import graph
from steepest.trace.graph import Kind, Level, Node

_KEEP_ZERO = ("neg", "abs", "sqrt", "tanh", "div", "reduce")  # in their first argument


def changes_nothing(param: Node, old: Mapping[str, Node], new: Mapping[str, Node], zeros: Sequence[bool]) -> bool:
    """But for scalar slots. `zeros` tells which hyperparameters are 0. Where it cannot tell, something may change."""
    slots = [name for name, node in old.items() if node.level is not Level.TENSOR]
    if not new.keys() >= set(slots):
        return False
    values: dict[Node, Node | float] = {}
    for node in graph.ordered([param := graph.lift(param, Kind.FLOAT), *new.values()]):
        values[node] = _simplified(node, [values[arg] for arg in node.args], zeros)
    is_kept = isinstance(found := values[param], Node) and found.op == "load" and found.detail.name == PARAM
    return is_kept and all(values[new[name]] is old[name] for name in slots)


def _simplified(node: Node, args: list[Node | float], zeros: Sequence[bool]) -> Node | float:
    """A number, an earlier node that has the same value, or `node` itself."""
    if node.op == "constant":
        return float(node.detail)
    if (node.op == "load" and node.detail.name == GRAD) or (node.op == "hyperparameter" and zeros[node.detail]):
        return 0.0
    numbers = [None if isinstance(arg, Node) else arg for arg in args]
    if (node.op == "mul" and 0 in numbers) or (node.op in _KEEP_ZERO and numbers[0] == 0):
        return 0.0
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(node.op, ...)
    if numbers[1:] == [neutral] or (node.op == "where" and args[1] is args[2]):
        return args[node.op == "where"]
    return args[1] if node.op != "sub" and numbers[:1] == [neutral] else node
