"""Coded state is row-major in any layout of its parameter, so the layout changes no bit of a fused step."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import steepest
from steepest import ops
from tests.compact import assert_identical, snapshot
from tests.support import make_params, through_file
from tests.table import EVERY

CHANNELS_LAST = (0, 2, 3, 1)


def in_order(tensor, order):
    back = [order.index(dim) for dim in range(len(order))]
    return tensor.detach().permute(order).contiguous().permute(back)


def run(make, shape, order, device="cpu", dtype=torch.float32, steps=2):
    """Two such parameters, so that a launch has several rows."""
    params = [in_order(param, order).requires_grad_() for param in make_params(device, dtype, [shape] * 2)]
    optimizer = make(params)
    for step in range(steps):
        advance(optimizer, step)
    return optimizer


def advance(optimizer, step):
    generator = torch.Generator().manual_seed(step)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))
    optimizer.step()


def assert_as_row_major(make, shape, order, **how):
    turned, plain = (run(make, shape, each, **how) for each in (order, tuple(range(len(shape)))))
    assert "not fused" not in turned.explain()
    assert_identical(snapshot(turned), snapshot(plain))


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    shape.insert(draw(st.integers(0, len(shape))), 4097 // torch.Size(shape).numel() + draw(st.integers(1, 9)))
    return tuple(shape), tuple(draw(st.permutations(range(len(shape)))))


@settings(max_examples=3)
@given(layout=layouts())
@example(layout=((9, 53, 3, 3), CHANNELS_LAST))
@example(layout=((67, 71), (1, 0)))
@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, torch.int8), (torch.bfloat16, torch.int4)], ids=str)
@pytest.mark.slow_in_interpreter
def test_any_dense_layout_is_fused(kernel, dtype, state_dtype, layout):
    options = {"state_dtype": state_dtype, "ema_decay": 0.5, "backend": kernel.name}
    assert_as_row_major(lambda params: steepest.AdamW(params, **options), *layout, device=kernel.device, dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((33, 257, 3, 3), CHANNELS_LAST),
        ((301, 523), (1, 0)),
        ((9, 9001), (1, 0)),
        ((7, 9, 11, 13, 15), (4, 1, 3, 0, 2)),
    ],
)
def test_any_layout_is_fused_over_several_chunks(shape, order):
    assert_as_row_major(lambda params: steepest.AdamW(params, state_dtype=torch.int4), shape, order)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_any_layout_is_fused_for_every_optimizer(case):
    turned, plain = (
        run(lambda params: case.ours(params, state_dtype=torch.int8), (24, 20, 3, 3), order)
        for order in (CHANNELS_LAST, (0, 1, 2, 3))
    )
    assert "not fused" not in turned.explain()
    torch.testing.assert_close(turned.param_groups[0]["params"], plain.param_groups[0]["params"], rtol=0.01, atol=0.01)


@dataclass(frozen=True)
class Scaled(steepest.Rule):
    """Has coded state beside that of rows and columns."""

    def slots(self):
        return {"mean": steepest.Slot(), "rows": steepest.Slot(reduced=-1), "columns": steepest.Slot(reduced=-2)}

    def update(self, param, grad, state, step):
        mean = state["mean"] + grad
        rows, columns = (state[key] + ops.sum(abs(mean * param), dim) for key, dim in [("rows", -1), ("columns", -2)])
        return param - mean / (rows + columns), {"mean": mean, "rows": rows, "columns": columns}


def test_any_layout_is_fused_with_reductions_along_each_axis(kernel):
    def make(backend):
        return lambda params: steepest.Optimizer(params, Scaled(), state_dtype=torch.int4, backend=backend)

    assert_as_row_major(make(kernel.name), (5, 29, 31), (1, 2, 0), device=kernel.device)
    found, expected = (run(make(name), (5, 29, 31), (1, 2, 0), kernel.device) for name in (kernel.name, "torch"))
    torch.testing.assert_close(
        *(each.state_dict()["state"][1]["rows"] for each in (found, expected)), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.int4], ids=str)
def test_the_layout_may_change_in_a_run_and_between_saving_and_loading(state_dtype):
    def start(order, steps):
        return run(lambda params: steepest.AdamW(params, state_dtype=state_dtype), (24, 20, 3, 3), order, steps=steps)

    unbroken, first, resumed = start((0, 1, 2, 3), 3), start((0, 1, 2, 3), 1), start((3, 2, 1, 0), 0)
    for param in first.param_groups[0]["params"]:
        param.data = in_order(param, CHANNELS_LAST)
    advance(first, 1)
    saved = through_file(first.state_dict())
    for state in saved["state"].values():  # as earlier versions laid out the codes
        state.update({key: in_order(x, CHANNELS_LAST) for key, x in state.items() if x.ndim == 4})
    resumed.load_state_dict(saved)
    for param, weights in zip(*(each.param_groups[0]["params"] for each in (resumed, first)), strict=True):
        param.detach().copy_(weights)
    advance(resumed, 2)
    assert_identical(snapshot(resumed), snapshot(unbroken))
