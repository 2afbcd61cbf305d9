"""examples/fsdp.py, started by torchrun and then resumed."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.distributed.pool import LOOPBACK, TIMEOUT, run
from tests.distributed.support import assert_whole_close

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fsdp.py")
SMALL = ["--width", "16", "--depth", "1", "--batch", "6"]


def resume_and_compare(folder, steps, atol):
    example = runpy.run_path(EXAMPLE)

    def train(name):
        args = example["parse"]([*SMALL, "--steps", str(steps), "--checkpoints", str(folder / name)])
        return example["train"](args, torch.device("cpu")).parameters()

    assert_whole_close(train("run"), train(f"unbroken-{steps}"), atol)


def test_it_trains_saves_and_resumes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launcher, EXAMPLE, *SMALL, "--steps=2", f"--checkpoints={tmp_path / 'run'}"]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=2 * TIMEOUT)
        finally:
            process.terminate()  # torchrun then ends its ranks
    assert process.returncode == 0
    assert "step 2: loss" in output
    assert "shards" in output
    assert "not fused" not in output
    assert (tmp_path / "run" / "step-2" / ".metadata").exists()
    run(2, resume_and_compare, tmp_path, 4, 0)
    run(3, resume_and_compare, tmp_path, 6, 1e-5)
