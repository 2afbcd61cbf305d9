import copy

import pytest
import torch
import transformers
from torch import nn

import steepest
from steepest.recipes import bert_optimizer
from tests.support import set_grads


def make_model():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(3))
    return nn.Sequential(nn.Embedding(5, 4), blocks, nn.Linear(4, 2)).double()


def train(model, optimizer, scheduler, steps):
    for step in steps:
        set_grads(model.parameters(), step)
        optimizer.step()
        scheduler.step()


def test_matches_the_recipe_written_out_with_torch_and_transformers():
    model = make_model()
    peer = copy.deepcopy(model)
    groups = [
        {"params": [param], "lr": 0.1 * 0.95**height, "weight_decay": 0.01 if param.ndim > 1 else 0}
        for height, part in enumerate([peer[2], *reversed(peer[1]), peer[0]])
        for param in part.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-6)

    def clip(*_):
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)

    optimizer.register_step_pre_hook(clip)
    train(peer, optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 20), range(20))
    train(model, *bert_optimizer(model, 0.1, total_steps=20), range(20))
    torch.testing.assert_close(model.state_dict(), peer.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("scheduled", [False, True])
def test_each_block_steps_half_as_far_as_the_one_above(scheduled):
    model = make_model()
    if scheduled:
        optimizer, scheduler = bert_optimizer(model, 0.1, 4, warmup_steps=2, layer_decay=0.5, weight_decay=0, eps=0)
    else:
        optimizer = steepest.AdamW(steepest.param_groups(model, 0.1, 0, layer_decay=0.5), eps=0)
    for factor in [0, 0.5, 1, 0.5] if scheduled else [1, 1]:
        before = copy.deepcopy(model)
        set_grads(model.parameters(), 0)  # with a constant gradient, Adam's step is its rate
        optimizer.step()
        if scheduled:
            scheduler.step()
        for height, part in enumerate(["2", "1.2.0", "1.1.0", "1.0.0", "0"]):
            distance = (model.get_submodule(part).weight - before.get_submodule(part).weight).abs()
            torch.testing.assert_close(distance, torch.full_like(distance, 0.1 * factor * 0.5**height))


def test_trainer_takes_the_pair_and_follows_the_schedule(tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=4, **sizes))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, max_grad_norm=0, logging_steps=1, use_cpu=True, report_to="none"
    )
    data = [{"input_ids": [label, 2], "labels": label} for label in (0, 1)]
    optimizers = bert_optimizer(model, 0.1, total_steps=4, warmup_steps=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
    trainer.train()
    assert [entry["learning_rate"] for entry in trainer.state.log_history[:4]] == [0, 0.05, 0.1, 0.05]


def test_options_reach_the_optimizer():
    optimizer, _ = bert_optimizer(make_model(), 0.1, 10, max_grad_norm=None, bias_correction=False)
    assert {(group["max_grad_norm"], group["bias_correction"]) for group in optimizer.param_groups} == {(None, False)}
    with pytest.raises(TypeError, match="ema_decay"):
        bert_optimizer(make_model(), 0.1, 10, ema_dekay=0.9)


@pytest.mark.parametrize("stop", [0, 1, 7])
def test_resuming_matches_a_run_that_never_stopped(stop, tmp_path):
    def start():
        model = make_model()
        return model, *bert_optimizer(model, 0.1, total_steps=20)

    whole, resumed = start(), start()
    train(*whole, range(stop))
    torch.save([part.state_dict() for part in whole], tmp_path / "checkpoint.pt")
    for part, saved in zip(resumed, torch.load(tmp_path / "checkpoint.pt", weights_only=True), strict=True):
        part.load_state_dict(saved)
    train(*whole, range(stop, 20))
    train(*resumed, range(stop, 20))
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)
