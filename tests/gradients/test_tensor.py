"""To other code, a quantized `p.grad` is a tensor: reads get its values, and a write takes effect or raises."""

import copy
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.gradients.support import arrive, assert_within_a_code, held, is_quantized
from tests.support import BITWISE, through_file

LAYOUTS = {"row-major": lambda x: x, "transposed": lambda x: x.t().contiguous().t()}
READS = {
    "sum": torch.sum,
    "largest": lambda g: torch.linalg.vector_norm(g, float("inf")),
    "norms of rows": lambda g: g.norm(dim=1),
    "finite": lambda g: g.isfinite().all(),
    "row": lambda g: g[7] + 0,
    "columns": lambda g: g[:, 3:50:7].clone(),
    "none": lambda g: g[70:].clone(),
    "item": lambda g: torch.tensor(g[69, 60].item()),
    "joined": lambda g: torch.cat([g.flatten(), g.data.reshape(-1)]),
    "parts": lambda g: torch.stack([part.sum() for part in g.split(9)]),
    "product": lambda g: g @ g.t(),
    "cast": lambda g: g.detach().double().cpu(),
    "numpy": lambda g: torch.tensor(g.detach().cpu().numpy()),
    "list": lambda g: torch.tensor(g.tolist()),
    "copy": copy.deepcopy,
    "file": through_file,
    "foreach": lambda g: torch._foreach_add([g, g], 1.0)[1],
    "source": lambda g: torch.ones(g.shape).add_(g),
    "inference": torch.inference_mode()(lambda g: g.reshape(-1)[5:].to(torch.float64)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_read_gets_the_values_and_leaves_the_codes(layout):
    _, param = held(LAYOUTS[layout](torch.randn(70, 61)))
    values = param.grad.clone()
    assert values.stride() == param.stride()
    for name, read in READS.items():
        torch.testing.assert_close(read(param.grad), read(values), msg=name)
    assert is_quantized(param)
    assert repr(values) in repr(param.grad)
    torch.testing.assert_close(param.grad.clone(), values, **BITWISE)


OTHER = torch.randn(70, 61, generator=torch.Generator().manual_seed(1))
WRITES = {
    "add": lambda g: g.add_(OTHER, alpha=-0.5),
    "add a row": lambda g: g.add_(OTHER[0]),
    "add a number": lambda g: g.add_(2),
    "add itself": lambda g: g.add_(g),
    "add sparse": lambda g: g.add_(OTHER.relu().to_sparse()),
    "scale": lambda g: g.mul_(-3),
    "divide": lambda g: g.data.div_(torch.tensor(7.0)),
    "scale a row": lambda g: g[5].mul_(0.5),
    "mask": lambda g: g.mul_(OTHER > 0),
    "clamp": lambda g: g.detach().clamp_(-0.5, 0.5),
    "zero": lambda g: g.zero_(),
    "zero rows": lambda g: operator.setitem(g, [1, 40], 0),
    "zero columns": lambda g: g.t()[10:20].zero_(),
    "assign": lambda g: operator.setitem(g, (slice(3, 9), 4), OTHER[3:9, 4]),
    "copy": lambda g: g.copy_(OTHER),
    "copy turned": lambda g: g.t().copy_(OTHER.t()),
    "copy within": lambda g: g[:3].copy_(g[60:63]),
    "data": lambda g: setattr(g, "data", OTHER.clone()),
    "out": lambda g: torch.mul(OTHER, 2, out=g),
    "foreach": lambda g: torch._foreach_clamp_max_([g], 0.25),
    "foreach scale": lambda g: torch._foreach_mul_([g], torch.tensor(0.25)),
    "inference": torch.inference_mode()(lambda g: g[8:].neg_()),
}


@given(st.lists(st.sampled_from(sorted(WRITES)), min_size=1, max_size=6), st.sampled_from(sorted(LAYOUTS)))
def test_any_run_of_writes_is_what_the_step_takes(names, layout):
    optimizer, param = held(LAYOUTS[layout](torch.randn(70, 61, generator=torch.Generator().manual_seed(2))))
    for name in names:
        WRITES[name](expected := param.grad.clone())
        WRITES[name](param.grad)
        assert_within_a_code(param.grad.clone(), expected)
    optimizer.step()
    torch.testing.assert_close(param.detach(), -param.grad.clone())


@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_effect_and_the_next_gradient_is_added_to_it(name):
    _optimizer, param = held(torch.randn(70, 61))
    WRITES[name](expected := param.grad.clone())
    WRITES[name](param.grad)
    assert_within_a_code(param.grad.clone(), expected)
    expected = param.grad + OTHER
    arrive(param, OTHER)
    assert is_quantized(param)
    assert_within_a_code(param.grad.clone(), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda g: g.t_(),
        lambda g: g.resize_(3),
        lambda g: g.view(torch.int32).zero_(),
        lambda g: g.numpy().fill(0),
        lambda g: setattr(g, "data", OTHER.int()),
        lambda g: torch.from_dlpack(g).zero_(),
        lambda g: torch.sum(OTHER, 0, out=g[:0]),
    ],
)
def test_a_write_that_would_be_lost_raises(write):
    _, param = held(torch.randn(70, 61))
    before = param.grad.clone()
    with pytest.raises((RuntimeError, ValueError), match=r"grad_dtype|read-only|data pointer"):
        write(param.grad)
    torch.testing.assert_close(param.grad.clone(), before, **BITWISE)


def test_a_model_is_cast_with_its_gradients():
    _, param = held(torch.randn(70, 61))
    (model := torch.nn.Module()).weight, before = param, param.grad.clone()
    model.cpu().double()
    torch.testing.assert_close(model.weight.grad, before.double())


def test_a_gradient_that_is_a_view_of_the_users_buffer_stays_one():
    _optimizer, param = held(torch.randn(70, 61))
    flat = torch.zeros(param.numel() + 5)
    param.grad = flat[5:].view_as(param)
    arrive(param, OTHER)
    flat.mul_(2)
    torch.testing.assert_close(param.grad, 2 * OTHER, **BITWISE)
