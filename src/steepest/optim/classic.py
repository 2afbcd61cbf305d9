"""torch's other optimizers. Each class gives its rule the signature of torch's class."""

from typing import Any

from torch import Tensor, no_grad
from torch.nn.parameter import is_lazy
from typing_extensions import Unpack

from steepest import rules
from steepest.optim.optimizer import Optimizer, Params
from steepest.settings.groups import named_params, pipeline_of
from steepest.settings.options import Options
from steepest.settings.parsing import configurable
from steepest.state.maker import StateMaker


@configurable
class SGD(Optimizer):
    """Gradient descent with momentum, as `torch.optim.SGD`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        momentum: The decay of the sum of past gradients. 0 keeps none.
        dampening: A gradient enters that sum times `1 - dampening`.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.SGD(lr, momentum, dampening, weight_decay, nesterov, maximize)
        super().__init__(params, rule, foreach=foreach, differentiable=differentiable, fused=fused, **options)


@configurable
class Adagrad(Optimizer):
    """Divides by the root of the sum of all past squared gradients, as `torch.optim.Adagrad`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        lr_decay: The learning rate at step t is `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: Where the sum starts.
        eps: Added to the denominator.
        maximize: Go up the gradient, not down.
        eps_root: Added under the square root.
        rowwise: Keep one sum for each row, of the mean of the row's squares.
        **options: Those of every `Optimizer`.
    """

    _saves_first_states = True  # torch's class expects state for every parameter

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_root: float = 0.0,
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.Adagrad(
            lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize, eps_root, rowwise=rowwise
        )
        super().__init__(params, rule, foreach=foreach, differentiable=differentiable, fused=fused, **options)

    @no_grad()
    def share_memory(self) -> None:
        """Make the state now, in shared memory, for processes that step the same parameters."""
        maker, pipelines = StateMaker(), [pipeline_of(self._stepper.algorithm, group) for group in self._groups()]
        for name, group, param in named_params(self.param_groups):
            if not is_lazy(param):
                self.state[param].update(maker.complete(name, param, self.state[param], pipelines[group]).entries)
        for entries in self.state.values():
            for tensor in entries.values():
                tensor.share_memory_()

    def torch_state_dict(self) -> dict[str, Any]:
        """With `rowwise`, every element gets its row's sum."""
        saved = super().torch_state_dict()
        for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
            for key, param in zip(group["params"], own["params"], strict=True) if group.pop("rowwise", False) else ():
                if (state := saved["state"].get(key)) is not None:
                    state["sum"] = state.pop("sum" if param.ndim > 1 else "vector_sum").expand_as(param).clone()
        return saved


@configurable
class Adadelta(Optimizer):
    """Scales by the ratio of past updates to past gradients, as `torch.optim.Adadelta`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        rho: The decay of the moving averages of both their squares.
        eps: Added under both square roots.
        weight_decay: The L2 penalty, which is added to the gradient.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.Adadelta(lr, rho, eps, weight_decay, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class RMSprop(Optimizer):
    """Divides by the root of a moving average of squared gradients, as `torch.optim.RMSprop`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        alpha: The decay of that average.
        eps: Added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum: The decay of the sum of past updates. 0 keeps none.
        centered: Subtract the square of the average gradient first.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.RMSprop(lr, alpha, eps, weight_decay, momentum, centered, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class Rprop(Optimizer):
    """Steps by the gradient's sign, with a step size for each weight, as `torch.optim.Rprop`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The first step size.
        etas: The factors of a step size after a change of sign, and after none.
        step_sizes: The least and the largest step size.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.Rprop(lr, etas, step_sizes, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class ASGD(Optimizer):
    """SGD that keeps the average of its weights in the state's `ax`, as `torch.optim.ASGD`.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The learning rate.
        lambd: The decay of the weights and of the learning rate.
        alpha: The learning rate at step t is `lr / (1 + lambd * lr * t) ** alpha`.
        t0: The step at which averaging starts.
        weight_decay: The L2 penalty, which is added to the gradient.
        maximize: Go up the gradient, not down.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        rule = rules.ASGD(lr, lambd, alpha, t0, weight_decay, maximize)
        super().__init__(
            params, rule, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused, **options
        )


@configurable
class Adafactor(Optimizer):
    """Keeps a matrix's second moment as a row and a column, as `torch.optim.Adafactor`.

    Given `scale_parameter` or `relative_step`, it is `transformers.Adafactor`, in which both default to true.

    Args:
        params: Tensors, named tensors, groups of them, or a module.
        lr: The largest step, relative to the root mean square of the tensor's weights. With `relative_step`, leave it
            out or pass `None`.
        beta2_decay: At step t, the new square's share in the second moment is `t ** beta2_decay`.
        eps: The least root of a second moment, where `None` is the dtype's epsilon; and the least root mean square
            of the weights. In transformers' form the first is added to each square, and `None` is 1e-30.
        d: The largest root mean square of an update.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`; in transformers' form, by the tensor's
            own learning rate in place of `lr`.
        maximize: Go up the gradient, not down.
        scale_parameter: Multiply the learning rate by the root mean square of the tensor's weights.
        relative_step: The learning rate at step t is `min(1e-2, t ** -0.5)`.
        warmup_init: With `relative_step`: `1e-6 * t` stands in for that 1e-2.
        beta1: The decay of a moving average of the updates. `None` keeps none.
        clip_threshold: transformers' name of `d`.
        decay_rate: Its name of `beta2_decay`.
        min_dim_size_to_factor: As in timm: factor only longer dimensions, and of a convolution the channels.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        fused: bool | None = None,
        scale_parameter: bool | None = None,
        relative_step: bool | None = None,
        warmup_init: bool = False,
        beta1: float | None = None,
        clip_threshold: float | None = None,
        decay_rate: float | None = None,
        min_dim_size_to_factor: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        form: dict[str, Any] = {
            "warmup_init": warmup_init,
            "beta1": beta1,
            "min_dim_size_to_factor": min_dim_size_to_factor,
        }
        if scale_parameter is not None or relative_step is not None:
            given = {"scale_parameter": scale_parameter, "relative_step": relative_step}
            form |= {name: True if value is None else value for name, value in given.items()}
            if form["relative_step"] and lr not in (None, 1e-2):
                raise ValueError(f"relative_step=True chooses the learning rate, so it cannot take lr={lr}")
            lr = 1e-2 if form["relative_step"] else lr
        elif warmup_init or beta1 is not None or min_dim_size_to_factor is not None:
            raise ValueError(f"{', '.join(form)} belong to transformers' form: pass scale_parameter or relative_step")
        beta2_decay, d = (
            beta2_decay if decay_rate is None else decay_rate,
            d if clip_threshold is None else clip_threshold,
        )
        rule = rules.Adafactor(lr, beta2_decay, eps, d, weight_decay, maximize, **form)
        super().__init__(params, rule, foreach=foreach, fused=fused, **options)
