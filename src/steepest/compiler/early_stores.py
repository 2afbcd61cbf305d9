"""Lets the last pass but one store the slots that it computes anyway, so that the last reads fewer tensors.

Once such a pass has run, the step must be finished. So this is only for the CPU's kernels in one process, where the
rest either follows in the same native call, or can be taken up again after an interrupt.
"""

import dataclasses

from steepest.compiler.program import Program, is_skipped_alone
from steepest.formats.entries import PARAM
from steepest.trace import graph
from steepest.trace.graph import Buffer, Kind, Level, Node
from steepest.trace.passes import Pass


def with_early_stores(program: Program) -> Program:
    """An equivalent program, or the same one where there is nothing to gain."""
    over_elements = [one for one in program.passes if one.domain is Level.ELEMENT]
    if program.calls or len(over_elements) < 2:  # a whole function may raise
        return program
    early, last = over_elements[-2:]
    if program.totals and (skip := last.skip) is not None and is_skipped_alone(skip):
        return program  # the others need its share, which a pass that is skipped does not write
    if not (stores := _finished(early, last)):
        return program
    loads = {node: graph.load(buffer) for buffer, node in stores.items()}
    rest = {buffer: node for buffer, node in last.stores.items() if buffer not in stores}
    passes = {
        early: dataclasses.replace(early, stores=stores, skip=last.skip),
        last: dataclasses.replace(last, stores=rest).with_nodes(loads),
    }
    return dataclasses.replace(program, parts=tuple([passes.get(x, x) for x in program.passes]), writes_early=True)


def _finished(early: Pass, last: Pass) -> dict[Buffer, Node]:
    """The stores whose exact values `early` has, and whose old values `last` has no other use for."""
    stores = {
        buffer: node
        for buffer, node in last.stores.items()
        if buffer.name != PARAM
        and buffer not in last.unless
        and buffer.every == 1
        and (buffer.level, buffer.dtype, node.level, node.kind)
        == (Level.ELEMENT, last.dtype, Level.ELEMENT, Kind.FLOAT)
        and node.args
        and node in set(early.body)
    }
    while True:
        known = set(stores.values())
        nodes = graph.ordered(last.stores.values(), enter=lambda node: node not in known)  # noqa: B023
        if not (needed := {node.detail for node in nodes if node.op == "load"} & stores.keys()):
            return stores
        stores = {buffer: node for buffer, node in stores.items() if buffer not in needed}
