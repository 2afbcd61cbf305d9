"""Compact state is safe and small without a word from the user."""

from dataclasses import dataclass

import pytest
import torch

import steepest
from steepest import Slot, ops
from tests.compact import assert_identical, snapshot
from tests.support import BACKENDS, make_params, set_grads, through_file, train
from tests.table import TABLE

SHAPES = [(64, 64), (4, 4)]


def state_bytes(optimizer):
    return [sum(value.nbytes for value in state.values()) for state in optimizer.state.values()]


@pytest.mark.parametrize("name", TABLE)
def test_fewer_bits_never_take_more_bytes(name):
    found = {}
    for state_dtype in None, torch.bfloat16, torch.int8, torch.int4:
        params = make_params(dtype=torch.bfloat16, shapes=SHAPES)
        train(optimizer := getattr(steepest, name)(params, state_dtype=state_dtype, backend="torch"), [0])
        found[state_dtype] = state_bytes(optimizer)
    for sizes in zip(*found.values(), strict=True):
        assert list(sizes) == sorted(sizes, reverse=True)


@pytest.mark.parametrize("name", ["Muon", "NorMuon", "SOAP"])
def test_a_momentum_that_is_mixed_keeps_8_bits(name, backend):
    (param,) = make_params(backend.device, shapes=SHAPES[:1])
    train(optimizer := getattr(steepest, name)([param], state_dtype=torch.int4, backend=backend.name), [0])
    assert optimizer.state[param]["exp_avg_codes" if name == "SOAP" else "momentum_buffer_codes"].dtype == torch.int8


@ops.whole
def divided(m, v):
    return m / (v.sqrt() + 1e-8)


FORMULAS = {  # what the second slot holds; its new value; and the direction
    "Adam": ("squared", lambda g, m, v: 0.99 * v + 0.01 * g * g, lambda m, v: m / (ops.sqrt(v) + 1e-8)),
    "a lerp and rsqrt": ("squared", lambda g, m, v: ops.lerp(v, g * g, 0.01), lambda m, v: m * ops.rsqrt(v + 1e-16)),
    "AdaBelief": ("squared", lambda g, m, v: ops.lerp(v, (g - m) ** 2, 0.01), lambda m, v: m / (v**0.5 + 1e-8)),
    "Padam": ("squared", lambda g, m, v: ops.lerp(v, g * g, 0.01), lambda m, v: m * (v + 1e-16) ** -0.25),
    "atan2": ("squared", lambda g, m, v: ops.lerp(v, g * g, 0.01), lambda m, v: ops.atan2(m, ops.sqrt(v))),
    "Adamax": ("positive", lambda g, m, v: ops.maximum(0.99 * v, abs(g) + 1e-8), lambda m, v: m / v),
    "a mean size": ("positive", lambda g, m, v: ops.lerp(v, abs(g), 0.01), lambda m, v: m / (v + 1e-8)),
    "a signed divisor": ("exact", lambda g, m, v: ops.lerp(v, g, 0.01), lambda m, v: m / (abs(v) + 1e-8)),
    "a second momentum": ("signed", lambda g, m, v: ops.lerp(v, g, 0.01), lambda m, v: (m + v) / ops.norm(v)),
    "a whole function": ("squared", lambda g, m, v: ops.lerp(v, g * g, 0.01), divided),
}


@dataclass(frozen=True)
class Own(steepest.Rule):
    formula: str = "Adam"
    is_declared: bool = False

    def slots(self):
        if self.is_declared:
            return {"m": Slot(holds="signed"), "v": Slot(holds=FORMULAS[self.formula][0])}
        return {"m": Slot(), "v": Slot()}

    def update(self, param, grad, state, step):
        _, renewed, direction = FORMULAS[self.formula]
        m = ops.lerp(state["m"], grad, 0.1)
        v = renewed(grad, m, state["v"])
        return param - 1e-3 * direction(m, v), {"m": m, "v": v}


def run(formula, is_declared, state_dtype, backend):
    """Gradients of very different sizes share a block. The run goes through a checkpoint."""
    params = make_params(backend.device, shapes=SHAPES[:1])
    optimizer = steepest.Optimizer(params, Own(formula, is_declared), state_dtype=state_dtype, backend=backend.name)
    for step in range(2):
        set_grads(params, step)
        params[0].grad *= torch.logspace(-4, 0, 64, device=backend.device)
        optimizer.step()
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
    return snapshot(optimizer)


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_slot_holds_what_its_use_shows(formula):
    torchs = next(each for each in BACKENDS if each.name == "torch")
    assert_identical(*(run(formula, is_declared, torch.int8, torchs) for is_declared in (False, True)))


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.int4], ids=str)
def test_a_users_adam_is_coded_alike_with_and_without_holds(state_dtype, backend):
    assert_identical(*(run("Adam", is_declared, state_dtype, backend) for is_declared in (False, True)))
