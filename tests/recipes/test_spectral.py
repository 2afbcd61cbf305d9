import pytest
import torch
from torch import nn

from steepest.recipes import GANOptimizer


def normalized(discriminator):
    return GANOptimizer(nn.Linear(2, 4), discriminator, g_lr=0.01, d_lr=0.01, spectral_norm=True)


def largest_singular_value(weight):
    return torch.linalg.matrix_norm(weight.detach().flatten(1), 2).item()


def test_every_kind_of_weight_gets_a_largest_singular_value_of_one():
    linear, conv, transposed, embedding, attention = layers = nn.ModuleList(
        [
            nn.Linear(64, 64),
            nn.Conv2d(3, 8, 3),
            nn.ConvTranspose2d(3, 8, 3),
            nn.Embedding(9, 4),
            nn.MultiheadAttention(8, 2),
        ]
    )
    normalized(layers)
    weights = [linear.weight, conv.weight, transposed.weight.transpose(0, 1), embedding.weight]
    for weight in [*weights, attention.in_proj_weight, attention.out_proj.weight]:
        assert largest_singular_value(weight) == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("own", [lambda layer: layer, nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_layer_is_normalized_once_and_trains(own):
    discriminator = nn.Sequential(own(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 1))
    normalized(discriminator)
    gan = normalized(discriminator)
    before = [param.clone() for param in discriminator[0].parameters()]
    for _ in range(10):
        gan.step(torch.randn(6, 4), torch.randn(6, 2))
    assert len(list(discriminator.buffers())) == 4  # two singular vectors a layer
    assert largest_singular_value(discriminator[0].weight) == pytest.approx(1, abs=0.01)
    assert not any(map(torch.equal, before, discriminator[0].parameters()))


def test_what_cannot_be_normalized_is_an_error():
    with pytest.raises(ValueError, match="found no linear"):
        normalized(nn.LayerNorm(4))
    discriminator = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    nn.init.zeros_(discriminator[1].weight)
    with pytest.raises(ValueError, match="weight of layer '1' is all zeros"):
        normalized(discriminator)
    assert not list(discriminator.buffers())
