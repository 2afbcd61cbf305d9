"""The outer loop of meta-learning: MAML (Finn et al., 2017), its first-order form and Reptile (Nichol et al., 2018)."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from steepest.internals import pytree
from steepest.optim.adams import Adam
from steepest.recipes.inner_loop import Batch, Copies, InnerLoop, one_task, random_state
from steepest.rules import Rule
from steepest.settings.parsing import takes_text
from steepest.tensors.devices import without_autocast

Method: TypeAlias = Literal["maml", "first_order", "reptile"]


class _Default(float):
    """A default that can be told from the same number passed by a caller."""


_INNER_LR = _Default(0.01)


class MetaOptimizer:
    """Trains the weights of an unmodified model to be a good start for a few steps on a new task.

    Args:
        loss_fn: From `model(x)` and `y` of one task to a 0-d loss.
        meta_lr: The learning rate of the outer Adam, which is `self.optimizer`.
        inner_lr: The learning rate on a task. If it is left out, an `inner_rule` keeps its own.
        method: `"maml"` differentiates through the inner steps, `"first_order"` takes the gradient at their end,
            and `"reptile"` moves towards their end.
        inner_rule: Any rule; each task starts it with fresh state. `None`: plain gradient descent.
        learn_inner_lr: Learn a learning rate for each adapted tensor. They are `self.inner_lrs`, by name.
        adapt_only: A test on a parameter's name. Those that fail it change only in the outer step.
        **options: Passed to `steepest.Adam`.
    """

    @takes_text
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        meta_lr: float = 1e-3,
        inner_lr: float = _INNER_LR,
        inner_steps: int = 1,
        method: Method = "maml",
        inner_rule: Rule | None = None,
        learn_inner_lr: bool = False,
        adapt_only: Callable[[str], bool] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        if method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, got {method!r}")
        if learn_inner_lr and method == "reptile":
            raise ValueError("Reptile has no gradient for the inner rates: learn_inner_lr needs another method")
        if not 0 < inner_lr < math.inf:
            raise ValueError(f"inner_lr must be a finite number above 0, got {inner_lr!r}")
        _check_steps("inner_steps", inner_steps, least=1)
        if inner_rule is not None:
            inner_rule = _at_rate(inner_rule, inner_lr)
            inner_lr = getattr(inner_rule, "lr", 0.0)
            if learn_inner_lr and not inner_lr > 0:
                raise ValueError(f"learn_inner_lr needs an inner_rule with an lr above 0, got {inner_rule!r}")

        adapted = _chosen(model, adapt_only)
        self.inner_lrs: dict[str, Tensor] = {}
        groups: list[dict[str, Any]] = [{"params": model}]
        if learn_inner_lr:
            self.inner_lrs = {name: _learned_rate(float(inner_lr), param) for name, param in adapted.items()}
            rates = [(f"inner_lrs.{name}", rate) for name, rate in self.inner_lrs.items()]
            groups.append({"params": rates, "weight_decay": 0.0})
        self.optimizer = Adam(groups, meta_lr, **options)
        self._inner = InnerLoop(model, loss_fn, list(adapted), inner_rule, float(inner_lr), self.inner_lrs)
        self._method, self._inner_steps = method, inner_steps

    def step(self, support: Batch, query: Batch) -> Tensor:
        """One outer step, from cleared gradients. Returns the mean query loss, from before the step."""
        self.optimizer.zero_grad()
        loss = self.backward(support, query)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    @torch.enable_grad()
    def backward(self, support: Batch, query: Batch) -> Tensor:
        """Adapt to `support`, add the mean meta-gradient to `.grad`, and return the mean loss on `query`.

        Each is a pair `(x, y)` of tensors, or of pytrees of them, whose first dimension is the task.
        """
        _check_tasks(support=support, query=query)
        fitted = self._inner.fit(support, self._inner_steps, second_order=self._method == "maml")
        with torch.set_grad_enabled(self._method != "reptile"):
            loss = self._inner.losses(fitted, query)[0].mean()
        if self._method == "reptile":
            for name, param in self._inner.start().items():
                param.backward((param - fitted.params[name]).detach().mean(0))
        else:
            with without_autocast(loss.device):
                loss.backward()
        return loss.detach()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def adapt(self, x: Any, y: Any, steps: int = 10) -> Callable[..., Any]:
        """The model fitted to one task, as a function. `x` and `y` have no task dimension.

        The model, its gradients and the random generators are left as they are, so no task affects the next.
        The function has its own weights and buffers, and follows the model's `train()` or `eval()` mode.
        """
        _check_steps("steps", steps, least=0)
        _check_tensors("x and y", (x, y))
        support = pytree.tree_map(
            lambda tensor: tensor.detach().clone()[None], (x, y)
        )  # a clone is no inference tensor
        inner = self._inner
        rewind = random_state(next(inner.model.parameters()).device)
        try:
            params, buffers = one_task(inner.fit(support, steps, second_order=False), 0)
        finally:
            rewind()
        trainable = {name: param for name, param in inner.model.named_parameters() if param.requires_grad}
        fitted = pytree.tree_map(lambda tensor: tensor.detach().clone(), Copies(trainable | params, buffers))
        return lambda *args, **kwargs: inner.forward(fitted, *args, **kwargs)[0]

    def state_dict(self) -> dict[str, Any]:
        """The outer optimizer's state and the trained inner learning rates. The model's weights are its own to save."""
        rates = {name: rate.detach() for name, rate in self.inner_lrs.items()}
        return {"optimizer": self.optimizer.state_dict(), "inner_lrs": rates}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the outer optimizer's state and the trained inner learning rates. Load the model's weights yourself."""
        if missing := [key for key in ("optimizer", "inner_lrs") if key not in state_dict]:
            raise ValueError(f"this is not the checkpoint of a MetaOptimizer: it lacks {missing}")
        saved = state_dict["inner_lrs"]
        if saved.keys() != self.inner_lrs.keys():
            raise ValueError(
                f"the checkpoint has learned rates for {list(saved)}, but this has them for {list(self.inner_lrs)}: "
                "pass the same learn_inner_lr and adapt_only"
            )
        self.optimizer.load_state_dict(state_dict["optimizer"])
        for name, rate in self.inner_lrs.items():
            rate.copy_(saved[name])


