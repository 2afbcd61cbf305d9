import pytest
import torch

from examples import gan


def test_the_measure_knows_the_ring_and_a_collapsed_one():
    ring = gan.sample_ring(20_000)
    assert gan.measure(ring) == pytest.approx((8, 0.989, 0.0487), rel=0.02)  # a 2-D normal, cut at 3 sigma
    assert gan.measure(ring[ring[:, 0] > 1]).modes == 3


@pytest.mark.slow
@pytest.mark.usefixtures("one_thread")
def test_a_short_run_learns_the_ring(tmp_path):
    quality = gan.main(["--steps", "1500", "--plot", str(tmp_path / "plot.png")])
    assert quality.modes >= 6
    assert quality.close > 0.3  # samples spread evenly along the circle would have 0.19
    assert (tmp_path / "plot.png").stat().st_size


def test_the_example_runs_to_its_plot(tmp_path):
    gan.main(["--steps", "5", "--plot", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.usefixtures("one_thread")
def test_torchs_optimizers_run_the_same_loop(monkeypatch):
    samples = []
    monkeypatch.setattr(gan, "plot", lambda points, path: samples.append(points))
    for flags in ([], ["--torch"]):
        gan.main(["--steps", "10", *flags])
    torch.testing.assert_close(*samples, atol=1e-4, rtol=0)


@pytest.fixture
def one_thread():
    """The networks are too small to gain from more, and threads that wait for a busy core are very slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
