"""Prodigy, with its estimate where trainers look for it."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from steepest import rules
from steepest.optim.adams import Betas
from steepest.optim.optimizer import Optimizer, Params
from steepest.settings.options import Group, Options
from steepest.settings.parsing import configurable


@configurable
class Prodigy(Optimizer):
    """Adam that finds its own learning rate, as `prodigyopt.Prodigy`.

    After each step, every group's `"d"` is the estimate, for logging. On a GPU it is a 0-d tensor, so that nothing
    waits unless it is read.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: A factor of the estimate. Leave it at 1, and give it a schedule as usual.
        betas: The decays of the moving averages of the gradient and of its square.
        beta3: The decay of the sums that make the estimate. `None`: the root of `betas[1]`.
        eps: Added to the denominator.
        weight_decay: The decay of the weights.
        decouple: Decay as AdamW does, and not by an L2 penalty.
        use_bias_correction: Use Adam's.
        safeguard_warmup: Leave `lr` out of the estimate's denominator, so that a warm-up cannot inflate it.
        d0: The first estimate.
        d_coef: A factor of each new estimate.
        growth_rate: The largest factor by which the estimate grows in a step.
        fsdp_in_use: Accepted as in prodigyopt, and selects nothing: shards are found.
        slice_p: Make the estimate from every so many weights, and keep its state for those alone. 11 is usual.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = float("inf"),
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        flags = decouple, use_bias_correction, safeguard_warmup
        rule = rules.Prodigy(lr, betas, beta3, eps, weight_decay, *flags, d0, d_coef, growth_rate, slice_p=slice_p)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        param_group["d"] = self.param_groups[0].get("d", param_group["d0"])

    def state_dict(self) -> dict[str, Any]:
        for group in self._groups():
            group["d"] = float(group["d" if "d" in group else "d0"])
        return super().state_dict()

    def _check_mode(self, groups: list[Group]) -> None:
        super()._check_mode(groups)
        rates = [group.get("lr", 0) for group in groups]
        if len(found := {float(lr) for lr in rates if not isinstance(lr, Tensor) or lr.is_cpu} - {0.0}) > 1:
            raise RuntimeError(
                f"Prodigy finds one learning rate, so each group's lr must be the same or 0; got {sorted(found)}"
            )

    def _after_step(self) -> None:
        if (d := next((own["d"] for own in self.state.values() if "d" in own), None)) is not None:
            shown = d.item() if d.is_cpu else d.detach().clone()
            for group in self.param_groups:
                group["d"] = shown
