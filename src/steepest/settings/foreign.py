"""Arguments of other libraries' optimizers. Each means some of ours, or nothing, or gets an error that says why."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from steepest.settings.options import Group

_CLIP = "clip by max_grad_norm=1.0, or skip spikes by skip_above"


def _only(*harmless: object, otherwise: str) -> Callable[[Any], Group]:
    def meant(value: Any) -> Group:
        if value not in harmless:
            raise ValueError(otherwise)
        return {}

    return meant


def _bits(value: Any) -> Group:
    _only(8, 32, otherwise="write state_dtype='int4', 'int8', 'bfloat16' or 'float32'")(value)
    return {"state_dtype": torch.int8 if value == 8 else torch.float32}


ARGUMENTS: dict[str, Callable[[Any], Group]] = {
    # These only choose an implementation.
    **dict.fromkeys(("use_triton", "triton", "fsdp_in_use", "no_deprecation_warning"), lambda _: {}),
    # bitsandbytes
    "optim_bits": _bits,
    "args": _only(None, otherwise="pass each setting by its name"),
    "min_8bit_size": _only(4096, otherwise="it is 4096; give larger tensors a group with state_dtype='float32'"),
    "percentile_clipping": _only(100, otherwise=_CLIP),
    "max_unorm": _only(0, otherwise=_CLIP),
    "block_wise": _only(True, otherwise="quantized state is always in blocks; leave it out"),
    "skip_zeros": _only(False, otherwise="use sparse gradients and lazy=True"),
    "is_paged": _only(False, otherwise="state stays on its device; leave it out, and for less memory use AdamW4bit"),
    "t_alpha": lambda steps: {"alpha_warmup": steps},
    "t_beta3": lambda steps: {"beta3_warmup": steps},
    # torchao
    "block_size": _only(256, otherwise="a block has 256 elements; leave it out"),
    "bf16_stochastic_round": lambda is_on: {"rounding": "stochastic" if is_on else "nearest"},
    # transformers, optimi, lion-pytorch and timm
    "correct_bias": lambda is_on: {"bias_correction": is_on},
    "kahan_sum": lambda is_on: {"rounding": "compensated"} if is_on else {},
    "decoupled_weight_decay": _only(False, otherwise="for lion-pytorch's meaning, divide weight_decay by the first lr"),
    "corrected_weight_decay": _only(False, otherwise="multiply each group's weight_decay by your schedule's factor"),
    "bias_correction": _only(True, otherwise="of our classes, only Adam and AdamW can do without"),
    "grad_averaging": _only(True, otherwise="the momentum is always an average; leave it out"),
    "trust_clip": _only(False, otherwise="of our classes, only LARS has it"),
    "decoupled_decay": _only(False, otherwise="this class has one kind of weight decay; leave it out"),
}
_OF_ONE_CLASS = {
    "decoupled_weight_decay": "Lion",
    **dict.fromkeys(("bias_correction", "grad_averaging", "trust_clip", "decoupled_decay"), "LAMB"),
}


def names(cls: type) -> list[str]:
    """Those that it takes. A name that means something else elsewhere is for one class alone."""
    bases = [each.__name__ for each in cls.__mro__]
    return [name for name in ARGUMENTS if _OF_ONE_CLASS.get(name, "object") in bases]


def translated(cls: type, given: Mapping[str, Any], own: Container[str]) -> Group:
    """`given`, with our arguments in place of those that are not the class's `own`."""
    foreign = [name for name in given if name not in own and name in names(cls)]
    found = {name: value for name, value in given.items() if name not in foreign}
    for name in foreign:
        try:
            meant = ARGUMENTS[name](given[name])
        except ValueError as error:
            raise ValueError(f"{cls.__name__} cannot take {name}={given[name]!r}: {error}") from None
        for key, value in meant.items():
            if found.setdefault(key, value) != value:
                raise ValueError(f"{name}={given[name]!r} means {key}={value!r}, but {found[key]!r} was given too")
    return found
