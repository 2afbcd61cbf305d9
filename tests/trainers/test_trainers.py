"""Under each trainer, as the real package: the weights of torch's class, and a resume that changes nothing.

They share a file because they share their slow imports.
"""

import copy
import math

import lightning
import pytest
import stable_baselines3
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import ExponentialLR

import steepest
from tests.trainers.support import CLIP, SETTINGS, assert_weights_close, batches, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
EVERY_OPTION = {"max_grad_norm": CLIP, "ema_decay": 0.5, "state_dtype": torch.int8}


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)


def hugging_face(folder, cls, way, resume=None, clip=CLIP, bf16=False, **options):
    torch.manual_seed(resume is not None)
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    rows = torch.randint(300, (24, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=clip,
        weight_decay=0.1,
        bf16=bf16,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    options = SETTINGS | options
    given = (cls(model.parameters(), **options), None) if way == "optimizers" else (cls, options)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, **{way: given})
    trainer.train(resume_from_checkpoint=resume)
    assert type(trainer.optimizer.optimizer) is cls
    return model, trainer.optimizer


@pytest.mark.parametrize("way", ["optimizers", "optimizer_cls_and_kwargs"])
class TestHuggingFace:
    def test_matches_torch_with_either_clipping(self, way, tmp_path):
        theirs, _ = hugging_face(tmp_path, torch.optim.AdamW, way)
        assert_weights_close(hugging_face(tmp_path, steepest.AdamW, way)[0], theirs)
        assert_weights_close(hugging_face(tmp_path, steepest.AdamW, way, clip=0, max_grad_norm=CLIP)[0], theirs)

    def test_matches_torch_in_mixed_precision(self, way, tmp_path):
        ours, theirs = (hugging_face(tmp_path, cls, way, bf16=True)[0] for cls in (steepest.AdamW, torch.optim.AdamW))
        assert_weights_close(ours, theirs, atol=1e-4)

    def test_resumes(self, way, tmp_path):
        unbroken = hugging_face(tmp_path, steepest.AdamW, way, clip=0, **EVERY_OPTION)
        resumed = hugging_face(tmp_path, steepest.AdamW, way, str(tmp_path / "checkpoint-2"), clip=0, **EVERY_OPTION)
        assert_weights_close(resumed[0], unbroken[0], atol=0)
        assert_same_state(resumed[1], unbroken[1])

    def test_resumes_a_run_of_torchs_class(self, way, tmp_path):
        theirs, _ = hugging_face(tmp_path, torch.optim.AdamW, way)
        assert_weights_close(hugging_face(tmp_path, steepest.AdamW, way, str(tmp_path / "checkpoint-2"))[0], theirs)


def overflow_once(model, when):
    """Give the first weight an infinite gradient in the backward pass number `when`."""
    passes = iter(range(1000))
    model[0].weight.register_hook(lambda grad: grad * math.inf if next(passes) == when else grad)


class Accelerated:
    def __init__(self, cls, precision="no", seed=0, **options):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
        if precision == "fp16":  # Accelerate makes these for a GPU only
            self.accelerator.scaler, self.accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=256.0), True
        model = make_model(seed)
        optimizer = cls(model.parameters(), **SETTINGS | options)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, optimizer, ExponentialLR(optimizer, 0.8)
        )
        self.clips, self.skipped = "max_grad_norm" not in options, []

    def train(self, data):
        for batch in data:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(loss_of(self.model, batch))
                if self.accelerator.sync_gradients and self.clips:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), CLIP)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                if self.accelerator.sync_gradients:
                    self.skipped.append(self.optimizer.step_was_skipped)
        return self


class TestAccelerate:
    @pytest.mark.parametrize("options", [{}, {"max_grad_norm": CLIP}], ids=["its clipping", "ours"])
    @pytest.mark.parametrize(("precision", "atol"), [("no", 1e-6), ("bf16", 1e-4)])
    def test_matches_torch(self, precision, atol, options):
        ours = Accelerated(steepest.AdamW, precision, **options).train(batches())
        assert_weights_close(ours.model, Accelerated(torch.optim.AdamW, precision).train(batches()).model, atol)

    @pytest.mark.parametrize("options", [{}, {"max_grad_norm": CLIP}], ids=["its clipping", "ours"])
    def test_an_overflow_in_float16_is_reported_and_holds_the_schedule(self, options):
        runs = Accelerated(steepest.AdamW, "fp16", **options), Accelerated(torch.optim.AdamW, "fp16")
        for run in runs:
            overflow_once(run.model, 2)
            assert run.train(batches()).skipped == [False, True, False, False]
        assert_weights_close(runs[0].model, runs[1].model, atol=1e-4)
        assert runs[0].optimizer.optimizer.lr == pytest.approx(0.01 * 0.8**3)

    def test_a_step_that_unscales_by_itself_reports_its_own_skip(self):
        ours = Accelerated(steepest.AdamW, "fp16", max_grad_norm=CLIP, fused=True)
        overflow_once(ours.model, 2)
        assert not ours.train(batches()[:2]).optimizer.optimizer.last_step.skipped
        before = copy.deepcopy(ours.model.state_dict())
        assert ours.train(batches()[2:4]).optimizer.optimizer.last_step.skipped
        torch.testing.assert_close(ours.model.state_dict(), before, rtol=0, atol=0)

    def test_resumes(self, tmp_path):
        unbroken = Accelerated(steepest.AdamW, **EVERY_OPTION).train(batches()[:4])
        unbroken.accelerator.save_state(tmp_path)
        unbroken.train(batches()[4:])
        resumed = Accelerated(steepest.AdamW, seed=1, **EVERY_OPTION)
        resumed.accelerator.load_state(tmp_path)
        assert_weights_close(resumed.train(batches()[4:]).model, unbroken.model, atol=0)
        assert_same_state(resumed.optimizer, unbroken.optimizer)


