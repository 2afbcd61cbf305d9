"""The roles in diffusion models, written down from each one's design."""

import re

import diffusers
import pytest
import torch

import steepest

pytestmark = pytest.mark.filterwarnings("error:The structure of")
FEW = {"num_layers": 2}
TWO_STAGES = {
    "block_out_channels": (32, 32),
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
}


def read(name, config):
    with torch.device("meta"):
        return steepest.roles(getattr(diffusers, name)(**config))


def having(kind, roles):
    return {name.removesuffix(".weight") for name, role in roles.items() if role.role == kind}


@pytest.mark.parametrize(
    ("name", "config", "embedding", "head"),
    [
        ("SD3Transformer2DModel", FEW, {"pos_embed.proj"}, "proj_out"),
        ("WanTransformer3DModel", FEW, {"patch_embedding"}, "proj_out"),
        ("CogVideoXTransformer3DModel", FEW, {"patch_embed.proj"}, "proj_out"),
        ("SanaTransformer2DModel", FEW, {"patch_embed.proj"}, "proj_out"),
        ("HunyuanVideoTransformer3DModel", FEW, {"x_embedder.proj"}, "proj_out"),
        ("FluxTransformer2DModel", FEW, set(), "proj_out"),
        ("UNet2DConditionModel", {}, {"conv_in"}, "conv_out"),
        ("UNet3DConditionModel", {}, {"conv_in"}, "conv_out"),
        ("UNetSpatioTemporalConditionModel", {}, {"conv_in"}, "conv_out"),
    ],
)
def test_the_input_is_an_embedding_and_only_the_output_is_a_head(name, config, embedding, head):
    roles = read(name, config)
    assert (having("embedding", roles), having("head", roles)) == (embedding, {head})


@pytest.mark.parametrize(
    ("name", "config", "order"),
    [
        ("UNet2DConditionModel", {}, "down mid up"),
        ("UNet2DModel", {}, "down mid up"),
        ("UNet2DModel", TWO_STAGES, "down mid up"),
        ("UNet1DModel", {}, "down mid up"),
        ("UNetMotionModel", {}, "down mid up"),
        ("AutoencoderKLHunyuanVideo", {}, "encoder.down encoder.mid"),
        ("AutoencoderKLHunyuanVideo", {}, "decoder.mid decoder.up"),
    ],
)
def test_the_middle_lies_between_the_way_down_and_the_way_up(name, config, order):
    roles = read(name, config)
    parts = [[role.depth for key, role in roles.items() if re.match(f"{part}_block", key)] for part in order.split()]
    ends = [end for depths in parts for end in (min(depths), max(depths))]
    assert ends == sorted(ends)
    assert len({min(depths) for depths in parts}) == len(parts)
