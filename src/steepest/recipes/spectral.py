"""Spectral normalisation of a whole network, by torch's parametrization."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

_LAYERS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_WARMUP_ITERATIONS = 100


def normalize_spectra(network: nn.Module) -> None:
    """Divide each linear, convolution, embedding and attention weight by its largest singular value, once."""
    weights = [(path, layer, name) for path, layer in network.named_modules() for name in _weight_names(layer)]
    if not weights:
        raise ValueError(f"spectral_norm found no linear, convolution or embedding layer in {type(network).__name__}")
    weights = [(path, layer, name) for path, layer, name in weights if not _is_normalized(layer, name)]
    for path, layer, name in weights:
        if not getattr(layer, name).any():
            raise ValueError(f"spectral_norm would divide by 0: the {name} of layer {path!r} is all zeros")
    for _, layer, name in weights:
        parametrizations.spectral_norm(layer, name)
        # Each read in training mode is one power iteration. torch's first 15 can leave the estimate 3% low.
        with torch.no_grad():
            for _ in range(_WARMUP_ITERATIONS):
                getattr(layer, name)


def _weight_names(layer: nn.Module) -> list[str]:
    if isinstance(layer, nn.MultiheadAttention):
        return [name for name in _PROJECTIONS if getattr(layer, name) is not None]
    return ["weight"] if isinstance(layer, _LAYERS) else []


def _is_normalized(layer: nn.Module, name: str) -> bool:
    if parametrize.is_parametrized(layer, name):
        steps = layer.get_submodule(f"parametrizations.{name}").children()
        return any(isinstance(step, parametrizations._SpectralNorm) for step in steps)
    return hasattr(layer, f"{name}_u")  # the older torch.nn.utils.spectral_norm
