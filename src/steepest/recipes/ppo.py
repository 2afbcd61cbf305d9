"""Proximal policy optimization (Schulman et al., 2017), and its advantages (Schulman et al., 2016)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from steepest.optim.adams import Adam
from steepest.settings.parsing import takes_text
from steepest.tensors.devices import without_autocast

_SETTINGS = ("clip_range", "entropy_coef", "value_coef", "normalize_advantages", "target_kl")


@dataclass(frozen=True)
class PolicyStats:
    """What a step measured of the policy, before updating it. Each is a detached 0-d tensor."""

    policy_loss: Tensor
    entropy: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor
    stopped: Tensor
    """The KL had passed 1.5 `target_kl`, so nothing was updated."""


@dataclass(frozen=True)
class ValueStats:
    """What a step measured of the value network, before updating it."""

    value_loss: Tensor
    """The mean squared error, without `value_coef`."""


@dataclass(frozen=True)
class PPOStats(PolicyStats, ValueStats):
    """What a joint step measured."""


class PPOOptimizer:
    """PPO's losses and Adam step for one minibatch, as in Stable-Baselines3.

    The loss is `policy_loss - entropy_coef * entropy + value_coef * value_loss`.

    Args:
        policy: The actor, with every parameter that the log-probabilities depend on.
        value: The critic. It may share parameters with `policy`, which are then stepped once, at `lr`.
        value_lr: The learning rate of the critic's own parameters. `None`: `lr`.
        clip_range: How far from 1 the ratio of probabilities may go and still have a gradient.
        normalize_advantages: To mean 0 and deviation 1 in each minibatch of more than one sample.
        target_kl: A step is not taken if the KL from the old policy is above 1.5 times this.
        **options: Passed to `steepest.Adam`, which is `self.optimizer`.
    """

    @takes_text
    def __init__(
        self,
        policy: nn.Module,
        value: nn.Module,
        lr: float = 3e-4,
        value_lr: float | None = None,
        clip_range: float = 0.2,
        entropy_coef: float = 0.0,
        value_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        normalize_advantages: bool = True,
        target_kl: float | None = None,
        eps: float = 1e-5,
        **options: Any,
    ) -> None:
        if not clip_range > 0:
            raise ValueError(f"clip_range must be above 0, got {clip_range!r}")
        if target_kl is not None and not target_kl > 0:
            raise ValueError(f"target_kl must be above 0, or None, got {target_kl!r}")
        for name, number in {"entropy_coef": entropy_coef, "value_coef": value_coef, "value_lr": value_lr}.items():
            if number is not None and not 0 <= number < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, got {number!r}")
        self.clip_range, self.entropy_coef, self.value_coef = clip_range, entropy_coef, value_coef
        self.normalize_advantages, self.target_kl = normalize_advantages, target_kl
        self.optimizer = Adam(_groups(policy, value, value_lr), lr, eps=eps, max_grad_norm=max_grad_norm, **options)
        self._policy_params, self._value_params = list(policy.parameters()), list(value.parameters())

    def step(
        self,
        log_prob: Tensor,
        old_log_prob: Tensor,
        advantages: Tensor,
        values: Tensor,
        returns: Tensor,
        entropy: Tensor | None = None,
    ) -> PPOStats:
        """Update both networks from one loss, clipped by one norm. Each argument has one number a sample.

        `log_prob`, `values` and `entropy` come from the networks as they are now; the rest are constants.
        Without `entropy`, `-log_prob` estimates it.
        """
        policy_objective, policy_stats = self._policy_objective(log_prob, old_log_prob, advantages, entropy)
        value_objective, value_stats = self._value_objective(values, returns)
        if not policy_stats.stopped:
            self._descend(policy_objective + value_objective)
        return PPOStats(**vars(policy_stats), **vars(value_stats))

    def step_policy(
        self, log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor, entropy: Tensor | None = None
    ) -> PolicyStats:
        """Update the policy alone, clipped by its own norm."""
        objective, stats = self._policy_objective(log_prob, old_log_prob, advantages, entropy)
        if not stats.stopped:
            self._descend(objective, only=self._policy_params)
        return stats

    def step_value(self, values: Tensor, returns: Tensor) -> ValueStats:
        """Update the value network alone, clipped by its own norm."""
        objective, stats = self._value_objective(values, returns)
        self._descend(objective, only=self._value_params)
        return stats

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state and the coefficients. The networks' weights are theirs to save."""
        return {"optimizer": self.optimizer.state_dict(), **{name: _plain(getattr(self, name)) for name in _SETTINGS}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the optimizer's state and the coefficients. Load the networks' weights yourself."""
        if missing := [key for key in ("optimizer", *_SETTINGS) if key not in state_dict]:
            raise ValueError(f"this is not the checkpoint of a PPOOptimizer: it lacks {missing}")
        self.optimizer.load_state_dict(state_dict["optimizer"])
        for name in _SETTINGS:
            setattr(self, name, state_dict[name])

    def _policy_objective(
        self, log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor, entropy: Tensor | None
    ) -> tuple[Tensor, PolicyStats]:
        log_prob, old_log_prob, advantages = _aligned(
            log_prob=log_prob, old_log_prob=old_log_prob, advantages=advantages
        )
        _check_attached("log_prob", log_prob, self._policy_params)
        if entropy is None:
            entropy = -log_prob
        elif entropy.ndim:
            _, entropy = _aligned(log_prob=log_prob, entropy=entropy)
        if self.entropy_coef:
            _check_attached("entropy", entropy, self._policy_params)

        advantages = _widened(advantages.detach())
        if self.normalize_advantages and advantages.numel() > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_ratio = _log_ratio(log_prob, old_log_prob.detach())
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_range, 1 + self.clip_range)
        loss = -torch.minimum(advantages * ratio, advantages * clipped).mean()
        entropy = _widened(entropy).mean()

        with torch.no_grad():
            approx_kl = (ratio - 1 - log_ratio).mean()
            clip_fraction = (clipped != ratio).mean(dtype=approx_kl.dtype)
            # Without a target this is on the CPU, so that reading it never waits for a GPU.
            stopped = torch.tensor(False, device="cpu") if self.target_kl is None else approx_kl > 1.5 * self.target_kl
        stats = PolicyStats(loss.detach(), entropy.detach(), approx_kl, clip_fraction, stopped)
        return (loss - self.entropy_coef * entropy if self.entropy_coef else loss), stats

    def _value_objective(self, values: Tensor, returns: Tensor) -> tuple[Tensor, ValueStats]:
        values, returns = _aligned(values=values, returns=returns)
        _check_attached("values", values, self._value_params)
        loss = (_widened(values) - returns.detach()).square().mean()
        return self.value_coef * loss, ValueStats(loss.detach())

    def _descend(self, loss: Tensor, only: Iterable[Tensor] | None = None) -> None:
        self._clear_grads()
        with without_autocast(loss.device):
            loss.backward(inputs=None if only is None else [param for param in only if param.requires_grad])
        self.optimizer.step()
        self._clear_grads()

    def _clear_grads(self) -> None:
        for group in self.optimizer.param_groups:  # zero_grad() costs as much as the step of a small network
            for param in group["params"]:
                param.grad = None


@torch.no_grad()
def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimates and the returns, shaped like `rewards`: (time, ...).

    Args:
        values: Of the observation that each step began from.
        next_values: Of the observation that each step led to. Where an episode ended, that is its final
            observation, and not the first of the next episode.
        terminated: The episode ended by itself, so nothing more is earned and `next_values` is not read.
        truncated: The episode was cut short, so `next_values` stands for the rest of it.
    """
    for name, factor in {"gamma": gamma, "lam": lam}.items():
        if not 0 <= factor <= 1:
            raise ValueError(f"{name} must be between 0 and 1, got {factor!r}")
    rewards, values, next_values, terminated, truncated = _aligned(
        rewards=rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated
    )
    if rewards.ndim == 0:
        raise ValueError("rewards must be shaped (time, ...), got a single number")
    advantages = rewards + gamma * next_values.masked_fill(terminated.bool(), 0) - values
    ended = terminated.logical_or(truncated)
    for time in reversed(range(len(advantages) - 1)):
        advantages[time] += gamma * lam * advantages[time + 1].masked_fill(ended[time], 0)
    return advantages, advantages + values


def _widened(tensor: Tensor) -> Tensor:
    """float16 holds neither the epsilon of the normalisation nor the square of an error above 256."""
    return tensor.float() if tensor.itemsize < 4 else tensor


def _log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """Capped where the ratio's square would overflow: even a clipped sample's gradient would be 0 times inf.

    A capped sample keeps its gradient, so that the policy is still pulled back from a bad action.
    """
    cap = math.log(torch.finfo(log_prob.dtype).max) / 2
    log_prob = _widened(log_prob)
    log_ratio = log_prob - old_log_prob
    return torch.where(log_ratio > cap, log_prob - log_prob.detach() + cap, log_ratio)


def _groups(policy: nn.Module, value: nn.Module, value_lr: float | None) -> list[dict[str, Any]]:
    """The policy's parameters, then those that only the value network has."""
    for name, network in {"policy": policy, "value": value}.items():
        if not isinstance(network, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, got {type(network).__name__}")
        if not list(network.parameters()):
            raise ValueError(f"{name} has no parameters")
    shared = set(policy.parameters())
    groups: list[dict[str, Any]] = [{"params": list(policy.named_parameters("policy"))}]
    if own := [(name, param) for name, param in value.named_parameters("value") if param not in shared]:
        groups.append({"params": own} if value_lr is None else {"params": own, "lr": value_lr})
    elif value_lr is not None:
        raise ValueError(
            "value_lr would have no effect, because every parameter of value is also in policy: "
            "pass a policy without the value head"
        )
    return groups


def _aligned(**tensors: Tensor) -> list[Tensor]:
    """All in the shape of the first. They may differ by trailing dimensions of 1 only, so nothing broadcasts."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    (first_name, first), *others = tensors.items()
    if first.numel() == 0:
        raise ValueError(f"{first_name} is empty: its shape is {tuple(first.shape)}")
    for name, tensor in others:
        if tensor.numel() != first.numel() or tensor.shape[: first.ndim] != first.shape[: tensor.ndim]:
            raise ValueError(
                f"{first_name} has the shape {tuple(first.shape)} but {name} has {tuple(tensor.shape)}; "
                "each must hold one number a sample"
            )
    return [tensor if tensor.ndim == first.ndim else tensor.reshape(first.shape) for tensor in tensors.values()]


def _check_attached(name: str, output: Tensor, params: Iterable[Tensor]) -> None:
    """Passing the rollout's own outputs is an easy slip, after which one network would silently never learn."""
    if not output.requires_grad and any(param.requires_grad for param in params):
        raise ValueError(f"{name} has no gradient: compute it afresh for each minibatch, outside torch.no_grad()")


def _plain(setting: Any) -> Any:
    """A NumPy scalar as Python's, which `torch.load(weights_only=True)` takes."""
    return setting.item() if hasattr(setting, "item") else setting
