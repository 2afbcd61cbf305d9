"""`ops.normal` and `ops.uniform`, and sampling with them."""

import math
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import Optimizer, Rule, Slot, ops
from tests.support import make_params, train


@dataclass(frozen=True)
class Draws(Rule):
    seed: int = 0
    by_rows: bool = False

    def slots(self):
        return {"uniform": Slot(), "coded": Slot()}

    def update(self, param, grad, state, step):
        normal = ops.normal(self.seed)
        normal = normal - ops.mean(normal, -1) if self.by_rows else normal
        return normal, {"uniform": ops.uniform(self.seed), "coded": grad}


def draws(params, steps=1, **options):
    optimizer, found = Optimizer(params, Draws(), **options), []
    for step in range(steps):
        train(optimizer, [step])
        found += [x.detach().clone() for param in params for x in (param, optimizer.state[param].get("uniform", param))]
    return found


def test_the_numbers_have_their_distributions_and_nothing_in_common():
    count = 1 << 18
    found = [*draws(make_params(shapes=[(count,)] * 2), steps=2), *draws(make_params(shapes=[(count,)]), seed=1)]
    normals, uniforms = torch.stack(found[::2]).double(), torch.stack(found[1::2]).double()
    assert uniforms.min() >= 0
    assert uniforms.max() < 1
    for ranks in (*uniforms, *torch.special.ndtr(normals)):  # Kolmogorov's test, at about one in a million
        assert (ranks.sort().values - torch.linspace(0, 1, count)).abs().max() < 2.7 / math.sqrt(count)
    assert normals.var().item() == pytest.approx(1, abs=0.005)
    assert normals.pow(4).mean().item() == pytest.approx(3, abs=0.04)
    series = torch.cat([normals, uniforms, normals.square(), normals.roll(1, 1), normals.roll(256, 1)])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 5 / math.sqrt(count)


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8}, {"by_rows": True}], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_elements_number_depends_on_no_back_end_layout_or_dtype(backend, options):
    shapes = [(9, 8, 3, 21), (5, 7), (3, 1)]
    expected = draws(make_params(dtype=torch.float64, shapes=shapes), backend="torch", **options)
    params = make_params(backend.device, shapes=shapes)
    params[0].data, params[1].data = params[0].contiguous(memory_format=torch.channels_last), params[1].T.contiguous().T
    optimizer = Optimizer(params, Draws(), backend=backend.name, **options)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert_close(params, expected[::2], check_dtype=False, check_device=False)
    assert_close(
        optimizer.state[params[1]]["uniform"].cpu().double(), expected[3].double(), rtol=0, atol=0, check_stride=False
    )


def test_nor_on_the_threads(threads_restored):
    found = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        found.append(draws(make_params(shapes=[(300_001,)])))
    assert_close(*found, rtol=0, atol=0)


def test_langevin_over_sgd_samples_a_gaussian(quick_backend):
    """With the loss k x^2 / 2, the chain's variance is T / k over 1 - lr k / 2."""
    x = torch.zeros(20_000, device=quick_backend.device)
    wrapper = steepest.wrappers.Langevin(temperature=0.5)
    optimizer = steepest.SGD([x], lr=0.05, wrappers=[wrapper], backend=quick_backend.name)
    for _ in range(60):
        x.grad = 2 * (x - 3)
        optimizer.step()
    assert x.mean().item() == pytest.approx(3, abs=0.02)
    assert x.var().item() == pytest.approx(0.25 / (1 - 0.05), rel=0.03)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.gauss(0, 1),
        lambda: np.random.randn(),
        lambda: torch.randn(()).item(),
        lambda: np.random.default_rng().random(),
        lambda: 1 if random.random() < 1e-9 else 0,
    ],
)
def test_pythons_random_numbers_are_refused(draw):
    rule = type("Noisy", (Rule,), {"update": lambda self, param, *_: (param + draw(), {})})
    params = make_params()
    with pytest.raises(TypeError, match=r"ops\.normal"):
        train(Optimizer(params, rule()), [0])
    assert_close(params, make_params(), rtol=0, atol=0)


def test_another_threads_are_not_taken_for_the_rules():
    def draw():
        while not done.wait(0.001):
            random.random()

    rule = type("Slow", (Rule,), {"update": lambda self, param, *_: (param * (2 + done.wait(0.01)), {})})
    params, done, thread = make_params(), threading.Event(), threading.Thread(target=draw)
    thread.start()
    try:
        train(Optimizer(params, rule(), backend="torch"), [0])
    finally:
        done.set()
    assert_close(params, [2 * param for param in make_params()])
