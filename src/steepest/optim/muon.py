"""Muon and NorMuon, with AdamW for what is not a hidden matrix."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from steepest import rules
from steepest.optim import muon_groups
from steepest.optim.adams import Betas
from steepest.optim.optimizer import Optimizer, Params
from steepest.optim.stacks import warn_if_flattened
from steepest.reading.table import Roles, roles
from steepest.rules import checks
from steepest.rules.newton_schulz import Coefficients
from steepest.settings.options import Group, OtherOptions, Wrappers
from steepest.settings.parsing import configurable, parsed


@configurable
class Muon(Optimizer):
    """Orthogonalised momentum, as `torch.optim.Muon`, with AdamW for what is not a hidden matrix.

    Args:
        params: Given a module or its `steepest.roles`, the hidden matrices are in the first group. The rest is in
            the second, which has `use_muon=False`. Groups of your own may set that key, `stacked`, `split` and
            `transposed`. What the roles do not decay, such as biases and norms, is not decayed.
        lr: The learning rate of the hidden matrices.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        momentum: The decay of the moving average of the gradient.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: Of the iteration that orthogonalises: one triple, a triple for each of the `ns_steps`, or
            `"polar_express"`.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: How many iterations there are.
        adjust_lr_fn: How the learning rate follows a matrix's shape: `"original"`, which `None` means too;
            `"match_rms_adamw"`, with which AdamW's learning rate carries over; or `"spectral_unclamped"`.
        adamw_lr: The learning rate of a group with `use_muon=False`.
        adamw_betas: Its betas, unless the group has the key `betas`.
        adamw_eps: Its epsilon, unless the group was given `eps`.
        adamw_weight_decay: Its decay. `None`: `weight_decay`.
        adamw_wrappers: Its wrappers. `None`: `wrappers`.
        maximize: Go up the gradient, not down.
        caution: Drop the elements of the update that lack the gradient's sign, and scale up the rest.
        cautious_weight_decay: Do not decay the weights that the update moves away from 0.
        **options: Those of every `Optimizer`.
    """

    _adamw_weight_decay: float | None = None
    _adamw_wrappers: Wrappers | None = None
    _of_model: Mapping[Tensor, str] = MappingProxyType({})  # its parameters' names, if it was given a model

    def __init__(
        self,
        params: Params | Roles,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor = 1e-3,
        adamw_betas: Betas = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        adamw_wrappers: Wrappers | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        caution: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[OtherOptions],
    ) -> None:
        cautious: Group = {"caution": caution, "cautious_weight_decay": cautious_weight_decay}
        as_torchs = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        rule = rules.Muon(*as_torchs, adamw_betas, adamw_eps, **cautious)
        self._adamw_wrappers = adamw_wrappers
        self._begin(
            params, rule, adamw_lr, adamw_weight_decay, foreach=foreach, fused=fused, maximize=maximize, **options
        )

    def _begin(
        self, params: Params | Roles, rule: rules.Muon, lr: float | Tensor, weight_decay: float | None, **options: Any
    ) -> None:
        checks.non_negative(adamw_lr=lr, adamw_weight_decay=0 if weight_decay is None else weight_decay)
        self._adamw_lr, self._adamw_weight_decay = lr, weight_decay
        if isinstance(params, nn.Module):
            params = roles(params)
        if isinstance(params, Roles):
            self._of_model = {param: name for name, param in params._params.items()}
            params = muon_groups.of_roles(params)
        super().__init__(params, rule, **options)

    def __getstate__(self) -> Group:
        own = "_adamw_lr", "_adamw_weight_decay", "_adamw_wrappers", "_of_model"
        return super().__getstate__() | {name: value for name, value in vars(self).items() if name in own}

    def _complete(self, group: Group) -> None:
        super()._complete(group)
        if not group.get("use_muon", True):
            group.setdefault("lr", parsed(group.get("adamw_lr", self._adamw_lr)))
            if (weight_decay := parsed(group.get("adamw_weight_decay", self._adamw_weight_decay))) is not None:
                group.setdefault("weight_decay", weight_decay)
            if self._adamw_wrappers is not None:
                group.setdefault("wrappers", self._adamw_wrappers)
            if "eps" in group:  # every group gets that key, so only now is it known to be meant for AdamW
                group.setdefault("adamw_eps", None)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group["use_muon"]:
            warn_if_flattened(type(self).__name__, param_group, self._of_model)

    def _as_stepped(self, groups: list[Group]) -> list[Group]:
        return muon_groups.as_stepped(groups, self._of_model)

    def _split_keys(self) -> Group:
        return muon_groups.OF_THE_SPLIT if self._of_model else {"use_muon": True}


@configurable
class NorMuon(Muon):
    """`Muon`, with each neuron's update divided by the root of its second moment.

    Args:
        params: As for `Muon`.
        lr: The learning rate of the hidden matrices.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        momentum: The decay of the moving average of the gradient.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: Of the iteration that orthogonalises: one triple, a triple for each of the `ns_steps`, or
            `"polar_express"`.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: How many iterations there are.
        adjust_lr_fn: How the learning rate follows a matrix's shape: `"original"`, which `None` means too;
            `"match_rms_adamw"`, with which AdamW's learning rate carries over; or `"spectral_unclamped"`.
        beta2: The decay of each neuron's second moment.
        adamw_lr: The learning rate of a group with `use_muon=False`.
        adamw_betas: Its betas, unless the group has the key `betas`.
        adamw_eps: Its epsilon, unless the group was given `eps`.
        adamw_weight_decay: Its decay. `None`: `weight_decay`.
        adamw_wrappers: Its wrappers. `None`: `wrappers`.
        maximize: Go up the gradient, not down.
        caution: Drop the elements of the update that lack the gradient's sign, and scale up the rest.
        cautious_weight_decay: Do not decay the weights that the update moves away from 0.
        **options: Those of every `Optimizer`.
    """

    def __init__(
        self,
        params: Params | Roles,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        beta2: float = 0.95,
        adamw_lr: float | Tensor = 1e-3,
        adamw_betas: Betas = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        adamw_wrappers: Wrappers | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        caution: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[OtherOptions],
    ) -> None:
        cautious: Group = {"caution": caution, "cautious_weight_decay": cautious_weight_decay}
        as_torchs = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        rule = rules.NorMuon(*as_torchs, adamw_betas, adamw_eps, beta2=beta2, **cautious)
        self._adamw_wrappers = adamw_wrappers
        self._begin(
            params, rule, adamw_lr, adamw_weight_decay, foreach=foreach, fused=fused, maximize=maximize, **options
        )
