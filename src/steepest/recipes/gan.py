"""Training a generator against a discriminator."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, softplus

from steepest.optim.adams import Adam
from steepest.recipes.penalties import gradient_penalty, r1_penalty
from steepest.recipes.spectral import normalize_spectra
from steepest.settings.parsing import takes_text
from steepest.tensors.devices import without_autocast


class _Loss(NamedTuple):
    """The discriminator pays `cost(real scores) + cost(-fake scores)`, the generator `generator_cost(fake scores)`."""

    cost: Callable[[Tensor], Tensor]
    generator_cost: Callable[[Tensor], Tensor]


_LOSSES = {
    "wasserstein": _Loss(torch.neg, torch.neg),
    "hinge": _Loss(lambda score: relu(1 - score), torch.neg),
    "logistic": _Loss(lambda score: softplus(-score), lambda score: softplus(-score)),
}
_PENALTIES = ("gp", "r1", None)


class GANStats(NamedTuple):
    """What a step measured, as detached 0-d tensors."""

    d_loss: Tensor
    """The discriminator's loss, without the penalty."""
    penalty: Tensor
    """Unweighted, as `gradient_penalty` or `r1_penalty` gives it; 0 without one."""
    g_loss: Tensor | None = None
    """`None` while the generator waits."""


class GANOptimizer:
    """Steps a discriminator and a generator in turn, each with its own Adam.

    Args:
        generator: Called as `generator(noise, *condition)`.
        discriminator: Called as `discriminator(samples, *condition)`. It returns raw scores, higher for real samples.
        g_lr: The generator's learning rate.
        d_lr: The discriminator's learning rate.
        betas: Adam's, for both.
        loss: `"wasserstein"`, `"hinge"` or `"logistic"` (non-saturating).
        penalty: `"gp"` adds `penalty_weight * gradient_penalty`, and `"r1"` adds `penalty_weight / 2 * r1_penalty`.
        penalty_weight: See `penalty`.
        spectral_norm: Normalise the discriminator's weights. This renames them in its `state_dict()`.
        d_steps: Discriminator steps for each generator step.
        ema_decay: Average the generator's weights, for `generator_optimizer.ema_weights()`.
        **options: Further keywords of `steepest.Adam`, for both.
    """

    @takes_text
    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        g_lr: float = 1e-4,
        d_lr: float = 4e-4,
        betas: tuple[float, float] = (0.0, 0.999),
        loss: Literal["wasserstein", "hinge", "logistic"] = "wasserstein",
        penalty: Literal["gp", "r1"] | None = "gp",
        penalty_weight: float = 10,
        spectral_norm: bool = False,
        d_steps: int = 1,
        ema_decay: float | None = None,
        **options: Any,
    ) -> None:
        if loss not in _LOSSES:
            raise ValueError(f"loss must be one of {tuple(_LOSSES)}, got {loss!r}")
        if penalty not in _PENALTIES:
            raise ValueError(f"penalty must be one of {_PENALTIES}, got {penalty!r}")
        if not 0 <= penalty_weight < math.inf:
            raise ValueError(f"penalty_weight must be a finite number, 0 or more, got {penalty_weight!r}")
        if not (d_steps >= 1 and d_steps % 1 == 0):
            raise ValueError(f"d_steps must be a whole number, 1 or more, got {d_steps!r}")
        self._generator, self._discriminator = generator, discriminator
        self._loss, self._penalty, self._penalty_weight = loss, penalty, penalty_weight
        self._d_steps = d_steps
        self._waited = 0  # discriminator steps since the generator's last
        self.generator_optimizer = Adam(generator, g_lr, betas, ema_decay=ema_decay, **options)
        options.pop("ema_warmup", None)
        if spectral_norm:
            normalize_spectra(discriminator)
        self.discriminator_optimizer = Adam(discriminator, d_lr, betas, **options)

    @property
    def generator_due(self) -> bool:
        """Whether the discriminator has taken `d_steps` steps since the generator's last."""
        return self._waited >= self._d_steps

    @torch.enable_grad()
    def step(self, real: Tensor, noise: Tensor, *condition: Any) -> GANStats:
        """Update the discriminator, and on every `d_steps`-th call the generator, against the updated discriminator."""
        cost, generator_cost = _LOSSES[self._loss]
        with torch.set_grad_enabled(self._waited + 1 >= self._d_steps):
            fake = self._generator(noise, *condition)
        real_scores = self._discriminator(real, *condition)
        fake_scores = self._discriminator(fake.detach(), *condition)
        stats = self.step_discriminator(cost(real_scores).mean() + cost(-fake_scores).mean(), real, fake, *condition)
        if not self.generator_due:
            return stats
        g_loss = generator_cost(self._discriminator(fake, *condition)).mean()
        return stats._replace(g_loss=self.step_generator(g_loss))

    @torch.enable_grad()
    def step_discriminator(
        self, loss: Tensor, real: Tensor | None = None, fake: Tensor | None = None, *condition: Any
    ) -> GANStats:
        """Update the discriminator by `loss` plus the penalty. `"r1"` needs `real`, and `"gp"` also `fake`."""
        if self._penalty == "gp":
            if real is None or fake is None:
                raise ValueError("penalty='gp' needs its samples: call step_discriminator(loss, real, fake)")
            penalty, weight = gradient_penalty(self._discriminator, real, fake, *condition), self._penalty_weight
        elif self._penalty == "r1":
            if real is None:
                raise ValueError("penalty='r1' needs its samples: call step_discriminator(loss, real)")
            penalty, weight = r1_penalty(self._discriminator, real, *condition), self._penalty_weight / 2
        else:
            penalty, weight = loss.new_zeros(()), 0
        _descend(self.discriminator_optimizer, loss + weight * penalty)
        self._waited += 1
        return GANStats(loss.detach().reshape(()), penalty.detach())

    def step_generator(self, loss: Tensor) -> Tensor:
        """Update the generator by `loss`, whether or not it is due, and return the loss, detached."""
        _descend(self.generator_optimizer, loss)
        self._waited = 0
        return loss.detach().reshape(())

    def state_dict(self) -> dict[str, Any]:
        """Both optimizers' state, and the place in the cycle of `d_steps`. Save the networks beside it."""
        return {
            "generator_optimizer": self.generator_optimizer.state_dict(),
            "discriminator_optimizer": self.discriminator_optimizer.state_dict(),
            "waited": self._waited,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of a checkpoint. If it does not fit, raise and change nothing."""
        own = self.state_dict()
        if state_dict.keys() != own.keys():
            raise ValueError(f"a GANOptimizer's checkpoint has the keys {list(own)}, got {list(state_dict)}")
        generator = self.generator_optimizer
        before = {"state": generator.state, "param_groups": generator.param_groups, "defaults": {**generator.defaults}}
        generator.load_state_dict(state_dict["generator_optimizer"])
        try:
            self.discriminator_optimizer.load_state_dict(state_dict["discriminator_optimizer"])
        except Exception:
            generator.__setstate__(before)
            raise
        self._waited = state_dict["waited"]


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step on `loss`. The other network's gradients are never computed, and none is left behind."""
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    optimizer.zero_grad()
    with without_autocast(loss.device):
        loss.backward(inputs=params)
    optimizer.step()
    optimizer.zero_grad()