class Lit(lightning.LightningModule):
    def __init__(self, cls, seed=0, **options):
        super().__init__()
        self.model, self.cls, self.options = make_model(seed), cls, SETTINGS | options

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def configure_optimizers(self):
        self.optimizer = self.cls(self.parameters(), **self.options)
        scheduler = {"scheduler": ExponentialLR(self.optimizer, 0.8), "interval": "step"}
        return {"optimizer": self.optimizer, "lr_scheduler": scheduler}

    def fit(self, folder=None, resume=None, precision="32-true", **arguments):
        if precision == "16-mixed":  # asked for by name on a CPU, Lightning would use bfloat16
            arguments["plugins"] = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        else:
            arguments["precision"] = precision
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=folder is not None,
            callbacks=folder and ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            **arguments,
        )
        trainer.fit(self, torch.utils.data.DataLoader(batches(4), batch_size=None), ckpt_path=resume)
        return self


class TestLightning:
    @pytest.mark.parametrize(("precision", "atol"), [("32-true", 1e-6), ("bf16-mixed", 1e-4), ("16-mixed", 1e-4)])
    def test_matches_torch_with_either_clipping(self, precision, atol):
        runs = Lit(torch.optim.AdamW), Lit(steepest.AdamW), Lit(steepest.AdamW, max_grad_norm=CLIP)
        for run, clip in zip(runs, (CLIP, CLIP, None), strict=True):
            if precision == "16-mixed":
                overflow_once(run.model, 2)
            assert_weights_close(run.fit(precision=precision, gradient_clip_val=clip), runs[0], atol)
            assert run.optimizer.state[run.model[0].weight]["step"] == 4 - (precision == "16-mixed")

    def test_a_step_that_unscales_by_itself_matches_torch(self):
        ours, theirs = Lit(steepest.AdamW, max_grad_norm=CLIP, fused=True), Lit(torch.optim.AdamW)
        for run, clip in ((ours, None), (theirs, CLIP)):
            overflow_once(run.model, 2)
            run.fit(precision="16-mixed", gradient_clip_val=clip)
        assert_weights_close(ours, theirs, atol=1e-4)

    def test_resumes(self, tmp_path):
        unbroken = Lit(steepest.AdamW, **EVERY_OPTION).fit(tmp_path)
        resumed = Lit(steepest.AdamW, seed=1, **EVERY_OPTION).fit(resume=tmp_path / "epoch=0.ckpt")
        assert_weights_close(resumed, unbroken, atol=0)
        assert_same_state(resumed.optimizer, unbroken.optimizer)

    def test_the_wrapper_agrees_with_the_optimizer_also_after_a_resume(self, tmp_path):
        seen = []

        class Reader(Lit):
            def on_train_batch_end(self, _outputs, _batch, index):
                if index % 2:
                    wrapper = self.optimizers()
                    assert wrapper is not self.optimizer
                    assert wrapper.lr == self.optimizer.lr
                    assert wrapper.last_step.grad_norm == self.optimizer.last_step.grad_norm > 0
                    seen.append(wrapper.lr)

        Reader(steepest.AdamW, max_grad_norm=CLIP).fit(tmp_path)
        Reader(steepest.AdamW, max_grad_norm=CLIP).fit(resume=tmp_path / "epoch=0.ckpt")
        assert len(set(seen[:4])) > 2
        assert seen[4:] == seen[2:4]


def agent(cls, **options):
    policy = {"optimizer_class": cls, "optimizer_kwargs": {"eps": 1e-5} | options, "net_arch": [8]}
    settings = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "learning_rate": 0.01, "seed": 0, "device": "cpu"}
    clip = math.inf if "max_grad_norm" in options else 0.5
    return stable_baselines3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=policy, max_grad_norm=clip, **settings)


class TestStableBaselines:
    @pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}], ids=["its clipping", "ours"])
    def test_matches_torch(self, options):
        ours = agent(steepest.Adam, **options).learn(64)
        assert type(ours.policy.optimizer) is steepest.Adam
        assert_weights_close(ours.policy, agent(torch.optim.Adam).learn(64).policy, atol=1e-5)

    def test_resumes(self, tmp_path):
        unbroken = agent(steepest.Adam, ema_decay=0.5, state_dtype=torch.bfloat16).learn(32)
        unbroken.save(tmp_path / "agent")
        resumed = stable_baselines3.PPO.load(tmp_path / "agent", agent(torch.optim.Adam).env, device="cpu")
        for run in (unbroken, resumed):
            run.set_random_seed(1)  # the checkpoint holds neither the generators nor the episode
            run.learn(32)
        assert_weights_close(resumed.policy, unbroken.policy, atol=0)
        assert_same_state(resumed.policy.optimizer, unbroken.policy.optimizer)


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiling_gives_the_eager_result(compiled):
    def train(compiled):
        model = make_model()
        model = torch.compile(model, backend="aot_eager") if compiled == "model" else model
        optimizer = steepest.AdamW(model, **SETTINGS | EVERY_OPTION)
        scheduler = ExponentialLR(optimizer, 0.8)
        step = torch.compile(optimizer.step, backend="aot_eager") if compiled == "step" else optimizer.step
        for batch in batches():
            loss_of(model, batch).backward()
            step()
            scheduler.step()
            optimizer.zero_grad()
        assert "llvm: 4 tensors" in optimizer.explain()
        return model

    assert_weights_close(train(compiled), train(None), atol=0 if compiled == "step" else 1e-6)
