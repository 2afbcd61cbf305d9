"""Cuts a traced step into passes, at each reduction and each whole function.

A pass computes the elements' values anew from the tensors. Only what is small is kept from one pass to the next,
and what a whole function takes or gives.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from steepest.compiler.clipping import GradSummary
from steepest.compiler.program import Program, Result, Sum, WholeCall, is_skipped_alone
from steepest.tensors import pytrees
from steepest.trace import graph
from steepest.trace.graph import Buffer, Kind, Level, Node, Trace
from steepest.trace.passes import LAST, Pass, Reduction, Stage

_FIRST = Stage(0, 0)


@dataclass
class _Draft:
    stores: dict[Buffer, Node] = field(default_factory=dict)
    reductions: list[Reduction] = field(default_factory=list)
    gauges: list[Reduction] = field(default_factory=list)
    copies: dict[Buffer, Buffer] = field(default_factory=dict)
    unless: dict[Buffer, Node] = field(default_factory=dict)


def _seen(buffer: Buffer, domain: Level) -> Buffer:
    """`buffer` as a pass over `domain` sees it."""
    if buffer.level is Level.TENSOR or domain is Level.ELEMENT:
        return buffer
    return buffer._replace(level=Level(buffer.level | (Level.ELEMENT & ~domain)))


def _load(buffer: Buffer, domain: Level) -> Node:
    seen = _seen(buffer, domain)
    return graph.load(seen) if seen.level in (Level.TENSOR, Level.BLOCK) else graph.load(seen, Level.ELEMENT)


def _when_it_stays(buffer: Buffer, node: Node) -> Node | bool:
    """A condition for the whole tensor, under which `node` is the old value. Then that need not be touched."""
    if node.op != "where" or node.args[0].level is not Level.TENSOR or node.args[0].op == "constant":
        return node.op == "load" and bool(node.detail == buffer)
    condition, a, b = node.args[0], *(_when_it_stays(buffer, arm) for arm in node.args[1:])
    arms = [test if x is True else test & x for test, x in ((condition, a), (~condition, b)) if x is not False]
    return functools.reduce(operator.or_, arms) if arms else False


def _otherwise(buffer: Buffer, node: Node) -> Node:
    """`node` where it does not stay, without loading the old value for nothing."""
    if node.op == "where" and node.args[0].level is Level.TENSOR and node.args[0].op != "constant":
        for old, other in (node.args[1:], node.args[:0:-1]):
            if _when_it_stays(buffer, old) is True:
                return other
    return node


def _is_known_on_the_host(node: Node) -> bool:
    return all(each.args or each.op in ("hyperparameter", "constant", "size") for each in graph.ordered([node]))


class Cutter:
    """Call it within `trace`, so that equal nodes stay one.

    Args:
        buffers: The tensors of a parameter.
        shared: The names of the shared slots, which are not among those.
    """

    def __init__(self, trace: Trace, buffers: Sequence[Buffer], shared: Sequence[str], skip: Node | None) -> None:
        self._trace, self._buffers, self._shared, self._skip = trace, tuple(buffers), shared, skip
        self._drafts: dict[tuple[Stage, Level], _Draft] = defaultdict(_Draft)
        self._sums: list[Sum] = []
        self._kept: list[Buffer] = []
        self._passed: list[Buffer] = []
        self._results: dict[Node, list[Result]] = defaultdict(list)  # by their call
        self._stage = functools.cache(self._find_stage)
        self._lowered = functools.cache(self._lower)
        self._summed = functools.cache(self._sum)
        self._stored = functools.cache(self._store)
        self._result = functools.cache(self._take_result)

    def cut(
        self, stores: Mapping[Buffer, Node], shared_stores: Mapping[str, Node], gauges: Mapping[str, Node]
    ) -> Program:
        for total in self._trace.totals:  # this parameter's share counts even if it makes no use of the total
            self._summed(total)
        last = _Draft()
        for name, node in gauges.items():
            result = Buffer(name, torch.float64, Level.TENSOR)
            last.gauges.append(Reduction(result, "squares", self._lowered(node, Level.ELEMENT)))
        for buffer, node in stores.items():
            if buffer.level is Level.ELEMENT and isinstance(stays := _when_it_stays(buffer, node), Node):
                last.unless[buffer] = self._lowered(stays, Level.ELEMENT)
                last.stores[buffer] = self._lowered(_otherwise(buffer, node), Level.ELEMENT)
            elif buffer.level in (Level.TENSOR, Level.BLOCK, Level.ELEMENT):
                last.stores[buffer] = self._lowered(node, Level.ELEMENT)
            elif node.op != "load" or node.detail != buffer:
                is_opaque = buffer.level is Level.OPAQUE
                source = (
                    self._result(node, Level.OPAQUE, buffer.name)
                    if is_opaque
                    else self._stored(node, buffer.level, False)
                )
                last.copies[buffer] = source
        calls = [self._call(call) for call in self._trace.calls]
        # Within a stage the smaller levels come first, since the elements read them.
        passes = [self._pass(self._drafts[key], *key) for key in sorted(self._drafts)]
        parts: list[Pass | WholeCall] = [*passes, *calls, self._pass(last, LAST, Level.ELEMENT, self._skip)]
        parts.sort(key=lambda part: part.stage)
        formulas = {name: self._lowered(node, Level.TENSOR) for name, node in shared_stores.items()}
        values = tuple(self._sums), tuple(self._kept), tuple(self._passed)
        return Program(self._buffers, tuple(parts), self._trace.dtype, *values, formulas, bool(self._trace.answers))

    def _pass(self, draft: _Draft, stage: Stage, domain: Level, skip: Node | None = None) -> Pass:
        stores, reductions = draft.stores, tuple(draft.reductions)
        nodes = graph.ordered([*stores.values(), *(each.operand for each in reductions), *draft.unless.values()])
        used = [*(node.detail for node in nodes if node.op == "load"), *stores, *(each.result for each in reductions)]
        own = self._buffers if domain is Level.ELEMENT else self._buffers[:1]
        buffers = tuple(dict.fromkeys([*own, *used, *draft.copies.values()]))
        dtype = self._trace.dtype if domain is Level.ELEMENT else torch.float64
        return Pass(
            buffers,
            stores,
            skip,
            dtype,
            reductions,
            draft.copies,
            draft.unless,
            stage,
            domain,
            gauges=tuple(draft.gauges),
        )

    def _find_stage(self, node: Node) -> Stage:
        """The first in which `node` can be computed."""
        stage = max(map(self._stage, node.args), default=_FIRST)
        if node.op == "total":
            return Stage(stage.totals + 1, 0)
        return stage.next() if node.op in ("reduce", "result") else stage

    def _lower(self, node: Node, domain: Level) -> Node:
        """`node` as a pass over `domain` computes it."""
        stats, totals = len(GradSummary._fields), len(self._trace.totals)
        if domain is Level.ELEMENT and node.level in (Level.MATRIX, Level.ROW, Level.COLUMN):
            level = Level.COLUMN if node.level is Level.COLUMN else Level.ROW
            value = _load(self._stored(graph.lift(node, Kind.FLOAT), level, False), domain)
            return value != 0 if node.kind is Kind.BOOL else value
        if node.op == "total":
            return graph.shared(stats + node.detail)
        if node.op == "load" and node.detail.name in self._shared:
            return graph.shared(stats + totals + self._shared.index(node.detail.name))
        if node.op == "load":
            return _load(node.detail, domain)
        if node.op in ("reduce", "result"):
            value = _load(self._summed(node) if node.op == "reduce" else self._result(node, node.level, None), domain)
            return value != 0 if node.kind is Kind.BOOL else value
        if not node.args:
            return node
        args = tuple([self._lowered(arg, domain) for arg in node.args])
        level = node.level if node.level in (Level.TENSOR, Level.BLOCK) else Level.ELEMENT
        return graph.node(node.op, args, node.kind, level)

    def _sum(self, node: Node) -> Buffer:
        """Have a reduction computed, or a parameter's share of a total. It is named by its place in the rule."""
        (operand,), is_total = node.args, node.op == "total"
        name = f"<total {node.detail}>" if is_total else f"<sum {_position(node, self._trace.reductions)}>"
        buffer, kind = Buffer(name, torch.float64, node.level), "sum" if is_total else node.detail[0]
        stage, domain = self._stage(operand), operand.level
        if is_total and self._skip is not None and is_skipped_alone(self._skip):  # as if it had no gradient
            operand = graph.apply("where", self._skip, 0, operand)
        reduction = Reduction(_seen(buffer, domain), kind, self._lowered(operand, domain))
        self._drafts[stage, domain].reductions.append(reduction)
        self._sums.append(Sum(buffer, kind, stage, domain, node.detail if is_total else None))
        return buffer

    def _store(self, node: Node, level: Level, is_passed: bool) -> Buffer:
        """Have `node` written for each value of `level`."""
        value, buffers = self._lowered(node, level), self._passed if is_passed else self._kept
        name = f"<{'argument' if is_passed else 'value'} {len(buffers)}>"
        buffers.append(buffer := Buffer(name, torch.float64 if level is Level.TENSOR else self._trace.dtype, level))
        self._drafts[self._stage(node), level].stores[_seen(buffer, level)] = value
        return buffer

    def _take_result(self, node: Node, level: Level, slot: str | None) -> Buffer:
        """Have a whole function's result kept, in the form that `level` and `slot` stand for in a `Result`."""
        results = self._results[node.args[0]]
        name = f"<result {_position(node.args[0], self._trace.calls)}.{len(results)}>"
        buffer = Buffer(name, torch.float64 if level is Level.TENSOR else self._trace.dtype, level)
        results.append(Result(node.detail, buffer, slot))
        return buffer

    def _call(self, call: Node) -> WholeCall:
        function, arguments, outline = call.detail
        on_host = dict.fromkeys(filter(_is_known_on_the_host, call.args))

        def argument(node: object) -> object:
            if not isinstance(node, Node) or node in on_host:
                return node
            if node.op == "result":
                return graph.load(self._result(node, Level.OPAQUE, None))
            if node.level is Level.OPAQUE:
                return graph.load(node.detail._replace(dtype=self._trace.dtype))
            number = graph.lift(node, Kind.FLOAT)
            if self._skip is not None and node.level is not Level.TENSOR:  # a decomposition may refuse an inf
                number = graph.apply("where", self._skip, 0, number)
            value = graph.load(self._stored(number, node.level, True))
            return value != 0 if node.kind is Kind.BOOL else value

        arguments = pytrees.mapped(argument, arguments)
        return WholeCall(self._stage(call), function, arguments, graph.ordered(on_host), outline, self._results[call])


def _position(node: Node, nodes: Sequence[Node]) -> int:
    return next(index for index, other in enumerate(nodes) if other is node)
