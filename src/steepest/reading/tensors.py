"""What a parameter is to the module that holds it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn
from torch.nn.utils import parametrize

from steepest.internals import sharding

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_WEIGHT_LAYERS = (nn.Linear, nn.Bilinear, nn.Embedding, nn.RNNBase, nn.RNNCellBase, nn.modules.conv._ConvNd)
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # their weights may have any shape
_TABLE_WORDS = re.compile(r"(^|[._])(pos|position\w*|emb|embed\w*|tokens?|latents?|queries|table)\d*($|[._])")
_OFFSET_WORDS = re.compile(r"(^|_)(bias|biases|log|scale|gamma|shift)\d*($|_)|^b\d+$")
_LARGEST_KERNEL = 9


def check_has_shapes(model: nn.Module) -> None:
    flattened = [param for param in model.parameters() if sharding.is_flattened(param)]
    weights = [getattr(each, "weight", None) for each in model.modules() if isinstance(each, _WEIGHT_LAYERS)]
    if flattened and (any(getattr(x, "ndim", 2) < 2 for x in weights) or all(x.ndim < 2 for x in flattened)):
        raise ValueError(
            f"FSDP1 has flattened the parameters of {type(model).__name__}, so they no longer tell a matrix from a "
            "bias: read the model before wrapping it, with use_orig_params=True; or shard it with FSDP2's fully_shard"
        )


def final_shape(module: nn.Module, name: str, param: nn.Parameter) -> tuple[int, ...]:
    """The parameter's shape. For a lazy one, a stand-in that tells a matrix from a vector."""
    if not nn.parameter.is_lazy(param):
        return tuple(param.shape)
    if isinstance(module, _WEIGHT_LAYERS) and name == "weight":
        return (2, 2)
    if name == "bias" or isinstance(module, nn.modules.batchnorm._NormBase):
        return (2,)
    raise ValueError(
        f"{type(module).__name__}.{name} is lazy, and has no shape yet to choose its group by: run a forward pass first"
    )


def is_bias_or_norm(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    # A scale of shape (1, 1, width) is a vector, but the weight of a layer with one output is a matrix.
    shape = final_shape(module, name, param)
    is_vector = sum(size > 1 for size in shape) <= 1 and not isinstance(module, _WEIGHT_LAYERS)
    return isinstance(module, _NORMS) or is_vector or len(shape) <= 1 or name == "bias"


@dataclass(frozen=True, eq=False)
class Use:
    """A parameter in one of the places where the model holds it."""

    path: str
    module: nn.Module
    name: str  # in the module
    param: nn.Parameter

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return final_shape(self.module, self.name, self.param)

    @cached_property
    def is_vector(self) -> bool:
        return is_bias_or_norm(self.module, self.name, self.param)

    @cached_property
    def is_convolution(self) -> bool:
        if len(self.shape) < 3 or "weight" not in self.name:
            return False
        kernel = max(self.shape[2:])
        is_like_one = kernel <= _LARGEST_KERNEL and (len(self.shape) > 3 or kernel < min(self.shape[:2]))
        return hasattr(self.module, "kernel_size") or is_like_one

    @cached_property
    def cuts_patches(self) -> bool:
        """Whether it is a convolution whose windows lie side by side."""
        stride = getattr(self.module, "stride", None)
        return self.is_convolution and stride == self.shape[2:] and math.prod(stride) > 1

    @cached_property
    def may_be_a_stack(self) -> bool:
        """Whether only its shape makes it a convolution, and narrow experts could have that too."""
        return self.is_convolution and len(self.shape) == 3 and not hasattr(self.module, "kernel_size")

    @cached_property
    def is_depthwise(self) -> bool:
        """Such a convolution mixes no channels, so it is no matrix."""
        return self.is_convolution and getattr(self.module, "groups", 1) > 1 and self.shape[1] == 1

    @cached_property
    def is_offset(self) -> bool:
        """Whether it has several dimensions, but is added or scales, as the biases of stacked experts."""
        is_flat = sum(size > 1 for size in self.shape) <= 1 or (1 in self.shape[-2:] and self.shape[0] > 1)
        is_gain = self.name.endswith("weight_g") or ("weight" not in self.name and is_flat)
        return is_gain or bool(_OFFSET_WORDS.search(self.name))

    @cached_property
    def is_lookup(self) -> bool:
        """Whether its module is one of torch's embeddings, perhaps scripted."""
        scripted = self.module.original_name if isinstance(self.module, torch.jit.ScriptModule) else None
        return isinstance(self.module, _TABLES) or scripted in [cls.__name__ for cls in _TABLES]

    @cached_property
    def is_table(self) -> bool:
        """Whether its rows are looked up or added, as those of an embedding or of learned positions."""
        if self.is_lookup:
            return True
        is_broadcast = len(self.shape) > 2 and self.shape[0] == 1
        words = self.path if isinstance(self.module, nn.ParameterDict | nn.ParameterList) else self.name
        return "weight" not in self.name and (is_broadcast or bool(_TABLE_WORDS.search(words)))

    @cached_property
    def is_map(self) -> bool:
        """Whether it is multiplied with, as far as can be told."""
        return not (self.is_vector or self.is_offset or self.is_table)

    @cached_property
    def is_layer(self) -> bool:
        """Whether it is the weight of a linear layer or a convolution, of torch's or made like them."""
        return self.is_map and "weight" in self.name and (len(self.shape) == 2 or self.is_convolution)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Of a layer's input and its output. One that is not known yet is 0."""
        module, shape = self.module, self.shape
        for names in ("in_features", "out_features"), ("in_channels", "out_channels"):
            if all(isinstance(getattr(module, name, None), int) for name in names) and self.name == "weight":
                return getattr(module, names[0]), getattr(module, names[1])
        return (shape[0], shape[1]) if len(shape) == 2 and self.is_transposed else (shape[1], shape[0])

    @cached_property
    def is_transposed(self) -> bool | None:
        """Whether its columns are the outputs. None where no bias shows that, as beside a square matrix."""
        if len(self.shape) < 2 or self.is_convolution or not self.is_map or isinstance(self.module, _WEIGHT_LAYERS):
            return False
        own = dict(self.module.named_parameters(recurse=False))
        bias = own.get("bias" if self.name == "weight" else f"{self.name}_bias")
        if bias is None or not bias.ndim or self.shape[-1] == self.shape[-2]:
            return None
        return bias.shape[-1] == self.shape[-1]

    @cached_property
    def kind(self) -> str:
        """The name of its module's class, which may have been scripted."""
        module = self.module
        return str(module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__)


def uses(module: nn.Module, path: str = "") -> Iterator[Use]:
    """Its own parameters. Those behind a parametrization, such as a weight norm, stand for what they make."""
    if isinstance(module, parametrize.ParametrizationList):
        return
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield Use(path + name, module, name, param)
    if parametrize.is_parametrized(module):
        for name, originals in module.get_submodule("parametrizations").named_children():
            for key, param in originals.named_parameters(recurse=False):
                yield Use(f"{path}parametrizations.{name}.{key}", module, name + "_g" * (key == "original0"), param)


def all_uses(module: nn.Module) -> list[Use]:
    return [use for each in module.modules() for use in uses(each)]
