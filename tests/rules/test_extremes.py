"""Finite gradients give finite weights: those of low rank, huge ones and tiny ones."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steepest
from tests.compact import snapshot
from tests.support import MATRICES, make_params, set_grads, train
from tests.table import CASES, MODERN, Case


def assert_finite(optimizer):
    assert [key for key, value in snapshot(optimizer).items() if not value.isfinite().all()] == []


def test_soap_on_an_embedding_whose_rows_mostly_have_no_gradient(backend):
    for seed in range(2 if backend.name == "triton" else 20):  # the decomposition is the same on every back end
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256)).to(backend.device)
        optimizer = steepest.SOAP(model, precondition_frequency=1, skip_nonfinite=True, backend=backend.name)
        tokens, targets = torch.randint(256, (2, 128), device=backend.device)
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), targets).backward()
            optimizer.step()
            assert not optimizer.last_step.skipped
        assert_finite(optimizer)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-21, 1e-12, 1, 1e12, 1e30])
def test_soaps_bases_stay_orthonormal_on_gradients_of_rank_one(backend, scale):
    (param,) = make_params(backend.device, shapes=[(40, 24)])
    optimizer = steepest.SOAP([param], precondition_frequency=1, backend=backend.name)
    param.grad = (scale * torch.randn(40, 1).relu() * torch.randn(24)).to(backend.device)
    for _ in range(3):
        optimizer.step()
    assert_finite(optimizer)
    for basis in map(optimizer.state[param].get, ("left_basis", "right_basis")):
        assert_close(basis.T @ basis, torch.eye(len(basis), device=backend.device), rtol=0, atol=1e-5)


@pytest.mark.parametrize("eps", [1e-30, 1e-20, 0.0])
@pytest.mark.parametrize("shape", [(512, 512), (5, 7), (9,)], ids=str)
@pytest.mark.slow_in_interpreter
def test_adafactor_with_an_epsilon_whose_square_underflows_is_torchs(backend, shape, eps):
    if backend.name == "triton" and backend.device == "cpu" and shape == (512, 512) and eps != 1e-30:
        pytest.skip("slow in the interpreter")
    case = Case("Adafactor", {"eps": (eps, 1e-3)})
    params, expected = make_params(backend.device, shapes=[shape]), make_params(shapes=[shape])
    train(case.ours(params, backend=backend.name), range(2))
    train(case.torchs(expected), range(2))
    assert_close(params, expected, check_device=False)


@pytest.mark.parametrize("eps", [1e-30, 0.0])
def test_adafactor_with_such_an_epsilon_leaves_rows_without_a_gradient_alone(backend, eps):
    params = make_params(backend.device, shapes=[(5, 7), (3,), (2, 2)])
    set_grads(params, 0)
    params[0].grad[0] = params[1].grad[0] = params[2].grad[:] = 0
    steepest.Adafactor(params, eps=(eps, 1e-3), backend=backend.name).step()
    for param, start in zip(params, make_params(backend.device, shapes=[(5, 7), (3,), (2, 2)]), strict=True):
        assert torch.equal(param == start, param.grad == 0)


@pytest.mark.parametrize("case", CASES + MODERN, ids=str)
@pytest.mark.slow_in_interpreter
def test_gradients_of_1e25_leave_any_optimizers_weights_finite(case, backend):
    params = make_params(backend.device, shapes=MATRICES[:2])
    optimizer = case.ours(params, skip_nonfinite=True, backend=backend.name)
    for step, scale in enumerate([1e25, 1e25, 1]):
        set_grads(params, step, scale)
        optimizer.step()
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "LAMB"])
@pytest.mark.parametrize("size", [1e25, 3e38])
def test_a_rule_that_ignores_the_gradients_scale_takes_its_usual_step(backend, name, size):
    moves = []
    for scale in (size, 1e3):
        (param,) = make_params(backend.device, shapes=[(6, 8)])
        set_grads([param], 0)
        param.grad = scale * param.grad.sign()
        getattr(steepest, name)([param], lr=0.1, backend=backend.name).step()
        moves.append(param - make_params(backend.device, shapes=[(6, 8)])[0])
    assert (moves[0] - moves[1]).norm() < 0.03 * moves[1].norm()  # Muon may iterate in bfloat16


def test_a_huge_gradient_does_not_stop_its_block_of_8_bit_state(backend):
    param = torch.zeros(4096, device=backend.device)
    optimizer = steepest.Adam([param], lr=1.0, state_dtype=torch.int8, backend=backend.name)
    param.grad = torch.zeros_like(param)
    param.grad[0] = 1e25
    for _ in range(3):
        optimizer.step()
    assert param[0].item() == pytest.approx(-3, rel=0.02)
    assert not param[1:].any()


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_the_cap_hides_no_infinite_gradient(backend, name):
    (param,) = make_params(backend.device, shapes=[(3, 3)])
    param.grad = torch.full_like(param, math.inf)
    getattr(steepest, name)([param], backend=backend.name).step()
    assert param.isnan().all()
