"""Fixtures that run one test on every back end."""

import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.support import BACKENDS, COMPILED, Backend

os.environ.setdefault("STEEPEST_COMPILED_SCAN", "1")  # these tests are how a version of torch earns its trust
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_in_interpreter") and "triton-cpu" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Each full collection would else walk the million objects that the imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=str, scope="session")
def backend(request) -> Backend:
    """Each back end, with the device for its tensors."""
    return request.param


@pytest.fixture(params=COMPILED, ids=str, scope="session")
def quick_backend(request) -> Backend:
    """For a test of every rule. In Triton's interpreter, the agreement tests hold each rule to these back ends."""
    return request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "torch"], ids=str, scope="session")
def kernel(request) -> Backend:
    """Each back end that compiles kernels."""
    return request.param


@pytest.fixture
def float64_default():
    """Without it torch's classes keep some scalars in float32."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
