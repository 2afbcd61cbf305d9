"""Our optimizers by name in timm's factory."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import timm.optim
import torch
from timm.optim import OptimInfo, OptimizerRegistry, muon

from steepest.integrations.building import arguments_of, as_groups, build
from steepest.optim.optimizer import Optimizer
from steepest.optim.registry import BY_NAME, OPTIMIZERS
from steepest.settings.options import Group
from steepest.settings.parsing import parsed

__all__ = ["register"]

_PREFIX = "steepest_"
_ADAMS = ("lr", "weight_decay", "betas", "eps")


def register() -> None:
    """Add `"steepest_adamw"`, `"steepest_muon"` and the others to `create_optimizer_v2`, and so to `--opt`.

    Where timm has the name too, ours with the prefix has its defaults and results: `"steepest_sgd"` has Nesterov
    momentum, and `"steepest_lamb"` clips. NorMuon splits timm's groups by `steepest.roles`.
    """
    registry = getattr(getattr(timm.optim, "_optim_factory", None), "default_registry", None)
    if registry is None:
        raise RuntimeError(f"timm {timm.__version__} has no registry where we know it: build the optimizer yourself")
    if _PREFIX + "adamw" in registry.list_optimizers():
        return
    infos = {name.lower(): _info(cls) for name, cls in BY_NAME.items()}
    for info in map(registry.get_optimizer_info, registry.list_optimizers()):
        name = getattr(info.opt_class, "__name__", "")
        if name in OPTIMIZERS and info.opt_class is getattr(torch.optim, name, None):
            infos[info.name] = dataclasses.replace(info, opt_class=OPTIMIZERS[name])
        elif info.name in infos:
            infos[info.name] = dataclasses.replace(info, opt_class=infos[info.name].opt_class)
    for name, info in infos.items():
        registry.register(dataclasses.replace(info, name=_PREFIX + name))
    # The factory looks up only what follows a name's last underscore, and would silently build timm's own.
    registry.create_optimizer = functools.partial(_create, registry, registry.create_optimizer)


def _info(cls: type[Optimizer]) -> Any:
    arguments = arguments_of(cls)
    is_adam = "betas" in arguments or "adamw_betas" in arguments
    summary = (cls.__doc__ or "").partition("\n")[0]
    has = {"has_eps": "eps" in arguments, "has_momentum": "momentum" in arguments, "has_betas": is_adam}
    return OptimInfo(cls.__name__.lower(), cls, summary, **has)


def _adafactor(
    lr: Any = None, eps: float = 1e-30, eps_scale: float = 1e-3, betas: Any = None, **settings: Any
) -> Group:
    """timm's scales by the weights only the rate that it chooses itself."""
    is_scaled = lr is None and parsed(settings.pop("scale_parameter", True))
    form = {"relative_step": lr is None, "min_dim_size_to_factor": 16, "beta1": betas and betas[0]}
    return form | settings | {"lr": lr, "eps": (eps, eps_scale), "scale_parameter": is_scaled}


def _muon(ns_coefficients: Any = "quintic", adjust_lr_fn: str = "match_rms_adamw", **settings: Any) -> Group:
    settings = {"lr": 0.02, "nesterov": False, "eps": 1e-7} | settings
    if adjust_lr_fn is None or parsed(settings["nesterov"]):  # beside which its AdamW turns into NAdamW
        raise ValueError(
            "steepest_muon has no results like timm's for nesterov=True or adjust_lr_fn=None: use steepest.Muon"
        )
    triples = muon.resolve_ns_coefficients(parsed(ns_coefficients), muon._COEFFICIENTS)
    steps = int(settings.get("ns_steps", 5))
    return settings | {
        "ns_coefficients": (triples + triples[-1:] * steps)[:steps],
        "adjust_lr_fn": "spectral_unclamped" if adjust_lr_fn == "rms_to_rms" else adjust_lr_fn,
    }


_AS_IN_TIMM: dict[str, Callable[..., Group]] = {
    "adafactor": _adafactor,
    "lamb": functools.partial(dict, max_grad_norm=1.0, always_adapt=False),
    "lars": functools.partial(dict, always_adapt=False),
    "muon": _muon,
}
"""From the factory's settings to ours, where timm's class has other defaults or arguments."""


def _by_shape(groups: Any, model: torch.nn.Module | None) -> list[Group]:
    """Each group split between Muon and AdamW as timm's class does it, with Muon's first."""
    names = {param: name for name, param in model.named_parameters()} if model else {}
    split = []
    for group in as_groups(groups):
        entries = [each if isinstance(each, tuple) or not names else (names[each], each) for each in group["params"]]
        parts = defaultdict(list)
        for entry in entries:
            is_matrix = muon._is_suitable_for_muon(entry[1] if isinstance(entry, tuple) else entry)
            parts[not group.get("use_fallback") and group.get("use_muon", is_matrix)].append(entry)
        own = {"stacked": False, "split": 1} | {key: value for key, value in group.items() if key != "param_names"}
        split += [own | {"use_muon": use_muon, "params": params} for use_muon, params in parts.items()]
    return sorted(split, key=lambda group: not group["use_muon"])


def _create(registry: Any, timms: Any, model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
    _, is_ours, name = opt.lower().partition(_PREFIX)
    if not is_ours:
        return timms(model_or_params, opt, *args, **kwargs)
    info, own = registry.get_optimizer_info(_PREFIX + name), OptimizerRegistry()
    model = model_or_params if isinstance(model_or_params, torch.nn.Module) else None

    def built(groups: Any, **settings: Any) -> Optimizer:
        settings = _AS_IN_TIMM.get(name, dict)(**settings)
        adams = {key: settings.pop(key) for key in _ADAMS if key in settings}
        if name == "muon":
            return build(info.opt_class, None, _by_shape(groups, model), adams, settings)
        return build(info.opt_class, model, groups, adams, settings)

    own.register(dataclasses.replace(info, name=name, opt_class=built))
    return own.create_optimizer(model_or_params, opt, *args, **kwargs)
