"""The kernels against the torch back end."""

import pytest
import torch

from tests.support import MATRICES, make_params, set_grads
from tests.table import CASES, ELEMENTWISE, MODERN

EVERY_OPTION = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.8}


def _agree(case, kernel, dtype, shapes, options):
    sides = [make_params(kernel.device, dtype, shapes) for _ in range(2)]
    optimizers = [
        case.ours(params, backend=name, **options) for params, name in zip(sides, (kernel.name, "torch"), strict=True)
    ]
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype.to_real(), 4 * torch.finfo(dtype).eps)
    for step in range(3):
        for params, optimizer in zip(sides, optimizers, strict=True):
            set_grads(params, step)
            optimizer.step()
    assert f"{kernel.name}: {len(shapes)} tensors" in optimizers[0].explain()
    found, expected = (
        (params, optimizer.state_dict()["state"]) for params, optimizer in zip(sides, optimizers, strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES + [case for case in MODERN if case in ELEMENTWISE], ids=str)
def test_every_rule_agrees_with_every_option_on_full_and_partial_chunks(case, kernel):
    _agree(case, kernel, torch.float32, [(16384 + 5,), (3, 2)], EVERY_OPTION)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64], ids=str)
@pytest.mark.parametrize("case", ELEMENTWISE, ids=str)
def test_every_rule_agrees_in_every_dtype(case, dtype, kernel):
    _agree(case, kernel, dtype, [(2048 + 5,)], {})


@pytest.mark.parametrize("case", [case for case in MODERN if case not in ELEMENTWISE], ids=str)
def test_every_rule_over_whole_tensors_agrees_with_every_option(case, kernel):
    _agree(case, kernel, torch.float64, MATRICES, EVERY_OPTION)
