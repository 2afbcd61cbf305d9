"""Other libraries' checkpoints, in our terms. None of those libraries is imported."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import torch

from steepest.distributed import shards
from steepest.formats.entries import STEP
from steepest.internals import sharding
from steepest.settings import foreign
from steepest.settings.options import Group

State = Mapping[str, Any]
_WRAPPED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048, 4096)  # of bitsandbytes' releases
_OF_TIMM = ("corrected_weight_decay", "bias_correction", "grad_averaging", "trust_clip", "decoupled_decay")


class Library(NamedTuple):
    """One optimizer of another library. Its functions get the group as it was saved."""

    title: str
    rules: tuple[str, ...] = ()  # ours that go on from it
    group: Callable[[Group], Group] = dict
    state: Callable[[State, Group, torch.Tensor], State] = lambda state, *_: state


def _without(group: Group, *keys: str) -> Group:
    return {key: value for key, value in group.items() if key not in keys}


def _bitsandbytes_state(state: State, group: Group, param: torch.Tensor) -> State:
    state = {**state, **state.get(_WRAPPED, {})}
    found = {STEP: state[STEP]}
    for number, slot in enumerate(["exp_avg", "exp_avg_sq"][: 1 + ("state2" in state)], 1):
        found[slot] = codes = state[f"state{number}"]
        if codes.dtype == torch.uint8:
            scales = state.get(f"absmax{number}", ())
            if not (block := next((x for x in _BLOCKS if -(-codes.numel() // x) == len(scales)), 0)):
                raise ValueError("the checkpoint has 8-bit state of bitsandbytes that is not in blocks")
            values = state[f"qmap{number}"].to(codes.device).index_select(0, codes.reshape(-1).int())
            found[slot] = values.mul_(scales.repeat_interleave(block)[: len(values)]).view(codes.shape)
    return found


def _bitsandbytes(group: Group, keys: Set[str]) -> Library:
    """Its checkpoints do not name the algorithm, and every Adam of its has AdamW's decay."""
    is_plain = len(betas := group.get("betas", ())) == 2 and "unorm_vec" not in keys
    if is_plain and ("state2" in keys or not keys):
        settings = lambda x: _without(x, "alpha", "t_alpha", "t_beta3") | {"decoupled_weight_decay": True}  # noqa: E731
        return Library("bitsandbytes' AdamW", ("AdamW", "Adam"), settings, _bitsandbytes_state)
    if is_plain and group.get("eps") == 0 and betas[1] > 0.5:  # its SGD has the dampening there
        return Library("bitsandbytes' Lion", ("Lion",), lambda x: _without(x, "eps"), _bitsandbytes_state)
    return Library("one of bitsandbytes other than AdamW and Lion")


def _is_torchaos(value: object) -> bool:
    return type(sharding.local(value)).__module__.startswith("torchao.")


def _torchao_group(group: Group) -> Group:
    return group | {key: float(group[key]) for key in ("lr", "initial_lr") if key in group}


def _torchao_state(state: State, group: Group, param: torch.Tensor) -> State:
    coded = {key: value for key, value in state.items() if _is_torchaos(value)}
    return {**state} | {key: shards.like(x, sharding.local(x).dequantize(torch.float32)) for key, x in coded.items()}


def _prodigy_group(group: Group) -> Group:
    return {"slice_p": 1} | _without(group, "d_max", "d_numerator", "d_denom", "d_hat", "k", "fsdp_in_use")


def _prodigy_state(state: State, group: Group, param: torch.Tensor) -> State:
    shape = param.shape if group.get("slice_p", 1) == 1 and state["s"].numel() == param.numel() else state["s"].shape
    own = {"s": state["s"].reshape(shape), "p0": state["p0"].expand_as(state["s"]).reshape(shape), "started": 1.0}
    return {**state, **own} | {key: float(group[key]) for key in ("d", "d_max", "d_numerator", "k")}


def _schedule_free_group(group: Group) -> Group:
    return _without(group, "k", "weight_sum", "lr_max", "scheduled_lr")


def _schedule_free_state(state: State, group: Group, param: torch.Tensor) -> State:
    return {**state, STEP: group["k"]} | {key: float(group[key]) for key in ("lr_max", "weight_sum")}


def _adafactor_group(group: Group) -> Group:
    renamed = {"d": group["clip_threshold"], "beta2_decay": group["decay_rate"]}
    return _without(group, "clip_threshold", "decay_rate") | renamed | ({"lr": 1e-2} if group["relative_step"] else {})


def _adafactor_state(state: State, group: Group, param: torch.Tensor) -> State:
    found = {key: state[key] for key in (STEP, "exp_avg") if key in state}
    if "exp_avg_sq" in state:
        return found | {"variance": state["exp_avg_sq"]}
    return found | {"row_var": state["exp_avg_sq_row"].unsqueeze(-1), "col_var": state["exp_avg_sq_col"].unsqueeze(-2)}


def _timm_group(group: Group) -> Group:
    """Of its Lamb or its Lion."""
    for key in group.keys() & _OF_TIMM:
        try:
            foreign.ARGUMENTS[key](group[key])
        except ValueError as error:
            raise ValueError(f"the checkpoint has {key}={group[key]!r}, which steepest lacks: {error}") from None
    return _without(group, STEP, "max_lr_snapshot", *_OF_TIMM)


def _counted(state: State, group: Group, param: torch.Tensor) -> State:
    """Where the count is the group's, or only tells that there has been a step."""
    return {STEP: group.get(STEP, 1), **state}


def of(groups: Iterable[Group], states: Iterable[Any]) -> Library | None:
    """None for torch's own, and for what is unknown."""
    group, states = next(iter(groups), {}), [state for state in states if isinstance(state, Mapping)]
    keys = {key for state in states for key in (*state, *state.get(_WRAPPED, ()))}
    if "state1" in keys or (not keys and {"alpha", "t_alpha"} <= group.keys()):
        return _bitsandbytes(group, keys)
    if any(_is_torchaos(value) for state in states for value in state.values()):
        return Library("torchao's Adam or AdamW", ("AdamW", "Adam"), _torchao_group, _torchao_state)
    if {"d_numerator", "d_coef", "safeguard_warmup"} <= group.keys() and "d_max" in group:
        is_plain = keys <= {STEP, "s", "p0", "exp_avg", "exp_avg_sq"}
        return Library("prodigyopt's Prodigy", ("Prodigy",), _prodigy_group, _prodigy_state) if is_plain else None
    if {"weight_sum", "weight_lr_power"} <= group.keys():
        if {"betas", "warmup_steps", "train_mode"} <= group.keys() and keys <= {"z", "exp_avg_sq"}:
            title = "schedulefree's AdamWScheduleFree"
            return Library(title, ("ScheduleFreeAdamW",), _schedule_free_group, _schedule_free_state)
        return Library("one of schedulefree other than AdamWScheduleFree")
    if {"clip_threshold", "decay_rate", "relative_step"} <= group.keys():
        if "eps_scale" in group:
            return Library("timm's Adafactor")
        return Library("transformers' Adafactor", ("Adafactor",), _adafactor_group, _adafactor_state)
    if {"grad_averaging", "always_adapt"} <= group.keys():
        return Library("timm's Lamb", ("LAMB",), _timm_group, _counted)
    if {"trust_coeff", "always_adapt"} <= group.keys():
        return Library("timm's Lars", ("LARS",), dict, _counted)
    if "betas" in group and "eps" not in group and keys <= {"exp_avg"}:
        return Library("Lion", ("Lion",), _timm_group, _counted)
    return None
