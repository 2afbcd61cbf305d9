"""Our classes as Hydra and Lightning's command line build them."""

import subprocess
import sys

import hydra
import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import steepest
from tests.support import through_file
from tests.table import TABLE
from tests.trainers.support import batches, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
YAML = "{lr: 1e-3, betas: [0.8, 0.9], state_dtype: bfloat16, max_grad_norm: 1, ema_decay: 0.9, ema_warmup: true}"
MEANT = {"lr": 1e-3, "betas": (0.8, 0.9), "state_dtype": torch.bfloat16, "max_grad_norm": 1, "ema_warmup": True}


@pytest.mark.parametrize("partial", [False, True])
def test_hydra(partial):
    config, model = OmegaConf.merge(OmegaConf.create(YAML), {"_target_": "steepest.AdamW"}), make_model()
    if partial:
        optimizer = hydra.utils.instantiate(config, _partial_=True)(params=model.parameters())
    else:
        optimizer = hydra.utils.instantiate(config, model)
    loss_of(model, batches()[0]).backward()
    optimizer.step()
    saved = through_file(optimizer.state_dict())
    assert saved["param_groups"][0].items() >= MEANT.items()
    assert saved["state"][0]["exp_avg"].dtype == torch.bfloat16


def test_hydra_with_a_rule():
    config = OmegaConf.create(
        {"_target_": "steepest.Optimizer", "rule": {"_target_": "steepest.rules.Lion"}, "lr": 0.5}
    )
    assert hydra.utils.instantiate(config, make_model()).lr == 0.5


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(batches(2), batch_size=None)


def fit_by_command_line(*flags):
    quiet = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
    cli = LightningCLI(Regression, args=["fit", *flags], trainer_defaults=quiet, save_config_callback=None)
    (optimizer,) = cli.trainer.optimizers
    return optimizer


@pytest.mark.parametrize("way", ["flags", "file"])
def test_lightnings_command_line(way, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fit.py"])
    (tmp_path / "run.yaml").write_text(f"optimizer: {{class_path: steepest.AdamW, init_args: {YAML}}}")
    flags = ["--optimizer=steepest.AdamW", *(f"--optimizer.{key}={x}" for key, x in OmegaConf.create(YAML).items())]
    optimizer = fit_by_command_line(*(flags if way == "flags" else ["--config", str(tmp_path / "run.yaml")]))
    assert type(optimizer) is steepest.AdamW
    assert optimizer.param_groups[0].items() >= MEANT.items()
    assert {state["step"].item() for state in optimizer.state.values()} == {2}


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.vectors])
def test_it_can_build_every_class_that_takes_plain_parameters(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fit.py"])
    flags = f"--optimizer=steepest.{name}", "--optimizer.lr=1e-3", "--optimizer.backend=torch"
    assert type(fit_by_command_line(*flags)) is getattr(steepest, name)


def test_importing_steepest_imports_no_trainer():
    names = "transformers", "timm", "trl", "hydra", "lightning", "accelerate", "llvmlite"
    code = f"import sys, steepest; print([name for name in {names} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
