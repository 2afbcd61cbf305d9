"""Finds what a slot holds from the traced rule, so that one which is divided by is never rounded to 0.

It goes by the graph alone and by no value, because codes must be read as they were written.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch

from steepest.compiler.pipeline import Pipeline
from steepest.compiler.tracing import Settings
from steepest.formats.entries import SlotSpec, Table
from steepest.rules import fields
from steepest.trace import graph
from steepest.trace.graph import Level, Node

_SHAPES = ((64, 96), (96,), (8, 6, 3, 3))  # a rule may have a formula for each
_KEEP_SIZES = ("add", "mul", "div", "where")


@functools.lru_cache(fields.KEPT)
def _found(kernel_key: Hashable) -> dict[Table, Table]:
    return {}


def completed(pipeline: Pipeline) -> Pipeline:
    """With a table in which every slot says what it holds."""
    declared, table = pipeline.slots(), pipeline.table
    quantizable = [slot for slot in table.slots if slot.level is Level.ELEMENT and slot.narrowest != torch.float32]
    if not (undeclared := {slot.name for slot in quantizable if declared[slot.name].holds is None}):
        return pipeline
    if table not in (found := _found(fields.split(pipeline.rule, []))):
        traces = list(_traces(pipeline))
        slots = [_as_used(slot, traces) if slot.name in undeclared else slot for slot in table.slots]
        found[table] = Table.of(tuple(slots), table.averaged)
    return pipeline.with_table(found[table])


def _traces(pipeline: Pipeline) -> Iterator["_Uses"]:
    settings = Settings(pipeline)
    for shape in _SHAPES:
        try:
            yield _Uses(*settings.traced_rule(shape))
        except Exception:  # it need not take this shape. A faulty rule fails again at its step, with its parameter
            continue


def _as_used(slot: SlotSpec, traces: list["_Uses"]) -> SlotSpec:
    uses = [each for each in traces if slot.name in each.new]
    found = {each.holds(slot.name) for each in uses} or {"signed"}
    is_mixed = any(slot.name in each.in_calls for each in uses)  # as a momentum that is rotated
    slot = slot._replace(holds=found.pop() if len(found) == 1 else "exact")
    return slot._replace(narrowest=torch.int8) if is_mixed and slot.narrowest.itemsize < 2 else slot


class _Uses:
    """How one trace reads and renews the slots."""

    def __init__(self, param: Node, old: Mapping[str, Node], new: Mapping[str, Node]) -> None:
        self.new, self._old = new, old
        self._slots = {node: name for values in (new, old) for name, node in values.items()}
        self._as_divisor: dict[str, set[str]] = defaultdict(set)
        self.in_calls: set[str] = set()
        self._follow = functools.cache(self._follow_divisor)
        for node in graph.ordered([param, *new.values()]):
            if node.op in ("div", "atan2", "log"):
                self._follow(node.args[-1], "positive")
            elif node.op == "pow" and not (node.args[1].op == "constant" and node.args[1].detail >= 0):
                self._follow(node.args[0], "squared")
            elif node.op == "call":
                inputs = graph.ordered(node.args, enter=lambda each: each not in self._slots)
                self.in_calls.update(self._slots[each] for each in inputs if each in self._slots)

    def _follow_divisor(self, node: Node, holds: str) -> None:
        if node in self._slots:
            self._as_divisor[self._slots[node]].add(holds)
        elif node.level is Level.ELEMENT and node.op != "result":
            if node.op in ("sqrt", "pow") and holds != "exact":
                holds = "squared"
            elif node.op not in _KEEP_SIZES or (node.op == "mul" and node.args[0] is node.args[1]):
                holds = "exact"  # a difference or a size, which only the exact value keeps from 0
            for arg in node.args[node.op == "where" :]:
                self._follow(arg, holds)

    def holds(self, name: str) -> str:
        uses, new = self._as_divisor.get(name, set()), self.new[name]
        if new.op == "result":  # a whole function may do anything with it
            return "exact"
        is_size = self._is_size(new, self._old[name])
        if not uses:
            return "squared" if name in self.in_calls and is_size else "signed"
        if uses == {"squared"}:  # its root is taken, so it is not negative
            return "squared"
        return "positive" if uses == {"positive"} and is_size else "exact"

    def _is_size(self, node: Node, old: Node) -> bool:
        """Whether it is a mix of the `old` value and of some that are not negative. Coefficients count as such."""
        if node is old or node.level is Level.TENSOR or node.op in ("abs", "sqrt", "exp"):
            return True
        if node.op == "mul":
            return all(count % 2 == 0 or self._is_size(each, old) for each, count in Counter(_factors(node)).items())
        if node.op == "sub":  # as in a lerp
            return any(arg is old for arg in node.args) and all(self._is_size(arg, old) for arg in node.args)
        if node.op == "where" and _is_maximum(node):
            return any(self._is_size(arg, old) for arg in node.args[1:])
        return node.op in _KEEP_SIZES and all(self._is_size(arg, old) for arg in node.args[node.op == "where" :])


def _factors(node: Node) -> list[Node]:
    return [each for arg in node.args for each in _factors(arg)] if node.op == "mul" else [node]


def _is_maximum(node: Node) -> bool:
    condition, *arms = node.args
    tests = condition.args if condition.op == "or" else (condition,)
    return any(test.op == "gt" and list(map(id, test.args)) == list(map(id, arms)) for test in tests)
