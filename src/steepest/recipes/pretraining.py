"""Training a transformer from scratch."""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from steepest import schedules
from steepest.optim import muon_groups
from steepest.optim.muon import Muon
from steepest.reading.table import Roles, roles
from steepest.rules import checks
from steepest.settings.options import Group
from steepest.settings.parsing import takes_text

_HIDDEN_SCALE = 2  # AdamW's updates have a root mean square near 0.4 at such a momentum, and Muon matches 0.2
_FUSED_ATTENTION = re.compile("qkv|query_key_value|in_proj_weight|c_attn", re.IGNORECASE)
_SETTING: Group = {  # found by benchmarks/pretraining.py
    "momentum": 0.85,
    "ns_coefficients": "polar_express",
    "adjust_lr_fn": "match_rms_adamw",
    "cautious_weight_decay": True,
    "adamw_betas": (0.75, 0.99),
    "adamw_weight_decay": 0.0,
}


@takes_text
def pretraining_optimizer(
    model: nn.Module,
    lr: float,
    total_steps: int,
    *,
    warmup_steps: int | None = None,
    weight_decay: float = 0.2,
    embedding_scale: float | None = None,
    max_grad_norm: float | None = 1.0,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> tuple[Muon, LambdaLR]:
    """Muon and its schedule, as `Trainer(optimizers=...)` takes them. Step the scheduler after each step.

    Args:
        model: `steepest.roles` finds its hidden matrices, which Muon takes. AdamW takes the rest.
        lr: The peak learning rate, on AdamW's scale: start from the one that you would give AdamW.
        total_steps: The learning rate falls linearly, to 0 at this step.
        warmup_steps: The learning rate rises linearly until this step. `None`: a tenth of `total_steps`.
        weight_decay: For the hidden matrices and the embedding tables.
        embedding_scale: A table's learning rate over `lr`. `None`: the square root of its width. A table that may be
            the output layer too always gets `lr`.
        max_grad_norm: Clip by the norm of all gradients, inside the step.
        overrides: Those of `steepest.roles`.
        **options: Further keywords of `steepest.Muon`, which override the recipe's.
    """
    checks.non_negative(lr=lr, weight_decay=weight_decay)
    if embedding_scale is not None:
        checks.require(lambda scale: 0 < scale < math.inf, "above 0 and finite", embedding_scale=embedding_scale)
    schedule = schedules.warmup_linear(total_steps // 10 if warmup_steps is None else warmup_steps, total_steps)
    reading = Roles(model, _attention_splits(roles(model, overrides)) | dict(overrides or {}))
    tables = _input_tables(model, reading)
    groups, by_setting = muon_groups.of_roles(reading, without=tables), defaultdict(list)
    for name, table in tables.items():
        by_setting[embedding_scale or math.sqrt(table.shape[1]), reading[name].decay].append((name, table))
    for (scale, is_decayed), named in by_setting.items():
        # Each step shrinks a table by lr * weight_decay, whatever its scale.
        own = {"lr": lr * scale, "weight_decay": is_decayed * weight_decay / scale, "cautious_weight_decay": False}
        groups.append({"params": named, "use_muon": False, **own})
    options = _SETTING | {"adamw_lr": lr} | options
    optimizer = Muon(groups, _HIDDEN_SCALE * lr, weight_decay, max_grad_norm=max_grad_norm, **options)
    return optimizer, LambdaLR(optimizer, schedule)


def _attention_splits(reading: Roles) -> dict[str, Mapping[str, Any]]:
    """Overrides with which a fused layer's queries, keys and values are each orthogonalised alone."""
    fused = {name: role for name, role in reading.items() if role.role == "hidden" and _FUSED_ATTENTION.search(name)}
    return {glob.escape(name): {"split": 3} for name, role in fused.items() if max(role.shape) == 3 * min(role.shape)}


def _input_tables(model: nn.Module, reading: Roles) -> dict[str, nn.Parameter]:
    """The embedding tables that are only looked up. A model without a head may use one as its head in `forward`."""
    if not any(role.role == "head" for role in reading.values()):
        return {}
    others = (module for module in model.modules() if not isinstance(module, nn.Embedding | nn.EmbeddingBag))
    used_otherwise = {param for module in others for param in module.parameters(recurse=False)}
    return {
        name: param
        for name, param in model.named_parameters()
        if reading[name].role == "embedding" and param.ndim == 2 and param not in used_otherwise
    }
