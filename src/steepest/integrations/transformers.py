"""Our optimizers in Hugging Face's `Trainer`, and in those that derive from it."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

from transformers import TrainerCallback

from steepest.integrations.averages import Averages
from steepest.integrations.building import Reading
from steepest.integrations.trainer_settings import optimizer_for
from steepest.optim import backward
from steepest.optim.optimizer import Optimizer
from steepest.reading.table import Roles, listed
from steepest.settings import parsing
from steepest.settings.options import OF_ALL_GROUPS, Group

__all__ = ["attach"]

_REFUSED = {
    "optimizer": "an optimizer already",
    "optimizer_cls_and_kwargs": "optimizer_cls_and_kwargs",
    "is_deepspeed_enabled": "DeepSpeed, which replaces the parameters and clips by itself",
    "is_fsdp_xla_enabled": "XLA's FSDP, which flattens the parameters",
}
_KEPT_ON_RESUME = (*OF_ALL_GROUPS, "ema_decay", "ema_warmup")
Make = Callable[[Any, Any], tuple[Optimizer, Group]]


def attach(
    trainer: Any, name: str | None = None, *, roles: Roles | None = None, in_backward: bool = False, **options: Any
) -> Optimizer:
    """Give a `Trainer` one of our optimizers, before `train()`, and return that.

    The step clips, and the trainer logs that norm without taking its own. With `ema_decay` or Schedule-Free,
    `evaluate()`, `predict()`, `save_model()` and the checkpoints' model files have the averaged weights. The model
    itself keeps the training weights, which checkpoints hold with the optimizer, so that a run resumes exactly.

    Under FSDP2 the optimizer gets the shards. With `model_init`, the same object starts afresh for each new model.

    Args:
        trainer: Its arguments give the learning rate, decay, betas, epsilon and clipping.
        name: As for `steepest.create`. By default the trainer's `optim`, with its `optim_args`.
        roles: A `steepest.roles` of `trainer.model`, with your overrides. It then says what is decayed, in place of
            the trainer, and what Muon takes.
        in_backward: `step_in_backward` for the length of `train()`, with the trainer's accumulation. That cannot clip
            by the model's norm: pass `clip_by="tensor"`, or set the trainer's `max_grad_norm` to 0.
        **options: Arguments of the optimizer. They override the trainer's.
    """
    for attribute, cause in _REFUSED.items():
        if getattr(trainer, attribute, None):
            raise ValueError(f"attach cannot serve this trainer: it has {cause}")
    if trainer.is_fsdp_enabled and not _has_fsdp2(trainer):
        raise ValueError("attach cannot serve FSDP1, which flattens the parameters: set fsdp_config={'version': 2}")
    if roles is not None and not set(trainer.model.parameters()) <= set(roles._params.values()):
        raise ValueError("roles is of another model: give steepest.roles the trainer's own, trainer.model")
    earlier = next((each for each in trainer.callback_handler.callbacks if isinstance(each, _Attachment)), None)
    make = functools.partial(optimizer_for, name=name, reading=Reading.of(roles) if roles else None, given=options)
    optimizer, options = make(trainer, earlier.args if earlier and earlier.is_attached else trainer.args)
    if in_backward := parsing.parsed(in_backward):
        backward.check(optimizer, ranks=not trainer.is_fsdp_enabled)
    if earlier:
        earlier.detach()
        trainer.remove_callback(earlier)
    attachment = _Attachment(trainer, make, optimizer, options, in_backward)
    trainer.callback_handler.callbacks.insert(0, attachment)  # before any that evaluates
    return optimizer


def _has_fsdp2(trainer: Any) -> bool:
    return getattr(getattr(trainer.accelerator.state, "fsdp_plugin", None), "fsdp_version", 1) == 2


def _with_our_planner() -> contextlib.AbstractContextManager[Any]:
    """Accelerate takes no planner for a sharded checkpoint. It looks torch's up when it loads."""
    from steepest.integrations.dcp import LoadPlanner

    return mock.patch("torch.distributed.checkpoint.default_planner.DefaultLoadPlanner", LoadPlanner)


