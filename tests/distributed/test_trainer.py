"""`attach` under FSDP2, on real ranks. Accelerate offers that only on accelerators, but its code runs over gloo."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
from torch.testing import assert_close

from steepest.integrations.transformers import attach
from tests.distributed.pool import run
from tests.distributed.support import whole
from tests.support import BITWISE
from tests.trainers.test_attach import STEPS, make_trainer, saved_weights, trained

WIDE = {"hidden_size": 64, "intermediate_size": 72}  # for quantized state
MUON = {"name": "muon", "state_dtype": "int8", "ema_decay": 0.9}


def sharded_trainer(folder, kind, **arguments):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    rank, size = dist.get_rank(), dist.get_world_size()
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1"} | {key: str(x) for key, x in places.items()}):
        trainer = make_trainer(
            folder, sizes=WIDE, per_device_train_batch_size=4 // size, learning_rate=2e-3, **arguments
        )
    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind, **wrapping)
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin, trainer.is_fsdp_enabled = plugin, True
    return trainer


def train(folder, kind, options, resume=None, **arguments):
    """Leaves the training weights and the average in the folder. Without `options` it has the trainer's own AdamW."""
    trainer = sharded_trainer(folder, kind, **arguments)
    optimizer = None if options is None else attach(trainer, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(folder / "final")
    names, found = [name for name, _ in trainer.model.named_parameters()], []
    for module in trainer.model.modules():
        getattr(module, "reshard", int)()
    found.append(dict(zip(names, whole(trainer.model.parameters()), strict=True)))
    if options and ("ema_decay" in options or "free" in options.get("name", "")):
        with optimizer._averages_shown():
            found.append(dict(zip(names, whole(trainer.model.parameters()), strict=True)))
    if dist.get_rank() == 0:
        torch.save(found, folder / "found.pt")


def found(folder):
    return torch.load(folder / "found.pt")


@pytest.mark.parametrize("kind", [pytest.param("FULL_STATE_DICT", marks=pytest.mark.slow), "SHARDED_STATE_DICT"])
def test_a_run_resumes_on_any_number_of_ranks_and_saves_the_average(kind, tmp_path):
    run(2, train, unbroken := tmp_path / "unbroken", kind, MUON)
    weights, average = found(unbroken)
    assert max((weights[name] - average[name]).abs().max() for name in weights) > 1e-5
    if kind == "FULL_STATE_DICT":
        last = unbroken / f"checkpoint-{STEPS}"
        for saved in (
            saved_weights(unbroken / "final"),
            saved_weights(last),
            torch.load(last / "pytorch_model_fsdp.bin"),
        ):
            assert_close(saved, average, **BITWISE)
    start = trained(make_trainer(tmp_path, sizes=WIDE).model)
    for size, share in (2, 0), (1, 0.12):  # of the way. Muon scales up the new rounding in its weakest directions
        run(size, train, again := tmp_path / str(size), kind, MUON, unbroken / "checkpoint-2")
        for resumed, expected in zip(found(again), (weights, average), strict=True):
            for name, first in start.items():
                assert (resumed[name] - expected[name]).norm() <= share * (expected[name] - first).norm(), name


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_it_goes_on_from_the_trainers_own_adamw(kind, tmp_path):
    run(2, train, theirs := tmp_path / "theirs", kind, None)
    run(2, train, tmp_path, kind, {"state_dtype": "int8", "ema_decay": 0.9}, theirs / "checkpoint-2")
    assert_close(found(tmp_path)[0], found(theirs)[0], rtol=0, atol=1e-4)


def test_stepping_in_backward_with_8_bit_gradients_and_schedule_free(tmp_path):
    options = {"name": "schedule_free_adamw", "grad_dtype": "int8", "clip_by": "tensor"}
    run(2, train, plain := tmp_path / "plain", "FULL_STATE_DICT", options)
    run(2, train, tmp_path, "FULL_STATE_DICT", options | {"in_backward": True}, plain / "checkpoint-2")
    assert_close(found(tmp_path), found(plain), **BITWISE)
    assert_close(saved_weights(tmp_path / "final"), found(plain)[1], **BITWISE)
