"""Adam and its family, with the signatures of torch's classes."""

from typing import TypeAlias

from torch import Tensor
from typing_extensions import Unpack

from steepest import rules
from steepest.optim.optimizer import Optimizer, Params
from steepest.settings.options import Options, OtherOptions
from steepest.settings.parsing import configurable

Betas: TypeAlias = tuple[float | Tensor, float | Tensor]


@configurable
class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        amsgrad: Divide by the largest second moment so far.
        maximize: Go up the gradient, not down.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, in place of the L2 penalty.
        bias_correction: `False` gives the Adam of the original BERT.
        eps_root: Added under the square root.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        eps_root: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.Adam(
            lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay, bias_correction, eps_root
        )
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        amsgrad: Divide by the largest second moment so far.
        maximize: Go up the gradient, not down.
        bias_correction: `False` gives the Adam of the original BERT.
        eps_root: Added under the square root.
        caution: Drop the elements of the update that lack the gradient's sign, and scale up the rest.
        cautious_weight_decay: Do not decay the weights that the update moves away from 0.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        eps_root: float = 0.0,
        caution: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[OtherOptions],
    ) -> None:
        as_adam = lr, betas, eps, weight_decay, amsgrad, maximize, True, bias_correction, eps_root
        rule = rules.AdamW(*as_adam, caution=caution, cautious_weight_decay=cautious_weight_decay)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class SparseAdam(Optimizer):
    """Adam on the rows that a sparse gradient has, as `torch.optim.SparseAdam`. It takes dense gradients too.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, rules.SparseAdam(lr, betas, eps, maximize), fused=fused, **options)


@configurable
class Adamax(Optimizer):
    """Adam with the infinity norm, as `torch.optim.Adamax`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving average of the gradient, and of its largest size.
        eps: Added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.Adamax(lr, betas, eps, weight_decay, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum_decay: How quickly the momentum rises from half of `betas[0]` to all of it.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, in place of the L2 penalty.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.NAdam(lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class RAdam(Optimizer):
    """Adam that is plain momentum until its second moment can be trusted, as `torch.optim.RAdam`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        betas: The decays of the moving averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, in place of the L2 penalty.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.RAdam(lr, betas, eps, weight_decay, decoupled_weight_decay, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )
