"""Every form of the iteration against the polynomial of the singular values, in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import steepest
from steepest.rules import newton_schulz
from tests.rules import papers

COEFFICIENTS = pytest.mark.parametrize("coefficients", [papers.JORDAN, "polar_express"], ids=["jordan", "polar"])
SPECTRA = {
    "flat": torch.ones,
    "power law": lambda count: 1 / torch.arange(1.0, count + 1),
    "steep": lambda count: torch.logspace(0, -6, count),
    "low rank": lambda count: (torch.arange(count) < 2).float(),
}


def with_spectrum(values, rows, columns):
    left, right = (torch.linalg.qr(torch.randn(side, len(values))).Q for side in (rows, columns))
    return left * values @ right.T


def iterated(matrix, steps=5, coefficients=papers.JORDAN):
    return newton_schulz.orthogonalized(matrix[None], newton_schulz.triples(coefficients, steps), 1e-7)[0]


def error(matrix, steps=5, coefficients=papers.JORDAN):
    expected = papers.newton_schulz(matrix.cpu(), steps, coefficients)
    return (iterated(matrix, steps, coefficients).cpu() - expected).norm() / expected.norm()


@COEFFICIENTS
@given(rows=st.integers(1, 24), columns=st.integers(1, 24), steps=st.integers(0, 12))
def test_any_shape_and_number_of_steps_gives_the_polynomial(coefficients, rows, columns, steps):
    assert (
        error(torch.randn(rows, columns, dtype=torch.float64), max(steps, coefficients != papers.JORDAN), coefficients)
        < 1e-8
    )


@pytest.mark.parametrize("shape", [(385, 385), (389, 800), (1200, 577)])
def test_symmetric_products_in_uneven_strips_give_the_polynomial(shape):
    assert error(torch.randn(shape, dtype=torch.float64)) < 1e-10


def test_strips_have_the_derivatives_of_whole_products(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_STRIP", 2)
    matrix = torch.randn(5, 11, dtype=torch.float64)
    matrix[2] = 0
    assert torch.autograd.gradcheck(iterated, matrix.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: iterated(x, 3), matrix, fast_mode=True)
    torch.testing.assert_close(torch.vmap(iterated)(matrix.expand(2, 5, 11))[1], iterated(matrix))


@COEFFICIENTS
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("strip", [16, 64])
def test_the_gram_matrix_is_stable_in_float32(spectrum, coefficients, strip, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_cpu_multiplies_bfloat16", lambda: False)
    monkeypatch.setattr(newton_schulz, "_STRIP", strip)
    assert error(with_spectrum(SPECTRA[spectrum](64), 64, 256), 5, coefficients) < 2e-3


@COEFFICIENTS
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_in_float16_it_is_as_exact_as_the_plain_form_in_bfloat16(spectrum, coefficients, monkeypatch):
    matrix, errors = with_spectrum(SPECTRA[spectrum](32), 32, 128), []
    for method in (torch.float16, True), (torch.bfloat16, False):
        monkeypatch.setattr(newton_schulz, "_method", lambda _, method=method: method)
        errors.append(error(matrix, 5, coefficients))
    assert errors[0] < errors[1]


@pytest.mark.parametrize("shape", [(400, 400), (390, 800), (800, 390)])
def test_strips_in_bfloat16_are_within_three_percent(shape, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_cpu_multiplies_bfloat16", lambda: True)
    assert error(torch.randn(shape)) < 0.03


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(256, 256), (256, 1024), (1024, 256)])
def test_a_gpu_is_within_three_percent(shape):
    assert error(torch.randn(shape, device="cuda")) < 0.03


@pytest.mark.parametrize(("shape", "share"), [((768, 768), 0.75), ((768, 3072), 0.49), ((3072, 768), 0.49)])
def test_large_matrices_take_fewer_operations(shape, share):
    short, long = sorted(shape)
    with FlopCounterMode(display=False) as counter, torch._subclasses.FakeTensorMode():
        iterated(torch.empty(shape, dtype=torch.float64))
    assert counter.get_total_flops() / (5 * 2 * short**2 * (2 * long + short)) == pytest.approx(share, abs=0.01)


def test_polar_express_converges_over_the_range_that_it_was_made_for():
    matrix = with_spectrum(torch.logspace(0, -2.5, 16), 16, 16).double()
    torch.testing.assert_close(torch.linalg.svdvals(iterated(matrix, 9, "polar_express")), torch.ones(16).double())


def test_each_step_may_have_a_triple_of_its_own():
    param, triples = torch.zeros(4, 9, dtype=torch.float64), [(3.0, -3.5, 1.2), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]
    param.grad = torch.randn_like(param)
    steepest.Muon([param], lr=1.0, ns_coefficients=triples, ns_steps=3).step()
    torch.testing.assert_close(param, -papers.newton_schulz(param.grad, 3, triples))
