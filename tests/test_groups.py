import re

import pytest
import torch
import transformers
from torch import nn

import steepest

SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 16}


def tiny(name, **sizes):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**SIZES | sizes))


def by_name(model, key, layer_decay=1.0):
    """Each parameter's `key`. No parameter may be in two groups."""
    groups = steepest.param_groups(model, 1.0, 0.1, layer_decay)
    values = {param: group[key] for group in groups for param in group["params"]}
    assert len(values) == sum(len(group["params"]) for group in groups)
    return {name: values[param] for name, param in model.named_parameters() if param in values}


def block():
    return nn.TransformerEncoderLayer(8, 2, 8)


@pytest.mark.parametrize(
    "architecture",
    [
        "BertForSequenceClassification",
        "BertForMaskedLM",
        "DistilBertForSequenceClassification",
        "RobertaForSequenceClassification",
        "RobertaForMaskedLM",
        "XLMRobertaForSequenceClassification",
        "GPT2LMHeadModel",
        "LlamaForCausalLM",
        "ViTForImageClassification",
    ],
)
def test_groups_agree_with_the_names_in_hugging_face_models(architecture):
    model = tiny(architecture)
    rates, decays = by_name(model, "lr", 0.5), by_name(model, "weight_decay")
    for name, _ in model.named_parameters():
        index = re.search(r"\.(?:layer|layers|h)\.(\d)\.", name)
        height = 3 - int(index[1]) if index else 4 if re.search("embed|wte|wpe", name) else 0
        assert rates[name] == 0.5**height, name
        assert decays[name] == (0 if re.search(r"bias$|norm|\.ln_|_token$|vit.*position", name.lower()) else 0.1), name


def test_torchs_encoder_has_blocks_and_a_norm_after_them():
    model = nn.TransformerEncoder(block(), 2, nn.LayerNorm(8), enable_nested_tensor=False)
    rates = by_name(model, "lr", 0.5)
    assert [rates[name] for name in ("layers.0.norm2.bias", "layers.1.linear1.weight", "norm.weight")] == [0.25, 0.5, 1]


def test_two_stacks_are_one_chain():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 2, "vocab_size": 16}
    rates = by_name(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)), "lr", 0.5)
    heights = {
        "shared": 5,
        "encoder.block.0.": 4,
        "encoder.block.1.": 3,
        "encoder.final_layer_norm": 2,
        "decoder.block.0.": 2,
        "decoder.block.1.": 1,
        "decoder.final_layer_norm": 0,
    }
    for prefix, height in heights.items():
        assert {rate for name, rate in rates.items() if name.startswith(prefix)} == {0.5**height}, prefix


def test_a_shared_block_counts_once():
    for name, rate in by_name(tiny("AlbertForSequenceClassification", embedding_size=4), "lr", 0.5).items():
        assert rate == (0.25 if "embedding" in name else 0.5 if "albert_layers" in name else 1), name


def test_blocks_may_stand_among_other_layers():
    model = nn.Sequential(nn.Linear(4, 8), block(), nn.Dropout(), block(), nn.Linear(8, 2))
    rates = {(name[0], rate) for name, rate in by_name(model, "lr", 0.5).items()}
    assert rates == {("0", 0.125), ("1", 0.25), ("3", 0.5), ("4", 1)}


def test_a_list_of_heads_is_no_stack_and_a_late_embedding_is_an_input():
    model = nn.Module()
    model.blocks = nn.ModuleList([block(), block()])
    model.positions = nn.Embedding(4, 8)
    model.heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])
    rates = by_name(model, "lr", 0.5)
    assert [rates[f"{name}.weight"] for name in ("positions", "heads.0", "heads.1")] == [0.125, 1, 1]


def test_decay_goes_by_shape_and_module_not_by_name():
    class Scale(nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(shape))

    norms = {
        "ln_f": nn.LayerNorm(4),
        "norm": nn.BatchNorm1d(4),
        "final_layer_norm": nn.LayerNorm((4, 4)),
        "own": Scale(4),
        "broadcast": Scale(1, 1, 4),
    }
    matrices = {"kiln": nn.Linear(4, 4), "bias_net": nn.Linear(4, 4), "normal": nn.Linear(4, 1), "table": Scale(4, 4)}
    decays = by_name(nn.ModuleDict(norms | matrices), "weight_decay")
    assert {name for name, decay in decays.items() if decay} == {f"{name}.weight" for name in matrices}


def test_a_tied_weight_is_in_its_lowest_group_and_a_frozen_one_in_none():
    model = nn.Sequential(nn.Linear(8, 8), nn.ModuleList([block(), block()]), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    model[1][1].requires_grad_(False)
    rates = by_name(model, "lr", 0.5)
    assert rates.keys() == {name for name, param in model.named_parameters() if param.requires_grad}
    assert [rates[name] for name in ("0.weight", "1.0.linear1.weight", "2.bias")] == [0.125, 0.25, 1]


def test_layer_decay_without_blocks_is_an_error():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert len(steepest.param_groups(model, 1.0, 0.1)) == 2
    with pytest.raises(ValueError, match="needs repeated blocks, and Sequential has none"):
        steepest.param_groups(model, 1.0, 0.1, layer_decay=0.9)


@pytest.mark.parametrize("bad", [{"layer_decay": 0}, {"layer_decay": 1.1}, {"lr": -1}, {"weight_decay": -1}], ids=str)
def test_values_out_of_range_are_errors(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        steepest.param_groups(block(), **{"lr": 1.0, "weight_decay": 0.1} | bad)
