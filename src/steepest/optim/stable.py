"""Adaptive optimizers that guard against unstable steps."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from steepest import rules
from steepest.optim.adams import Betas
from steepest.optim.optimizer import Optimizer, Params
from steepest.settings.options import Options
from steepest.settings.parsing import configurable


@configurable
class CAME(Optimizer):
    """Adafactor with a momentum, which is trusted less where the updates stray from it, as `came_pytorch.CAME`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate. `None`: 2e-4.
        eps: Added to the squared gradients, and to the squared distances from the momentum.
        clip_threshold: The largest root mean square of an update.
        betas: The decays of the momentum, and of the moving averages of those two squares.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.CAME(rules.CAME.lr if lr is None else lr, eps, clip_threshold, betas, weight_decay)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)


@configurable
class ADOPT(Optimizer):
    """Adam that divides by the last step's second moment, and converges for any `betas[1]`, as `timm.optim.Adopt`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the divided gradient, and of the gradient's square.
        eps: The least denominator.
        clip_exp: At step t, a divided gradient is clipped to `(t - 1) ** clip_exp`. `None`: it is not.
        weight_decay: The L2 penalty, which is added to the gradient.
        decoupled: Shrink the weights by `lr * weight_decay`, in place of the L2 penalty.
        corrected_weight_decay: With `decoupled`: multiply that by the current learning rate over the `lr` given here.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        if corrected_weight_decay and not decoupled:
            raise ValueError("corrected_weight_decay=True needs decoupled=True")
        max_lr = float(lr) if corrected_weight_decay else None
        rule = rules.ADOPT(lr, betas, eps, weight_decay, clip_exp, decoupled, max_lr, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class StableAdamW(Optimizer):
    """AdamW with a lower learning rate for a tensor whose gradient outgrows its second moment, as `optimi.StableAdamW`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        weight_decay: Each step shrinks the weights by this, times the tensor's learning rate.
        eps: Added to the denominator.
        decouple_lr: Divide that decay by `max_lr`.
        max_lr: With `decouple_lr`, the schedule's peak. `None`: `lr`.
        kahan_sum: Whether `rounding` is `"compensated"` by default. `None`: yes, unless `differentiable=True`.
        triton: Accepted as in optimi, and selects nothing.
        gradient_release: Refused: `step_in_backward` does that.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if gradient_release:
            raise ValueError("gradient_release=True has another form here: call steepest.step_in_backward(optimizer)")
        if max_lr is not None and not decouple_lr:
            raise ValueError("max_lr has no effect without decouple_lr=True")
        is_compensated = not options.get("differentiable") if kahan_sum is None else kahan_sum
        settings: dict[str, Any] = {"rounding": "compensated" if is_compensated else "stochastic", **options}
        if kahan_sum not in (None, settings["rounding"] == "compensated"):
            raise ValueError(f"kahan_sum={kahan_sum} contradicts rounding={settings['rounding']!r}")
        peak = None if not decouple_lr else float(lr) if max_lr is None else max_lr
        rule = rules.StableAdamW(lr, betas, eps, weight_decay, peak)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **settings)
