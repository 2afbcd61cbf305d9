"""Optimizers beyond torch's. Their arguments are named as in their authors' packages."""

from collections.abc import Set

from torch import Tensor, nn
from typing_extensions import Unpack

from steepest import rules
from steepest.optim.adams import Betas
from steepest.optim.optimizer import Optimizer, Params
from steepest.optim.stacks import warn_if_flattened
from steepest.rules.terms import is_zero
from steepest.settings.options import Group, Options, OtherOptions
from steepest.settings.parsing import configurable


@configurable
class Lion(Optimizer):
    """Steps by the sign of a momentum, with half of AdamW's state. It wants a learning rate 3 to 10 times lower.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The momentum's share in the value whose sign is taken, and its decay.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        maximize: Go up the gradient, not down.
        caution: Drop the elements of the update that lack the gradient's sign, and scale up the rest.
        cautious_weight_decay: Do not decay the weights that the update moves away from 0.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        caution: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[OtherOptions],
    ) -> None:
        rule = rules.Lion(lr, betas, weight_decay, caution=caution, cautious_weight_decay=cautious_weight_decay)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)


@configurable
class AdEMAMix(Optimizer):
    """AdamW with a second, slow momentum, for long runs.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the fast momentum, of the second moment and of the slow momentum.
        alpha: The weight of the slow momentum.
        beta3_warmup: The steps over which its decay rises from `betas[0]`.
        alpha_warmup: The steps over which its weight rises from 0.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.AdEMAMix(lr, betas, alpha, beta3_warmup, alpha_warmup, eps, weight_decay)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)


@configurable
class LAMB(Optimizer):
    """AdamW for very large batches: each tensor's step is `lr` times its own norm.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The weights times this are added to the update, before that is scaled.
        always_adapt: Also scale the tensors that have no weight decay, which timm does not.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        always_adapt: bool = True,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.LAMB(lr, betas, eps, weight_decay, always_adapt=always_adapt)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)


@configurable
class LARS(Optimizer):
    """SGD for very large batches, as `timm.optim.Lars`: each tensor's gradient is scaled to that tensor's norm.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        momentum: The decay of the sum of past gradients. 0 keeps none.
        dampening: A gradient enters that sum times `1 - dampening`.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Use Nesterov's momentum.
        trust_coeff: The scaled gradient's norm, relative to the tensor's.
        eps: Added to the denominator.
        trust_clip: Never step further than plain SGD at the learning rate `lr` would, as in LARC.
        always_adapt: Also scale the tensors that have no weight decay. `None`: only if no group has any.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 1e-3,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool | None = None,
        foreach: bool | None = None,
        *,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.LARS(lr, momentum, dampening, weight_decay, nesterov, trust_coeff, eps, trust_clip, always_adapt)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)

    def _as_stepped(self, groups: list[Group]) -> list[Group]:
        if all(is_zero(group.get("weight_decay", self.defaults["weight_decay"])) for group in groups):
            return groups
        return [
            group | {"always_adapt": False} if group.get("always_adapt", False) is None else group for group in groups
        ]


@configurable
class SOAP(Optimizer):
    """AdamW in the eigenbasis of Shampoo's preconditioner.

    Args:
        params: Tensors, named tensors, groups of them, or a module. A group of stacked matrices needs the key
            `stacked=True`.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        shampoo_beta: The decay of the preconditioner. Below 0: `betas[1]`.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        precondition_frequency: The basis is renewed after so many steps.
        max_precond_dim: A longer dimension has no preconditioner.
        merge_dims: Flatten a convolution after its first dimension. With `False` each dimension has a
            preconditioner, as in the authors' code, which takes far less memory.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    _convolutions: Set[Tensor] = frozenset()

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: Betas = (0.95, 0.95),
        shampoo_beta: float = -1,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10_000,
        *,
        merge_dims: bool = True,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = lr, betas, eps, weight_decay, shampoo_beta, precondition_frequency, max_precond_dim
        if isinstance(params, nn.Module):
            layers = [layer for layer in params.modules() if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d)]
            self._convolutions = {param for layer in layers for param in layer.parameters()}
        super().__init__(
            params,
            rules.SOAP(*settings, merge_dims=merge_dims),
            foreach=foreach,
            fused=fused,
            maximize=maximize,
            **options,
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group.get("merge_dims", True):
            warn_if_flattened("SOAP", param_group, self._convolutions)


@configurable
class ScheduleFreeAdamW(Optimizer):
    """AdamW with no learning rate schedule. Call `eval()` before evaluating or saving, and `train()` to go on.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The average's share in the weights at which gradients are taken, and the second moment's decay.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        warmup_steps: The steps over which the learning rate rises from 0.
        r: Step t counts in the average with the factor `t ** r`.
        weight_lr_power: It also counts with this power of the largest learning rate so far.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2.5e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        fused: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.ScheduleFreeAdamW(lr, betas, eps, weight_decay, warmup_steps, r, weight_lr_power)
        super().__init__(params, rule, foreach=foreach, fused=fused, maximize=maximize, **options)
