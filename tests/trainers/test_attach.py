"""`attach` under `Trainer` and TRL's `SFTTrainer`, against a plain loop."""

import contextlib
import copy
import math

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file
from torch.testing import assert_close

import steepest
from steepest.integrations.transformers import attach
from tests.support import BITWISE

ROWS = torch.randint(1, 40, (8, 6), generator=torch.Generator().manual_seed(0))
ADAMS = {"betas": (0.8, 0.9), "eps": 1e-3}
LR, DECAY, CLIP, STEPS = 0.02, 0.1, 0.01, 4
OPTIONS = {"adamw": {"ema_decay": 0.5}, "muon": {"ema_decay": 0.9, "ema_warmup": True}, "AdamWScheduleFree": {}}
every_name = pytest.mark.parametrize("name", OPTIONS)
both_trainers = pytest.mark.parametrize("lora", [False, True], ids=["Trainer", "SFTTrainer-LoRA"])


def make_trainer(folder, lora=False, cls=None, sizes=(), **arguments):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        **dict(sizes),
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))
    arguments = {
        "learning_rate": LR,
        "weight_decay": DECAY,
        "max_grad_norm": CLIP,
        "max_steps": STEPS,
        "warmup_steps": 0,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        **arguments,
    }
    data = datasets.Dataset.from_dict({"input_ids": ROWS.tolist(), "labels": ROWS.tolist()})
    data = {"train_dataset": data, "eval_dataset": data}
    if not lora:
        return (cls or transformers.Trainer)(model, transformers.TrainingArguments(folder, **arguments), **data)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(40)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    adapters = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    config = trl.SFTConfig(str(folder), **arguments)
    return trl.SFTTrainer(model, config, processing_class=tokenizer, peft_config=adapters, **data)


def trained(model):
    return {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}


def saved_weights(folder):
    (file,) = folder.glob("*.safetensors")
    return {
        name.replace("lora_A", "lora_A.default").replace("lora_B", "lora_B.default"): x
        for name, x in load_file(file).items()
    }


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@contextlib.contextmanager
def averaged(optimizer):
    if isinstance(optimizer, steepest.ScheduleFreeAdamW):
        optimizer.eval()
        yield
        optimizer.train()
    else:
        with optimizer.ema_weights():
            yield