def _within(block: Callable[[], contextlib.AbstractContextManager[Any]], method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block():
            return method(*args, **kwargs)

    return wrapper


class _Attachment(TrainerCallback):  # type: ignore[misc]
    """All that `attach` changes in a trainer."""

    def __init__(self, trainer: Any, make: Make, optimizer: Optimizer, options: Group, in_backward: bool) -> None:
        self._trainer, self._make, self._optimizer, self._in_backward = trainer, make, optimizer, in_backward
        self.args, self.is_attached, self._training = trainer.args, True, contextlib.ExitStack()
        self._begin(options)
        blocks: dict[str, Any] = dict.fromkeys(("evaluate", "predict", "save_model"), lambda: self._averages.shown())
        blocks["train"] = lambda: self._training
        if trainer.is_fsdp_enabled:  # then the first of these saves the model too
            blocks |= {"_save_optimizer_and_scheduler": blocks["save_model"]}
            blocks |= {"_load_optimizer_and_scheduler": _with_our_planner}
        changes = {name: _within(block, getattr(trainer, name)) for name, block in blocks.items()}
        changes["log"] = functools.partial(self._log, trainer.log)
        changes["create_optimizer"] = functools.partial(self._create_optimizer, trainer.create_optimizer)
        if hasattr(trainer, "_clip_grad_norm") and hasattr(trainer, "_get_grad_norm"):
            changes["_clip_grad_norm"] = changes["_get_grad_norm"] = lambda *_, **__: None
        else:
            changes["args"] = args = copy.copy(trainer.args)  # another trainer may have the same
            args.max_grad_norm = 0.0
            warnings.warn("steepest clips in the step, but this version of Trainer may take a norm too", stacklevel=3)
        self._replaced = {name: vars(trainer).get(name) for name in changes}
        vars(trainer).update(changes)
        optimizer.register_load_state_dict_post_hook(self._keep_options)

    def _begin(self, options: Group) -> None:
        self._kept = {key: options[key] for key in _KEPT_ON_RESUME if key in options}  # which no checkpoint changes
        self._averages = Averages(self._trainer.model, self._optimizer)
        if not self._trainer.is_fsdp_enabled:
            self._averages.save_training_weights()
        self._trainer.optimizer = self._optimizer

    def _create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model may be a new one, or have been sharded for an evaluation."""
        trainer = self._trainer
        is_new = trainer.optimizer is None and trainer.model_init is not None
        may_be_sharded = trainer.is_fsdp_enabled and trainer.optimizer is self._optimizer
        if is_new or (may_be_sharded and set(trainer.model.parameters()).isdisjoint(self._optimizer._params())):
            fresh, options = self._make(trainer, self.args)
            self._averages.remove()
            self._optimizer._become(fresh)
            self._begin(options)
        return create(*args, **kwargs)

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
        optimizer._follow_gradients()  # of the shards
        if self._in_backward:
            self._training.close()  # a smaller batch may be tried
            # FSDP2 hands on only the gradients that it has reduced.
            syncs_each = self._trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
            is_one = self._trainer.is_fsdp_enabled and not syncs_each
            passes = 1 if is_one else self._trainer.args.gradient_accumulation_steps
            self._training.enter_context(backward.step_in_backward(optimizer, passes))

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.is_attached and args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._averages.restart()  # however this version has loaded it

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._optimizer.metrics())
            if self._trainer.accelerator.optimizer_step_was_skipped:  # by its scaler, which has not called `step()`
                logs["grad_norm"] = math.nan
        log(logs, *args, **kwargs)

    def _keep_options(self, optimizer: Any) -> None:
        for group in optimizer.defaults, *optimizer.param_groups:
            group.update(self._kept)