def _chosen(model: nn.Module, adapt_only: Callable[[str], bool] | None) -> dict[str, Tensor]:
    """The parameters to adapt. A tied one is chosen by any of its names, and goes by the first."""
    if adapt_only is not None and not callable(adapt_only):
        raise TypeError(f"adapt_only must be a function from a parameter's name to a bool, got {adapt_only!r}")
    named = dict(model.named_parameters(remove_duplicate=False))
    if not named:
        raise ValueError("model has no parameters")
    chosen = {param for name, param in named.items() if adapt_only is None or adapt_only(name)}
    if not chosen:
        raise ValueError(f"adapt_only is true for none of the model's parameters: {list(named)}")
    return {name: param for name, param in model.named_parameters() if param in chosen}


def _at_rate(rule: Rule, lr: float) -> Rule:
    """`rule` with the caller's `inner_lr`, if there was one."""
    if not isinstance(rule, Rule):
        raise TypeError(f"inner_rule must be an instance of a Rule, such as steepest.rules.Adam(); got {rule!r}")
    if isinstance(lr, _Default):
        return rule
    defaults = {field.name: field.default for field in dataclasses.fields(rule)}
    if "lr" not in defaults:
        raise ValueError(f"inner_lr would have no effect, because {type(rule).__name__} has no field lr")
    if (own := vars(rule)["lr"]) not in (lr, defaults["lr"]):
        raise ValueError(f"inner_lr is {lr} but inner_rule has lr={own}: give the learning rate in one place")
    return dataclasses.replace(rule, lr=lr)  # type: ignore[call-arg]


def _learned_rate(lr: float, param: Tensor) -> Tensor:
    dtype = torch.promote_types(param.real.dtype, torch.float32)
    return nn.Parameter(torch.tensor(lr, dtype=dtype, device=param.device))


def _check_steps(name: str, steps: int, least: int) -> None:
    if not isinstance(steps, numbers.Integral) or steps < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, got {steps!r}")


def _check_tensors(name: str, nest: Any) -> None:
    for leaf in pytree.tree_leaves(nest):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name} must hold only tensors, got {type(leaf).__name__}")


def _check_tasks(**batches: Batch) -> None:
    for name, batch in batches.items():
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(f"{name} must be a pair (x, y)")
        _check_tensors(name, batch)
    shapes = {name: [tuple(leaf.shape) for leaf in pytree.tree_leaves(batch)] for name, batch in batches.items()}
    counts = {shape[0] if shape else 0 for found in shapes.values() for shape in found}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"every tensor's first dimension must be the same number of tasks, 1 or more; got {shapes}")
