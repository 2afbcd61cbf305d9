"""A step with whole functions writes some parameters before it has called the function for others."""

from collections.abc import Callable, Collection

import torch

from steepest import interrupts
from steepest.binding.inputs import Inputs
from steepest.formats.entries import STEP


def run(work: Callable[[Collection[int]], None], inputs: Inputs, has_peers: bool) -> None:
    """Ctrl-C leaves all parameters stepped, or none. An exception says which of them were.

    Args:
        work: Steps the parameters, but for those at these indices.
    """
    counts = {index: inputs.state(index)[STEP].detach() for index, grad in enumerate(inputs.grads) if grad is not None}
    before = torch._foreach_mul(list(counts.values()), 1) if counts else []

    def stepped() -> list[int]:
        pairs = zip(counts.items(), before, strict=True)
        return [index for (index, count), old in pairs if not count.is_meta and not torch.equal(count, old)]

    try:
        if has_peers:  # one rank cannot take a step up again by itself
            with interrupts.postponing():
                work(())
        else:
            work(())
    except Exception as error:
        note = "steepest has stepped no parameter."
        if done := stepped():
            note = (
                f"steepest's step was partial: {len(done)} of {len(counts)} parameters have taken it, such as "
                f"{inputs.name(done[0])}. Go back to a checkpoint."
            )
        error.__dict__.setdefault("__notes__", []).append(note)
        raise
    except BaseException:
        if not has_peers and (done := stepped()):
            work(done)
        raise
