"""Every function of `ops`, inside a step on each back end, against NumPy in float64."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from steepest import Optimizer, Rule, Slot, ops


def condition(x, y):
    return (x > 0) & (y <= 1) | (x == y)


def comparisons(x, y):
    return 1 * (x < y) + 2 * (x <= y) + 4 * (x > y) + 8 * (x >= y) + 16 * (x == y) + 32 * (x != y)


# Name: the formula in `ops`, and in NumPy.
FORMULAS = {
    "sign": (lambda x, y: ops.sign(x), lambda x, y: np.sign(np.where(np.isnan(x), 0, x))),
    "abs": (lambda x, y: ops.abs(x), lambda x, y: np.abs(x)),
    "sqrt": (lambda x, y: ops.sqrt(x), lambda x, y: np.sqrt(x)),
    "rsqrt": (lambda x, y: ops.rsqrt(x), lambda x, y: 1 / np.sqrt(x)),
    "exp": (lambda x, y: ops.exp(x), lambda x, y: np.exp(x)),
    "log": (lambda x, y: ops.log(x), lambda x, y: np.log(x)),
    "tanh": (lambda x, y: ops.tanh(x), lambda x, y: np.tanh(x)),
    "floor": (lambda x, y: ops.floor(x), lambda x, y: np.floor(x)),
    "cos": (lambda x, y: ops.cos(x), lambda x, y: np.cos(x)),
    "sin": (lambda x, y: ops.sin(x), lambda x, y: np.sin(x)),
    "remainder": (lambda x, y: x % y, np.remainder),
    "quotient": (lambda x, y: x // y, np.floor_divide),
    "reflected": (lambda x, y: 7 // x + 7 % y, lambda x, y: 7 // x + 7 % y),
    "atan2": (ops.atan2, np.arctan2),
    "pow": (ops.pow, np.power),
    "cube": (lambda x, y: x**3, lambda x, y: x**3),
    "fifth_power": (lambda x, y: x**5, lambda x, y: x**5),
    "power_of_two": (lambda x, y: 2**x, lambda x, y: 2**x),
    "minimum": (ops.minimum, np.minimum),
    "maximum": (ops.maximum, np.maximum),
    "clamp": (lambda x, y: ops.clamp(x, -1, y), lambda x, y: np.minimum(np.maximum(x, -1), y)),
    "lerp": (lambda x, y: ops.lerp(x, y, 0.25), lambda x, y: x + 0.25 * (y - x)),
    "lerp_far": (lambda x, y: ops.lerp(x, y, 0.75), lambda x, y: y - 0.25 * (y - x)),
    "where": (lambda x, y: ops.where(condition(x, y), x, 2), lambda x, y: np.where(condition(x, y), x, 2)),
    "not": (lambda x, y: ops.where(~(x > 0), x, 2), lambda x, y: np.where(x > 0, 2, x)),
    "comparisons": (comparisons, comparisons),
}
SPECIAL = [math.nan, *(sign * size for size in (0.0, 0.5, 1.0, 2.0, 3.0, math.inf) for sign in (1, -1))]
PAIRS = list(itertools.product(SPECIAL, repeat=2))


@dataclass(frozen=True)
class Everything(Rule):
    """Keeps each formula's value in a slot: of the parameter and gradient, or of two fields."""

    x: float = 0.0
    y: float = 0.0
    scalar: bool = False

    def slots(self):
        return {name: Slot(scalar=self.scalar) for name in FORMULAS}

    def update(self, param, grad, state, step):
        arguments = (self.x, self.y) if self.scalar else (param, grad)
        return param, {name: formula(*arguments) for name, (formula, _) in FORMULAS.items()}


def assert_right(results, x, y, dtype):
    tolerance = 4 * torch.finfo(dtype).eps
    for name, (_, reference) in FORMULAS.items():
        with np.errstate(all="ignore"):
            expected = torch.tensor(reference(x, y)).to(dtype).numpy()
            # A power is exp(y log x), which multiplies the logarithm's error.
            slack = 1 + np.nan_to_num(np.abs(np.log(np.abs(expected))), posinf=0) if "pow" in name else 1
        actual = np.asarray(results[name])
        right = np.isclose(actual, expected, tolerance * slack, torch.finfo(dtype).tiny, equal_nan=True)
        assert right.all(), f"{name}: {np.stack([x, y, actual, expected], 1)[~right][:5]}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes in NumPy
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_on_elements(backend, dtype):
    wide = torch.logspace(-30, 30, 100), torch.full((100,), 0.75)
    small = torch.logspace(-8, 0, 100), torch.logspace(-9, 1, 100)
    dense = torch.linspace(-88, 88, 200), torch.linspace(-8, 8, 200).round()
    close = torch.linspace(-3, 3, 200), torch.linspace(-3, 3, 200).abs().roll(40) * torch.linspace(-3, 3, 200).sign()
    x, y = torch.cat([torch.tensor(PAIRS).T, *map(torch.stack, (wide, small, dense, close))], 1).to(dtype)
    param = x.to(backend.device, copy=True)
    param.grad = y.to(backend.device)
    optimizer = Optimizer([param], Everything(), backend=backend.name)
    optimizer.step()
    results = {name: value.cpu() for name, value in optimizer.state[param].items()}
    assert_right(results, x.double().numpy(), y.double().numpy(), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_on_fields_in_float64(backend):
    pairs = [(0.3, 1.7), (-2.0, 3.0), (-2.0, 0.5), (0.0, 0.0), (-0.0, -1.0), (math.inf, -2.0), (math.nan, 1.0)]
    params = [torch.zeros(1, device=backend.device) for _ in pairs]
    groups = [{"params": [param], "x": x, "y": y} for param, (x, y) in zip(params, pairs, strict=True)]
    optimizer = Optimizer(groups, Everything(scalar=True), backend=backend.name)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    results = {name: [float(optimizer.state[param][name]) for param in params] for name in FORMULAS}
    assert_right(results, *np.array(pairs).T, torch.float64)


def test_plain_numbers_give_plain_numbers():
    results = {name: [formula(0.3, 1.7)] for name, (formula, _) in FORMULAS.items()}
    assert all(type(value) in (int, float) for (value,) in results.values())
    assert_right(results, np.array([0.3]), np.array([1.7]), torch.float64)


def test_lerp_is_exact_at_both_ends():
    start, end = torch.tensor([1e8, 1.0]), torch.tensor([1.0, 1e8])
    assert torch.equal(ops.lerp(start, end, 0), start)
    assert torch.equal(ops.lerp(start, end, 1), end)


@pytest.mark.parametrize("formula", [ops.sqrt, lambda x: ops.atan2(x, x), lambda x: ops.pow(x, 0.5)])
def test_derivatives_at_zero_are_zero(formula):
    derivative = torch.func.grad(formula)
    assert derivative(torch.zeros(())) == 0
    assert torch.func.grad(derivative)(torch.zeros(())) == 0
