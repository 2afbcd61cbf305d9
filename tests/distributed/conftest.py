import pytest

from tests.distributed import pool


@pytest.fixture(autouse=True, scope="session")
def _end_the_ranks():
    yield
    pool.close()
