"""From the arguments of Hugging Face's `Trainer` to one of our optimizers."""

import math
from typing import Any

from steepest.checkpoint.matching import unwrapped
from steepest.integrations.building import Reading, arguments_of, build
from steepest.optim import registry
from steepest.optim.classic import Adafactor
from steepest.optim.modern import AdEMAMix, ScheduleFreeAdamW
from steepest.optim.muon import Muon
from steepest.optim.optimizer import Optimizer
from steepest.optim.prodigy import Prodigy
from steepest.settings.options import Group
from steepest.settings.parsing import parsed

_LEAST_FOR_PRODIGY = 0.01  # a lower rate was meant for AdamW


def optimizer_for(
    trainer: Any, args: Any, name: str | None, reading: Reading | None, given: Group
) -> tuple[Optimizer, Group]:
    """For its model as that is now. Also returns the options that it was built with."""
    cls, options = _named_by(args) if name is None else registry.named(name)
    options = {key: parsed(value) for key, value in (options | given).items()}
    adams = {"lr": args.learning_rate, "weight_decay": options.pop("weight_decay", args.weight_decay)}
    if arguments_of(cls).keys() & {"betas", "adamw_betas"}:
        adams |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(cls, Muon) and "lr" not in options:
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
    if issubclass(cls, Prodigy) and adams["lr"] < _LEAST_FOR_PRODIGY:
        adams["lr"] = 1.0
    if issubclass(cls, Adafactor):
        options = {"scale_parameter": False, "relative_step": False} | options
        adams |= {"lr": None} if options["relative_step"] else {}
    # Without clipping the trainer still logs the norm.
    options["max_grad_norm"] = options.get("max_grad_norm", max(args.max_grad_norm, 0)) or math.inf
    groups = _groups(trainer, reading, adams["weight_decay"])
    return build(cls, reading or trainer.model, groups, adams, options), options


def _named_by(args: Any) -> tuple[type[Optimizer], Group]:
    """What `optim` and `optim_args` say, with the defaults that the trainer has for it."""
    name = getattr(args.optim, "value", args.optim)
    try:
        cls, options = registry.named(name)
    except ValueError as error:
        raise ValueError(f"attach cannot follow the trainer's optim={name!r}, so give it a name: {error}") from None
    pairs = [pair.partition("=") for pair in (args.optim_args or "").replace(" ", "").split(",") if pair]
    options = options | {key: value for key, _, value in pairs}
    if issubclass(cls, AdEMAMix):
        betas = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "beta3": 0.9999}
        options = {"alpha": 5.0, "betas": [options.pop(key, x) for key, x in betas.items()]} | options
    if issubclass(cls, ScheduleFreeAdamW):
        options = {"warmup_steps": args.warmup_steps} | options
    return cls, options


def _groups(trainer: Any, reading: Reading | None, weight_decay: float) -> list[Group]:
    """The trainer's own two, so that a checkpoint of its default optimizer fits."""
    named = [(name, param) for name, param in trainer.model.named_parameters() if param.requires_grad]
    if reading is None:
        decayed = set(trainer.get_decay_parameter_names(trainer.model))
    else:
        decayed = {name for name, _ in named if reading.roles[unwrapped(name)].decay}
    groups: list[Group] = []
    for is_decayed in True, False:
        own = [(name, param) for name, param in named if (name in decayed) == is_decayed]
        groups.append({"params": own, "weight_decay": weight_decay * is_decayed} | ({} if own else {"param_names": []}))
    return groups
