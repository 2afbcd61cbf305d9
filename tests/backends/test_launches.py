"""The host's side of a GPU step: Triton's real, compiled launcher, against a stand-in for the CUDA driver."""

import concurrent.futures
import multiprocessing
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.backends import stand_in
from tests.support import BACKENDS

pytestmark = pytest.mark.skipif(len(BACKENDS) < 3 or not shutil.which("cc"), reason="needs Triton and a C compiler")


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    import triton

    folder, headers = tmp_path_factory.mktemp("driver"), Path(triton.__file__).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("driver.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    variables = dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(folder))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, variables, TRITON_INTERPRET="0"):
            pool.submit(int).result(timeout=120)
        yield pool


@pytest.mark.parametrize(
    "check",
    [
        stand_in.clipped_step,
        stand_in.many_tensors,
        stand_in.long_columns,
        stand_in.compact_steps,
        stand_in.captured_step,
    ],
    ids=lambda check: check.__name__,
)
def test_the_grids_the_arguments_and_the_number_of_launches(process, check):
    process.submit(check).result(timeout=300)
