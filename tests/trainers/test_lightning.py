"""`SteepestCallback`, against a plain loop."""

import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import steepest
from steepest.integrations.lightning import SteepestCallback
from tests.support import BITWISE
from tests.trainers.support import SETTINGS, batches, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
OPTIMIZERS = {"adamw": {"ema_decay": 0.9}, "schedule_free_adamw": {}}
every_average = pytest.mark.parametrize("name", OPTIMIZERS)
DATA = torch.utils.data.DataLoader(batches(4), batch_size=None)


class Lit(lightning.LightningModule):
    def __init__(self, name, seed=0):
        super().__init__()
        self.model, self.name, self.seen = make_model(seed), name, []

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch, batch_idx):
        if not batch_idx:
            self.seen.append(self.model[0].weight.detach().clone())

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return steepest.create(self.name, self.parameters(), **SETTINGS, **OPTIMIZERS[self.name])


def make_trainer(folder, *callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    callbacks = [*callbacks, pickle.loads(pickle.dumps(SteepestCallback()))]
    settings = {"accelerator": "cpu", "max_epochs": 2, "default_root_dir": folder, "callbacks": callbacks}
    return lightning.Trainer(**quiet | settings | arguments)


def plain_loop(name):
    """The first layer's average after each epoch, and its last training weights."""
    optimizer, averages = (module := Lit(name)).configure_optimizers(), []
    for _ in range(2):
        for batch in DATA:
            optimizer.zero_grad()
            module.training_step(batch).backward()
            optimizer.step()
        getattr(optimizer, "eval", int)()
        shown = optimizer.ema_state_dict(module) if name == "adamw" else module.state_dict()
        averages.append(shown["model.0.weight"].clone())
        getattr(optimizer, "train", int)()
    return averages, module.model[0].weight


@every_average
@pytest.mark.parametrize("weights_only", [False, True])
def test_it_validates_tests_predicts_and_saves_with_the_average(name, weights_only, tmp_path):
    averages, weights = plain_loop(name)
    trainer, module = (
        make_trainer(tmp_path, saver := ModelCheckpoint(tmp_path, save_weights_only=weights_only)),
        Lit(name),
    )
    trainer.fit(module, DATA, DATA)
    trainer.test(module, DATA, verbose=False)
    trainer.predict(module, DATA)
    trainer.save_checkpoint(tmp_path / "later.ckpt", weights_only=weights_only)
    saved = [
        torch.load(path)["state_dict"]["model.0.weight"] for path in (saver.best_model_path, tmp_path / "later.ckpt")
    ]
    assert_close(module.seen + saved, averages + averages[-1:] * 4, **BITWISE)
    assert_close(module.model[0].weight, weights, **BITWISE)
    assert not torch.equal(weights, averages[-1])


@every_average
def test_a_resumed_run_is_identical_and_a_loaded_checkpoint_is_tested_as_it_is(name, tmp_path):
    averages, weights = plain_loop(name)
    make_trainer(tmp_path, saver := ModelCheckpoint(tmp_path), max_epochs=1).fit(Lit(name), DATA, DATA)
    (trainer := make_trainer(tmp_path)).fit(module := Lit(name, seed=1), DATA, DATA, ckpt_path=saver.best_model_path)
    assert_close([module.seen[-1], module.model[0].weight], [averages[-1], weights], **BITWISE)
    trainer.test(module, DATA, ckpt_path=saver.best_model_path, verbose=False)
    assert_close(module.seen[-1], averages[0], **BITWISE)


def test_an_error_in_validation_leaves_the_training_weights(tmp_path):
    module = Lit("adamw")
    module.validation_step = lambda *_: torch.tensor(1 / (1 - module.current_epoch))
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path).fit(module, DATA, DATA)
    assert_close(module.model[0].weight, plain_loop("adamw")[1], **BITWISE)


def test_without_one_of_our_optimizers_it_raises(tmp_path):
    module = Lit("adamw")
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters())
    with pytest.raises(ValueError, match="no steepest optimizer"):
        make_trainer(tmp_path).fit(module, DATA)


def test_the_metrics_are_logged_at_the_trainers_pace(tmp_path):
    module, logger, logs = Lit("adamw"), lightning.pytorch.loggers.CSVLogger(tmp_path), {}
    module.configure_optimizers = lambda: steepest.AdamW(module, max_grad_norm=1e-3, track_norms=True)
    logger.log_metrics = lambda metrics, step: logs.update({step: metrics})
    make_trainer(tmp_path, logger=logger, log_every_n_steps=4).fit(module, DATA)
    assert {step: each["clipped_steps"] for step, each in logs.items()} == {3: 4, 7: 8}
    assert logs[7]["weight_norm/model.0.weight"] == pytest.approx(module.model[0].weight.norm().item())