def plain_loop(model, name):
    """Every step has all the rows. Returns what a trainer would log, and the last average."""
    groups = [
        {"params": [(key, param)], "weight_decay": 0.0 if "norm" in key else DECAY}
        | ({"use_muon": "proj" in key} if name == "muon" else {})
        for key, param in model.named_parameters()
        if param.requires_grad
    ]
    adams = {f"adamw_{key}": value for key, value in (ADAMS | {"lr": LR}).items()} if name == "muon" else ADAMS
    adams = adams | ({"adjust_lr_fn": "match_rms_adamw"} if name == "muon" else {})
    optimizer = steepest.create(name, groups, lr=LR, **adams, **OPTIONS[name])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, steepest.schedules.warmup_linear(0, STEPS))
    logs = {"loss": [], "grad_norm": [], "eval_loss": []}
    for _ in range(STEPS):
        model.zero_grad()
        (loss := model(ROWS, labels=ROWS).loss).backward()
        logs["loss"].append(loss.item())
        logs["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        scheduler.step()
        with averaged(optimizer), torch.no_grad():
            logs["eval_loss"].append(model(ROWS, labels=ROWS).loss.item())
            average = trained(model)
    return logs, average


@every_name
@both_trainers
def test_the_logs_are_the_plain_loops_and_saved_models_hold_the_average(name, lora, tmp_path):
    twin, trainer = make_trainer(tmp_path, lora).model, make_trainer(tmp_path, lora)
    expected, average = plain_loop(twin, name)
    attach(trainer, name, **OPTIONS[name])
    trainer.accelerator.clip_grad_norm_ = None  # it takes no norm of its own
    trainer.train()
    assert min(expected["grad_norm"]) > CLIP
    for key, values in expected.items():
        assert logged(trainer, key) == pytest.approx(values, rel=1e-3 if key == "grad_norm" else 1e-4), key
    trainer.save_model(tmp_path / "final")
    tolerance = {"rtol": 0, "atol": 2e-3 if name == "muon" else 1e-5}
    for folder in "final", f"checkpoint-{STEPS}":
        assert_close(saved_weights(tmp_path / folder), average, **tolerance)
    assert_close(trained(trainer.model), trained(twin), **tolerance)
    assert max((trained(twin)[key] - average[key]).abs().max() for key in average) > tolerance["atol"]


@every_name
@both_trainers
def test_a_resume_is_bit_identical_whenever_it_evaluates(name, lora, tmp_path):
    runs = []
    for resume, evaluation in (None, "steps"), (str(tmp_path / "checkpoint-2"), "no"):
        trainer = make_trainer(tmp_path, lora, eval_strategy=evaluation, bf16=True)
        optimizer = attach(trainer, name, **OPTIONS[name])
        trainer.train(resume_from_checkpoint=resume)
        runs.append([trained(trainer.model), optimizer.state_dict()["state"]])
    assert_close(*runs, **BITWISE)


@pytest.mark.parametrize("name", ["adamw", "AdamWScheduleFree"])
def test_the_best_model_stays_in_place(name, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer, callback, seen = make_trainer(tmp_path, eval_steps=2, **best), transformers.TrainerCallback(), []
    callback.on_train_end = lambda *_, **__: seen.append(trainer.predict(trainer.eval_dataset).metrics["test_loss"])
    trainer.add_callback(callback)
    attach(trainer, name, **OPTIONS[name])
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    trainer.save_model(tmp_path / "final")
    assert_close(saved_weights(tmp_path / "final"), saved_weights(tmp_path / "checkpoint-2"), **BITWISE)
    loss = logged(trainer, "eval_loss")[0]
    assert [trainer.evaluate()["eval_loss"], *seen] == [loss, loss]
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(loss)


@pytest.mark.parametrize("name", ["adamw", "AdamWScheduleFree"])
def test_weights_that_are_loaded_later_are_those_evaluated(name, tmp_path):
    trainer = make_trainer(tmp_path, eval_steps=2)
    attach(trainer, name, **OPTIONS[name])
    trainer.train()
    losses = logged(trainer, "eval_loss")
    trainer.model.load_state_dict({}, strict=False)
    copy.deepcopy(trainer.model).load_state_dict(saved_weights(tmp_path / "checkpoint-2"))
    assert trainer.evaluate()["eval_loss"] == losses[1]
    trainer.model.load_state_dict(saved_weights(tmp_path / "checkpoint-2"))
    assert trainer.evaluate()["eval_loss"] == losses[0]


@pytest.mark.parametrize("again", [False, True], ids=["the default", "attach again"])
def test_a_second_stage_with_another_optimizer_is_as_a_new_trainers(again, tmp_path):
    used, new = (make_trainer(tmp_path, save_strategy="no") for _ in range(2))
    attach(used, ema_decay=0.9, max_grad_norm=5.0)
    used.train()
    new.model.load_state_dict(used.model.state_dict())
    used.optimizer = used.lr_scheduler = None
    for trainer in (used, new) if again else ():
        attach(trainer, "lion")
    with contextlib.nullcontext() if again else pytest.warns(UserWarning, match="goes on without attach"):
        used.train()
    new.train()
    for key in "loss", "grad_norm", "eval_loss":
        assert logged(used, key) == logged(new, key)


def test_a_parameter_that_the_optimizer_lacks_is_named(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.model.lm_head.requires_grad_(False)
    attach(trainer)
    trainer.model.lm_head.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight would not be trained"):
        trainer.train()


def test_predictions_are_the_averages(tmp_path):
    trainer = make_trainer(tmp_path, save_strategy="no")
    attach(trainer, ema_decay=0.9)
    trainer.train()
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == logged(trainer, "eval_loss")[-1]


@pytest.mark.parametrize("clip", [CLIP, 0.0])
def test_it_goes_on_from_the_default_optimizers_checkpoint(clip, tmp_path):
    theirs, ours = (make_trainer(tmp_path, max_grad_norm=clip, eval_strategy="no") for _ in range(2))
    theirs.train()
    attach(ours)
    ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(trained(ours.model), trained(theirs.model), rtol=0, atol=1e-6)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)


def test_a_resumed_run_has_its_own_options_and_our_class_without_attach_finds_the_training_weights(tmp_path):
    first, second, third = (make_trainer(tmp_path, max_grad_norm=clip, eval_strategy="no") for clip in (1.0, 2.0, 0.0))
    attach(first, ema_decay=0.5)
    first.train()
    optimizer = attach(second, ema_decay=0.7)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert {(group["max_grad_norm"], group["ema_decay"]) for group in optimizer.param_groups} == {(2.0, 0.7)}
    third.optimizer_cls_and_kwargs = steepest.AdamW, {}
    third.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(third.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_a_version_without_the_private_hooks_clips_once(tmp_path, monkeypatch):
    ours, theirs = (make_trainer(tmp_path, eval_strategy="no") for _ in range(2))
    args = ours.args
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="may take a norm too"):  # noqa: PT031
        patch.delattr(transformers.Trainer, "_get_grad_norm")
        attach(ours)
    for trainer in ours, theirs:
        trainer.train()
    assert args.max_grad_norm == CLIP
    assert_close(trained(ours.model), trained(theirs.model), rtol=0, atol=1e-6)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)


def test_under_a_loss_scaler_an_overflow_is_logged_and_the_other_norms_are_unscaled(tmp_path):
    ours, theirs = (
        make_trainer(tmp_path, eval_strategy="no", save_strategy="no", optim="adamw_torch") for _ in range(2)
    )
    attach(ours)
    for trainer in ours, theirs:  # Accelerate makes a scaler for a GPU only
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        passes = iter(range(100))
        trainer.model.lm_head.weight.register_hook(lambda grad, n=passes: grad * math.inf if next(n) == 2 else grad)
    theirs.accelerator.unscale_gradients = lambda: theirs.accelerator.scaler.unscale_(theirs.optimizer.optimizer)
    for trainer in ours, theirs:
        trainer.train()
    found, expected = (logged(trainer, "grad_norm") for trainer in (ours, theirs))
    assert [math.isfinite(norms.pop(1)) for norms in (found, expected)] == [False, False]
    assert found == pytest.approx(expected, rel=1e-4)
    assert_close(trained(ours.model), trained(theirs.model), rtol=0, atol=1e-6)


def test_options_go_over_the_trainers_arguments(tmp_path):
    def settings(name, *keys, **options):
        optimizer = attach(make_trainer(tmp_path), name, **options)
        return [tuple(group[key] for key in keys) for group in optimizer.param_groups]

    assert settings("lion", "lr", "weight_decay", lr="1e-4", weight_decay="0.5") == [(1e-4, 0.5), (1e-4, 0)]
    assert settings("ademamix", "betas", "max_grad_norm", max_grad_norm=3) == [((0.8, 0.9, 0.9999), 3)] * 2
    assert settings("adafactor", "eps") == [((None, 1e-3),)] * 2
    found = settings("normuon", "use_muon", "lr", "weight_decay", "eps", lr=0.5)
    assert found == [(True, 0.5, DECAY, 1e-7), (False, LR, DECAY, 1e-7), (False, LR, 0, 1e-7)]
    found = settings("muon", "weight_decay", adamw_weight_decay=0.3)
    assert found == [(DECAY,), (0.3,), (0,)]


def test_roles_with_overrides_split_the_model(tmp_path):
    trainer = make_trainer(tmp_path)
    with pytest.raises(ValueError, match="of another model"):
        attach(trainer, "muon", roles=steepest.roles(copy.deepcopy(trainer.model)))
    roles = steepest.roles(trainer.model, {"*mlp*": {"role": "other"}, "*embed*": {"decay": False}})
    hidden, _, undecayed = attach(trainer, "muon", roles=roles).param_groups
    assert [name.split(".")[-2] for name in hidden["param_names"]] == [f"{x}_proj" for x in "qkvo"]
    assert (undecayed["param_names"][0], undecayed["weight_decay"]) == ("model.embed_tokens.weight", 0)


@pytest.mark.parametrize(
    ("change", "name", "options", "cause"),
    [
        ({"optimizer": object()}, "adamw", {}, "an optimizer already"),
        ({"is_deepspeed_enabled": True}, "adamw", {}, "DeepSpeed"),
        ({"is_fsdp_enabled": True}, "adamw", {}, "FSDP"),
        ({}, "adamv", {}, "did you mean"),
        ({}, "rprop", {}, "no weight decay"),
        ({}, "adamw", {"ema_decay": 2}, "ema_decay must"),
    ],
)
def test_what_it_cannot_serve_is_refused_before_the_trainer_is_changed(change, name, options, cause, tmp_path):
    trainer = make_trainer(tmp_path)
    vars(trainer).update(change)
    before = copy.copy(vars(trainer))
    with pytest.raises(ValueError, match=cause):
        attach(trainer, name, **options)
    assert vars(trainer) == before


def test_muon_as_a_class_names_attach(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.optimizer_cls_and_kwargs = steepest.Muon, {}
    with pytest.raises(ValueError, match=r"integrations\.transformers\.attach"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [("adamw", {}, {"clip_by": "tensor", "ema_decay": 0.9}), ("muon", {"max_grad_norm": 0}, {})],
)
def test_stepping_in_backward_gives_the_ordinary_run_bit_for_bit(tmp_path, name, arguments, options):
    trainers, freed = [make_trainer(tmp_path / str(index), **arguments) for index in range(2)], []
    callback = transformers.TrainerCallback()
    callback.on_pre_optimizer_step = lambda *_, model, **__: freed.append(model.lm_head.weight.grad is None)
    for trainer, in_backward in zip(trainers, (True, False), strict=True):
        trainer.model.bfloat16()
        attach(trainer, name, in_backward=in_backward, **options)
        trainer.add_callback(callback)
        trainer.train()
    assert freed == [True] * STEPS + [False] * STEPS
    assert_close(*[trained(each.model) for each in trainers], **BITWISE)
    assert_close(*[logged(each, "grad_norm") for each in trainers])
    trainers[0].model(ROWS, labels=ROWS).loss.backward()  # after train(), a backward pass steps nothing
    assert_close(*[trained(each.model) for each in trainers], **BITWISE)


def test_stepping_in_backward_refuses_the_trainers_clipping_at_once(tmp_path):
    with pytest.raises(ValueError, match="clip_by='tensor'"):
        attach(trainer := make_trainer(tmp_path), in_backward=True)
    assert trainer.optimizer is None


@pytest.mark.parametrize(("optim", "optim_args"), [("adafactor", None), ("sgd", "momentum=0.9, nesterov=true")])
def test_without_a_name_it_trains_as_the_trainers_optim(optim, optim_args, tmp_path):
    ours, theirs = (make_trainer(tmp_path, optim=optim, optim_args=optim_args, eval_strategy="no") for _ in range(2))
    attach(ours)
    for trainer in ours, theirs:
        trainer.train()
    assert_close(trained(ours.model), trained(theirs.model), rtol=0, atol=1e-5)


def test_the_defaults_suit_a_trainer_that_has_adamw_in_mind(tmp_path):
    def group(*name, arguments=(), **options):
        return attach(make_trainer(tmp_path, **dict(arguments)), *name, **options).param_groups[0]

    assert (group("normuon")["adjust_lr_fn"], group("muon", lr=0.02)["adjust_lr_fn"]) == ("match_rms_adamw", None)
    low = {"learning_rate": 5e-5}
    assert [group("prodigy", arguments=low)["lr"], group("prodigy")["lr"]] == [1, LR]
    assert group("prodigy", arguments=low, lr=1e-3)["lr"] == 1e-3
    assert group("adafactor", relative_step=True)["relative_step"]
    assert group(arguments={"optim": "adamw_8bit"})["state_dtype"] == torch.int8
    assert group("adamw", arguments={"optim": "adamw_8bit"})["state_dtype"] is None
    found = group(arguments={"optim": "ademamix_8bit", "optim_args": "beta3=0.999,t_alpha=7"})
    assert (found["betas"], found["alpha"], found["alpha_warmup"]) == ((0.8, 0.9, 0.999), 5, 7)
    for optim, cause in ("lomo", "optim='lomo'"), ("paged_adamw_8bit", "use AdamW8bit"):
        with pytest.raises(ValueError, match=cause):
            group(arguments={"optim": optim})


def test_with_model_init_each_run_has_a_fresh_optimizer_behind_the_same_object(tmp_path):
    plain, steps = make_trainer(tmp_path), []
    data = {"train_dataset": plain.train_dataset, "eval_dataset": plain.eval_dataset}
    trainer = transformers.Trainer(args=plain.args, model_init=lambda: make_trainer(tmp_path).model, **data)
    for each in plain, trainer:
        roles = steepest.roles(each.model, {"*mlp*": {"role": "other"}})
        optimizer = attach(each, "muon", roles=roles, ema_decay=0.9, grad_dtype="int8")
    optimizer.register_step_post_hook(lambda *_: steps.append(optimizer.last_step.grad_norm.item()))
    plain.train()
    for resume in None, None, str(tmp_path / "checkpoint-2"):
        trainer.train(resume_from_checkpoint=resume)
        assert_close(trained(trainer.model), trained(plain.model), **BITWISE)
        assert trainer.evaluate()["eval_loss"] == logged(plain, "eval_loss")[-1]
    assert steps[:STEPS] == steps[STEPS : 2 * STEPS] == logged(plain, "grad_norm")


def test_a_nan_between_two_logs_shows_in_the_log(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=10, logging_steps=5, eval_strategy="no", save_strategy="no")
    optimizer, weight = attach(trainer, skip_nonfinite=True, track_norms=True), trainer.model.model.norm.weight
    weight.register_hook(lambda grad: grad * math.nan if trainer.state.global_step == 6 else grad)
    trainer.train()
    assert (logged(trainer, "skipped_steps"), logged(trainer, "clipped_steps")) == ([0, 1], [5, 9])
    assert optimizer.last_skip[:2] == (7, "model.norm.weight")
    assert logged(trainer, "weight_norm/model.norm.weight")[-1] == pytest.approx(weight.norm().item())
