"""The Triton source of the two stages of the gradients' norm."""

import torch

from steepest.backends import table
from steepest.backends.quantized_grads import SCALES, SQUARES
from steepest.backends.triton.source import (
    STORAGE,
    find_chunk,
    indented,
    kernel,
    loaded,
    operations,
    pointer,
    pointer_to,
    pointers,
)
from steepest.trace.graph import BLOCK, Node

CHUNK = 16384
_TILE = 4096


def squares(dtype: torch.dtype) -> str:
    """Each chunk's sum of squares. Its table has no addresses but the gradients'."""

    def add(source: str, mask: str) -> list[str]:
        raw = f"tl.load({source} + offset + lane{mask})"
        values = _decoded(raw, mask) if dtype == torch.int8 else [f"value = {loaded(dtype, raw, 'tl.float64')}"]
        return [*values, "total += value * value"]

    grad = pointer("address", STORAGE[dtype])
    lines = [
        *find_chunk(table.ADDRESSES, CHUNK),
        f"address = tl.load(grads_ + record) + start * {dtype.itemsize}",
        f"lane = tl.arange(0, {_TILE})",
        f"total = tl.full([{_TILE}], 0, tl.float64)",
        f"if (count == {CHUNK}) & ((address & 15) == 0):",
        f"    aligned = tl.multiple_of({grad}, 16)",
        f"    for offset in tl.static_range(0, {CHUNK}, {_TILE}):",
        indented([indented(add("aligned", ""))]),
        "else:",
        f"    for offset in tl.static_range(0, {CHUNK}, {_TILE}):",
        indented([indented(add(grad, ", mask=offset + lane < count, other=0"))]),
        f"tl.store({pointer('partials', 'tl.float64')} + chunk, tl.sum(total))",
    ]
    return kernel("steepest_squares", "records, chunk_records, grads, partials", lines)


def _decoded(codes: str, mask: str) -> list[str]:
    scales = f"tl.load({pointer_to(SQUARES, SCALES)} + (start + offset + lane) // {BLOCK}{mask})"
    names = {node: f"v{index}" for index, node in enumerate(SQUARES.body)}

    def given(node: Node) -> str | None:
        if node.op != "load":
            return None
        return scales if node.detail == SCALES else loaded(torch.int8, codes, "tl.float32")

    value = names[SQUARES.reductions[0].operand]
    return [*operations(SQUARES.body, names, "tl.float32", given), f"value = {value}.to(tl.float64)"]


def root_of_sum() -> str:
    """One block adds the chunks' sums, always in the same order."""
    lines = [
        *pointers(partials="float64", shared="float64"),
        f"lane = tl.arange(0, {_TILE})",
        f"total = tl.full([{_TILE}], 0, tl.float64)",
        "offset = tl.full((), 0, tl.int64)",
        "while offset < count:",
        "    total += tl.load(partials_ + offset + lane, mask=offset + lane < count, other=0)",
        f"    offset += {_TILE}",
        "tl.store(shared_, tl.sqrt(tl.sum(total)))",
    ]
    return kernel("steepest_norm", "partials, count, shared", lines)
