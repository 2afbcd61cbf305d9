"""The roles in real architectures, written down from each one's design."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import peft
import pytest
import timm
import torch
import transformers
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy

import steepest

LAYERS = 3
SIZES = {"hidden_size": 16, "num_hidden_layers": LAYERS, "num_attention_heads": 2, "intermediate_size": 24}
TOKENS = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
DECODER = SIZES | TOKENS | {"num_key_value_heads": 2}
NEVER = "(?!)"


class Design(NamedTuple):
    """Each role is a pattern that is searched in the names of matrices. Those that none finds are hidden."""

    build: Callable
    embedding: str = NEVER
    head: str = NEVER
    other: str = NEVER
    stacked: str = NEVER
    undecayed: str = NEVER
    blocks: str | None = r"\.(?:layers?|h|blocks?)\.(\d+)\."
    """Finds the index of a block, where they are all in one list."""


def hugging_face(name, **config):
    cls = getattr(transformers, name)
    return lambda: cls(cls.config_class(**config))


def of_timm(name, **config):
    return functools.partial(timm.create_model, name, **config)


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(hugging_face("LlamaForCausalLM", **DECODER)(), config)


def actor_critic(cls, observations):
    def build():
        with torch.device("cpu"):
            return cls(observations, gymnasium.spaces.Box(-1, 1, (3,)), lambda _: 1e-3)

    return build


DESIGNS = {
    "GPT-2": Design(hugging_face("GPT2LMHeadModel", n_embd=16, n_layer=LAYERS, n_head=2, **TOKENS), "wte|wpe"),
    "Llama": Design(hugging_face("LlamaForCausalLM", **DECODER), "embed_tokens", "lm_head"),
    "Llama, classifying": Design(hugging_face("LlamaForSequenceClassification", **DECODER), "embed_tokens", "score"),
    "BERT": Design(hugging_face("BertForSequenceClassification", **SIZES, **TOKENS), "embeddings", "classifier"),
    "BERT, pretraining": Design(hugging_face("BertForPreTraining", **SIZES, **TOKENS), "embeddings", "seq_relation"),
    "RoBERTa": Design(hugging_face("RobertaForSequenceClassification", **SIZES, **TOKENS), "embeddings", "out_proj"),
    "T5": Design(
        hugging_face("T5ForConditionalGeneration", d_model=16, d_ff=24, d_kv=8, num_heads=2, num_layers=LAYERS),
        "shared|relative_attention_bias",
        blocks=None,
    ),
    "Mixtral": Design(
        hugging_face("MixtralForCausalLM", num_local_experts=4, **DECODER), "embed_tokens", "lm_head", stacked="experts"
    ),
    "gpt-oss": Design(
        hugging_face("GptOssForCausalLM", num_local_experts=4, head_dim=8, **DECODER),
        "embed_tokens",
        "lm_head",
        other="proj_bias",
        stacked="experts.*proj$",
        undecayed="proj_bias",
    ),
    "Mamba": Design(
        hugging_face(
            "MambaForCausalLM", hidden_size=16, num_hidden_layers=LAYERS, state_size=4, time_step_rank=2, **TOKENS
        ),
        "embeddings",
        other="A_log|conv1d",
        undecayed="A_log",
    ),
    "LoRA": Design(lora, "embed_tokens", "lm_head"),
    "CLIP": Design(
        hugging_face(
            "CLIPModel", text_config=SIZES | TOKENS, vision_config=SIZES | {"num_hidden_layers": 5}, projection_dim=8
        ),
        "embeddings",
        "_projection",
        blocks=None,
    ),
    "ViT": Design(
        of_timm("vit_little_patch16_reg4_gap_256", depth=LAYERS),
        "pos_embed|reg_token|patch_embed",
        "head",
        undecayed="pos_embed|reg_token",
        blocks=r"^blocks\.(\d+)\.",
    ),
    "Swin": Design(
        of_timm("swin_tiny_patch4_window7_224"),
        "patch_embed",
        "head",
        "bias_table",
        undecayed="bias_table",
        blocks=None,
    ),
    "ResNet": Design(of_timm("resnet18"), "^conv1", "^fc", blocks=None),
    "ConvNeXt": Design(of_timm("convnext_atto"), "^stem", "head", other="conv_dw", blocks=None),
    "actor-critic": Design(
        actor_critic(ActorCriticPolicy, gymnasium.spaces.Box(-1, 1, (5,))), head="^(action|value)_net", blocks=None
    ),
    "actor-critic on pixels": Design(
        actor_critic(ActorCriticCnnPolicy, gymnasium.spaces.Box(0, 255, (4, 84, 84), "uint8")),
        head="^(action|value)_net",
        blocks=None,
    ),
}


@functools.cache
def read(name):
    with torch.device("meta"):
        model = DESIGNS[name].build()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # none of these is unsure
        return model, steepest.roles(model)


def is_matrix(name, shape):
    return sum(size > 1 for size in shape) > 1 or (len(shape) > 1 and name.endswith("weight"))


@pytest.mark.parametrize("name", DESIGNS)
def test_roles_stacks_and_decay(name):
    design, (_, roles), expected = DESIGNS[name], read(name), {}
    for key, role in roles.items():
        kinds = (kind for kind in ("embedding", "head", "other") if re.search(getattr(design, kind), key))
        stacked, undecayed = (bool(re.search(pattern, key)) for pattern in (design.stacked, design.undecayed))
        is_vector = not is_matrix(key, role.shape)
        expected[key] = ("other", False, False) if is_vector else (next(kinds, "hidden"), stacked, not undecayed)
    assert {key: (role.role, role.stacked, role.decay) for key, role in roles.items()} == expected
    for pattern in set(design[1:6]) - {NEVER}:
        assert any(re.search(pattern, key) for key in roles), pattern


@pytest.mark.parametrize("name", [name for name, design in DESIGNS.items() if design.blocks])
def test_each_block_of_a_list_is_a_level(name):
    for key, role in read(name)[1].items():
        index, is_input = re.search(DESIGNS[name].blocks, key), re.search(DESIGNS[name].embedding, key)
        assert role.depth == (int(index[1]) + 1 if index else 0 if is_input else LAYERS + 1), key


def depths(name, pattern):
    return sorted({role.depth for key, role in read(name)[1].items() if re.search(pattern, key)})


def test_two_towers_each_end_at_the_top():
    assert depths("CLIP", "vision_model.encoder") == [1, 2, 3, 4, 5]
    assert depths("CLIP", "text_model.encoder") == [3, 4, 5]
    assert [depths("CLIP", f"{tower}_model.embeddings") for tower in ("vision", "text")] == [[0], [2]]
    assert depths("CLIP", "projection|logit_scale|final_layer_norm|post_layernorm") == [6]


def test_a_decoder_lies_above_its_encoder():
    assert [depths("T5", part) for part in ("shared", "encoder.block", "decoder.block")] == [[0], [1, 2, 3], [4, 5, 6]]


def test_stages_are_opened_to_the_levels_that_timm_gives():
    model, roles = read("Swin")
    levels = timm.models.group_parameters(model, model.group_matcher(coarse=False), reverse=True)
    levels |= {"norm.weight": 13, "norm.bias": 13}  # which timm counts to the last block
    assert {key: role.depth for key, role in roles.items()} == levels
    assert depths("ResNet", "") == list(range(10))
    assert depths("ConvNeXt", "blocks") == list(range(1, 13))


def test_groups_leave_out_what_lora_freezes():
    groups = read("LoRA")[1].groups(lr=1.0, weight_decay=0.1, layer_decay=0.5)
    assert [(group["lr"], len(group["params"])) for group in groups] == [(0.5, 4), (0.25, 4), (0.125, 4)]
    assert all("lora" in name for group in groups for name, _ in group["params"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Llama", "BERT", "GPT-2", "ViT", "Swin", "CLIP"])
def test_param_groups_are_those_of_the_roles(name):
    model, roles = read(name)
    ours, bare = roles.groups(1.0, 0.1, 0.5), steepest.param_groups(model, 1.0, 0.1, 0.5)
    assert [group | {"params": [id(param) for _, param in group["params"]]} for group in ours] == [
        group | {"params": list(map(id, group["params"]))} for group in bare
    ]
