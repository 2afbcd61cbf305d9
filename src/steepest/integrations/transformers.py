"""Our optimizers in Hugging Face's `Trainer`, and in those that derive from it."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from steepest.integrations.averages import Averages
from steepest.integrations.building import arguments_of, build
from steepest.optim import backward, registry
from steepest.optim.optimizer import Optimizer
from steepest.reading.table import Roles, listed
from steepest.settings import parsing
from steepest.settings.options import OF_ALL_GROUPS, Group

__all__ = ["attach"]

_REFUSED = {
    "optimizer": "an optimizer already",
    "optimizer_cls_and_kwargs": "optimizer_cls_and_kwargs",
    "model_init": "model_init, so it makes a new optimizer for each run",
    "is_deepspeed_enabled": "DeepSpeed, which replaces the parameters and clips by itself",
    "is_fsdp_enabled": "FSDP, which replaces the parameters",
    "is_fsdp_xla_enabled": "FSDP, which replaces the parameters",
}
_KEPT_ON_RESUME = (*OF_ALL_GROUPS, "ema_decay", "ema_warmup")


def attach(
    trainer: Any, name: str = "adamw", *, roles: Roles | None = None, in_backward: bool = False, **options: Any
) -> Optimizer:
    """Give a `Trainer` one of our optimizers, before `train()`, and return that.

    The step clips, and the trainer logs that norm without taking its own. With `ema_decay` or Schedule-Free,
    `evaluate()`, `predict()`, `save_model()` and the checkpoints' model files have the averaged weights. The model
    itself keeps the training weights, which checkpoints hold with the optimizer, so that a run resumes exactly.

    Args:
        trainer: Its arguments give the rate, decay, betas, epsilon and clipping.
        name: As for `steepest.create`.
        roles: A `steepest.roles` of `trainer.model`, with your overrides. It then says what is decayed, in place of
            the trainer, and what Muon takes.
        in_backward: `step_in_backward` for the length of `train()`, with the trainer's accumulation. That cannot clip
            by the model's norm: pass `clip_by="tensor"`, or set the trainer's `max_grad_norm` to 0.
        **options: Arguments of the optimizer. They override the trainer's.
    """
    for attribute, cause in _REFUSED.items():
        if getattr(trainer, attribute, None):
            raise ValueError(f"attach cannot serve this trainer: it has {cause}")
    if roles is not None and not set(trainer.model.parameters()) <= set(roles._params.values()):
        raise ValueError("roles is of another model: give steepest.roles the trainer's own, trainer.model")
    earlier = next((each for each in trainer.callback_handler.callbacks if isinstance(each, _Attachment)), None)
    cls, args = registry.named(name), earlier.args if earlier and earlier.is_attached else trainer.args
    options = {key: parsing.parsed(value) for key, value in options.items()}
    adams = {"lr": args.learning_rate, "weight_decay": options.pop("weight_decay", args.weight_decay)}
    if arguments_of(cls).keys() & {"betas", "adamw_betas"}:
        adams |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    # Without clipping the trainer still logs the norm.
    options["max_grad_norm"] = options.get("max_grad_norm", max(args.max_grad_norm, 0)) or math.inf
    optimizer = build(cls, roles or trainer.model, _groups(trainer, roles, adams["weight_decay"]), adams, options)
    if in_backward := parsing.parsed(in_backward):
        backward.check(optimizer)
    if earlier:
        earlier.detach()
        trainer.remove_callback(earlier)
    kept = {key: options[key] for key in _KEPT_ON_RESUME if key in options}
    attachment = _Attachment(trainer, optimizer, kept, in_backward)
    trainer.callback_handler.callbacks.insert(0, attachment)  # before any that evaluates
    trainer.optimizer = optimizer
    return optimizer


def _groups(trainer: Any, roles: Roles | None, weight_decay: float) -> list[Group]:
    """The trainer's own two, so that a checkpoint of its default optimizer fits."""
    named = [(name, param) for name, param in trainer.model.named_parameters() if param.requires_grad]
    if roles is None:
        names = set(trainer.get_decay_parameter_names(trainer.model))
        decayed = {param for name, param in named if name in names}
    else:
        decayed = {param for name, param in roles._params.items() if roles[name].decay}
    groups = []
    for is_decayed in True, False:
        own = {name: param for name, param in named if (param in decayed) == is_decayed}
        groups.append({"params": [*own.values()], "param_names": [*own], "weight_decay": weight_decay * is_decayed})
    return groups


class _Attachment(TrainerCallback):  # type: ignore[misc]
    """All that `attach` changes in a trainer. `kept` has the options that no checkpoint changes."""

    def __init__(self, trainer: Any, optimizer: Optimizer, kept: Group, in_backward: bool) -> None:
        self._trainer, self._optimizer, self._kept = trainer, optimizer, kept
        self.args, self.is_attached = trainer.args, True
        self._averages = Averages(trainer.model, optimizer)
        changes = {name: self._on_the_average(getattr(trainer, name)) for name in ("evaluate", "predict", "save_model")}
        changes["log"] = functools.partial(self._log, trainer.log)
        self._in_backward, self._training = in_backward, contextlib.ExitStack()
        changes["train"] = self._within_training(trainer.train)
        if hasattr(trainer, "_clip_grad_norm") and hasattr(trainer, "_get_grad_norm"):
            changes["_clip_grad_norm"] = changes["_get_grad_norm"] = lambda *_, **__: None
        else:
            changes["args"] = args = copy.copy(trainer.args)  # another trainer may have the same
            args.max_grad_norm = 0.0
            warnings.warn("steepest clips in the step, but this version of Trainer may take a norm too", stacklevel=3)
        self._replaced = {name: vars(trainer).get(name) for name in changes}
        vars(trainer).update(changes)
        optimizer.register_load_state_dict_post_hook(self._keep_options)

    def detach(self) -> None:
        for name, old in self._replaced.items():
            if old is None:
                delattr(self._trainer, name)
            else:
                setattr(self._trainer, name, old)
        self._averages.remove()
        self._replaced, self.is_attached = {}, False

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if not self.is_attached:
            return
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers
            optimizer = optimizer.optimizer
        if optimizer is not self._optimizer:
            self.detach()
            warnings.warn("steepest's optimizer is no longer the trainer's, which goes on without attach", stacklevel=2)
            return
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        named = self._trainer.model.named_parameters()
        if missing := [name for name, param in named if param.requires_grad and param not in stepped]:
            raise RuntimeError(
                f"{listed(missing)} would not be trained, having been added or unfrozen after attach: "
                "set trainer.optimizer = None, and call attach again"
            )
        if self._in_backward:
            self._training.close()  # a smaller batch may be tried
            passes = self._trainer.args.gradient_accumulation_steps
            self._training.enter_context(backward.step_in_backward(optimizer, passes))

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.is_attached and args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._averages.restart()  # however this version has loaded it

    def _within_training(self, train: Callable[..., Any]) -> Any:
        @functools.wraps(train)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._training:
                return train(*args, **kwargs)

        return wrapper

    def _on_the_average(self, method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._averages.shown():
                return method(*args, **kwargs)

        return wrapper

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (norm := self._optimizer.last_step.grad_norm) is not None:
            logs["grad_norm"] = math.nan if self._trainer.accelerator.optimizer_step_was_skipped else norm.item()
        log(logs, *args, **kwargs)

    def _keep_options(self, optimizer: Any) -> None:
        for group in optimizer.defaults, *optimizer.param_groups:
            group.update(self._kept)
