"""Writes the manual's table of what works with what, from the table of optimizers.

python -m tests.compatibility
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import steepest
from tests.table import TABLE

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "compatibility.md"


def step(cls, dtype=torch.float32, sparse=False, in_backward=False, **options):
    param = torch.ones(4, 4, dtype=dtype, requires_grad=True)
    if options.get("differentiable"):  # autograd cannot follow a write to a leaf
        param = param.clone()
        param.retain_grad()
    optimizer = cls([param], **options)
    if in_backward:
        with steepest.step_in_backward(optimizer):
            param.sum().backward()
    else:
        param.grad = torch.ones_like(param).to_sparse(1) if sparse else torch.ones_like(param)
    optimizer.step()


class Feature(NamedTuple):
    works: Callable
    """From a row of the table."""
    arguments: dict
    """Of a `step` that uses the feature."""


FEATURES = {
    "Sparse gradients": Feature(lambda row: row.sparse, {"sparse": True}),
    "Sparse with `lazy=True`": Feature(lambda row: row.elementwise and row.lazy, {"sparse": True, "lazy": True}),
    "Complex weights": Feature(lambda row: row.elementwise, {"dtype": torch.complex64}),
    "`step_in_backward`": Feature(lambda row: not row.coupled, {"in_backward": True}),
    "`differentiable`": Feature(lambda row: row.differentiable, {"differentiable": True}),
    "`caution`, `Hyperball`": Feature(lambda row: row.direction, {"caution": True}),
}
_TEXT = """\
# What works with what

Every optimizer works with clipping and skipping, `ema_decay`, 16-bit weights, every `state_dtype`, `grad_dtype`,
`track_norms`, checkpoints, DDP and FSDP2. Some refuse the features below, with an error that names the cause.

{table}

The cells of Muon and NorMuon are for hidden matrices. Their other parameters, such as embeddings, follow AdamW's row.

FSDP1 flattens parameters, so it takes only the optimizers that take complex weights, and Prodigy without `slice_p`.
`caution` works with neither FSDP1 nor complex weights. The limits of [wrappers](wrappers.md#what-is-refused),
[stepping in the backward pass](step-in-backward.md#what-is-refused) and [CUDA graphs](platforms.md#cuda-graphs) are on
their own pages.

<!-- Written by `python -m tests.compatibility`. -->
"""


def page():
    rows = [
        [f"`{name}`", *("yes" if feature.works(row) else "no" for feature in FEATURES.values())]
        for name, row in TABLE.items()
    ]
    lines = [["Optimizer", *FEATURES], ["---"] * (1 + len(FEATURES)), *rows]
    return _TEXT.format(table="\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
