"""What an optimizer tells of its steps."""

import math

import torch

from steepest.monitoring.gauges import KINDS
from steepest.monitoring.tally import Names, Skip
from steepest.optim.report import StepReport
from steepest.optim.stepper import Stepper


class Monitored(torch.optim.Optimizer):
    """The part of `Optimizer` that reports. A GPU is waited for only when a number is read."""

    _stepper: Stepper

    @property
    def last_step(self) -> StepReport:
        """The last step's `grad_norm` and `grad_norms`, and whether it `clipped` or `skipped`."""
        return self._stepper.report()

    @property
    def last_skip(self) -> Skip | None:
        """Of the latest skipped step: which `step` it was, the `name` of the parameter to blame, and `grad_norm`."""
        with self._stepper.lock:
            self._stepper.tally.settle()
            return self._stepper.tally.last_skip(self._names())

    def metrics(self) -> dict[str, float]:
        """Python's numbers, for any logger. One rank may ask by itself.

        They are `skipped_steps` and `clipped_steps` since it was built, and the last step's `grad_norm` if it took
        one. With `track_norms`, each parameter that had a gradient adds `grad_norm/NAME`, `weight_norm/NAME` (after
        the step) and `update_norm/NAME`. NAME is its name, or else its index.
        """
        with (stepper := self._stepper).lock:
            stepper.tally.settle()
            found: dict[str, float] = {"skipped_steps": stepper.tally.skipped, "clipped_steps": stepper.tally.clipped}
            by_param, total = stepper.gauges.read(stepper.backend) if stepper.gauges else {}, stepper.report().grad_norm
            is_whole = by_param and all(group.get("track_norms") for group in self.param_groups)
        grads, names = [each.get("grad_norm") for each in by_param.values()], self._names()
        if total is not None:
            found["grad_norm"] = total.item()
        elif is_whole and None not in grads and stepper.norm_group is None:
            found["grad_norm"] = math.hypot(*filter(None, grads))
        return found | {f"{kind}/{names(x)}": own[kind] for kind in KINDS for x, own in by_param.items() if kind in own}

    def _names(self) -> Names:
        names: dict[torch.Tensor, str] = {}
        for group in self.param_groups:
            given = group.get("param_names", ())
            for place, param in enumerate(group["params"]):
                names.setdefault(param, given[place] if place < len(given) else str(len(names)))
        return lambda param: names.get(param, "one that has left the optimizer")
