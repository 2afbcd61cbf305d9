import copy
import math

import pytest
import torch
import transformers
from torch import nn

from steepest.cli.transformer import Transformer
from steepest.recipes import pretraining_optimizer
from steepest.rules.newton_schulz import triples
from tests.support import set_grads

WIDTH, LR = 16, 0.01


def make_model():
    torch.manual_seed(0)
    return Transformer(vocabulary=7, context=5, width=WIDTH, depth=2).double()


def train(model, optimizer, scheduler, steps):
    for step in steps:
        set_grads(model.parameters(), step)
        optimizer.step()
        scheduler.step()


def peak_rates(optimizer):
    return {name: group["initial_lr"] for group in optimizer.param_groups for name in group["param_names"]}


def orthogonalized(matrix):
    """By the polynomials' effect on the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in triples("polar_express", 5):
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


@torch.no_grad()
def test_matches_the_recipe_written_out_with_torch():
    model = make_model()
    peer = copy.deepcopy(model)
    momenta = {param: torch.zeros_like(param) for param in peer.blocks.parameters() if param.ndim == 2}
    tables = [peer.tokens.weight, peer.positions.weight]
    rest = [param for param in peer.parameters() if param not in {*momenta, *tables}]
    groups = [{"params": rest, "weight_decay": 0.0}, {"params": tables, "lr": 4 * LR, "weight_decay": 0.2 / 4}]
    adamw = torch.optim.AdamW(groups, LR, betas=(0.75, 0.99))
    schedule = transformers.get_linear_schedule_with_warmup(adamw, 2, 20)
    for step in range(20):
        set_grads(peer.parameters(), step)
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        for param, momentum in momenta.items():
            momentum.lerp_(param.grad, 0.15)
            parts = param.grad.lerp(momentum, 0.85).chunk(3 if len(param) == 3 * WIDTH else 1)
            update = torch.cat([0.2 * math.sqrt(max(part.shape)) * orthogonalized(part) for part in parts])
            param -= 2 * adamw.param_groups[0]["lr"] * (update + 0.2 * param * (update * param >= 0))
        adamw.step()
        schedule.step()
    train(model, *pretraining_optimizer(model, LR, 20), range(20))
    torch.testing.assert_close(model.state_dict(), peer.state_dict(), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("tied", "scale"), [(False, 4), (True, 1)])
def test_a_table_that_is_the_head_too_keeps_the_heads_learning_rate(tied, scale):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=tied, **sizes))
    assert peak_rates(pretraining_optimizer(model, LR, 10)[0])["model.embed_tokens.weight"] == scale * LR
    assert peak_rates(pretraining_optimizer(model.model, LR, 10)[0])["embed_tokens.weight"] == LR  # it has no head


def test_only_fused_attention_with_three_equal_parts_is_split():
    def split(model):
        groups = pretraining_optimizer(model, LR, 10)[0].param_groups
        return {name.split(".")[-2] for group in groups if group.get("split") == 3 for name in group["param_names"]}

    sizes = {"vocab_size": 9, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    assert split(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_inner=3 * WIDTH, **sizes))) == {"c_attn"}
    grouped = transformers.Phi3Config(num_key_value_heads=1, intermediate_size=24, pad_token_id=0, **sizes)
    assert split(transformers.Phi3ForCausalLM(grouped)) == set()


def test_a_tied_table_keeps_it_beside_another_head():
    model = make_model()
    model.head.weight, model.value = model.tokens.weight, nn.Linear(WIDTH, 1)
    rates = peak_rates(pretraining_optimizer(model, LR, 10, overrides={"value.weight": {"role": "head"}})[0])
    assert (rates["tokens.weight"], rates["positions.weight"]) == (LR, 4 * LR)


def test_options_override_the_recipes_also_as_text():
    overrides = {"*.query_key_value.weight": {"split": 6}, "positions.weight": {"decay": False}}
    optimizer, scheduler = pretraining_optimizer(
        make_model(), "1e-2", "10", warmup_steps=0, embedding_scale="2", overrides=overrides, momentum="0.9"
    )
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert scheduler.get_last_lr() == [0.02, 0.01, 0.02, 0.02, 0.02]
    assert [groups[f"{name}.weight"]["weight_decay"] for name in ("tokens", "positions")] == [0.1, 0]
    assert [groups["blocks.0.query_key_value.weight"][key] for key in ("split", "momentum")] == [6, 0.9]


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"total_steps": 0}, {"embedding_scale": 0}, {"warmup_steps": 0.1}, {"momentun": 0.9}], ids=str
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        pretraining_optimizer(make_model(), **{"lr": LR, "total_steps": 10} | bad)


def test_a_resumed_run_is_bit_identical_with_low_precision_state_and_an_average():
    def start():
        torch.manual_seed(0)
        model = Transformer(vocabulary=70, context=5, width=64, depth=1)
        return model, *pretraining_optimizer(model, LR, 6, state_dtype=torch.int8, ema_decay=0.9)

    first, second = start(), start()
    train(*first, range(3))
    for part, source in zip(second, first, strict=True):
        part.load_state_dict(copy.deepcopy(source.state_dict()))
    for run in first, second:
        train(*run, range(3, 6))
    torch.testing.assert_close(
        *(optimizer.ema_state_dict(model) for model, optimizer, _ in (first, second)), rtol=0, atol=0
    )
