"""NumPy arrays are stepped where they lie."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

from steepest import functional, rules
from steepest.functional import State

RULE = rules.Adam(lr=0.1)
START, GRAD = np.random.default_rng(0).standard_normal((2, 100), dtype=np.float32)
AFTER_TWO = START - 0.2 * np.sign(GRAD)  # under a constant gradient, Adam moves by its rate


def step_twice(params, grads):
    state = functional.init(RULE, params)
    for _ in range(2):
        functional.update_(RULE, params, grads, state)
    return state


@pytest.mark.parametrize("differentiable", [False, True])
def test_numpy_in_numpy_out_also_from_read_only_and_reversed_arrays(differentiable):
    param = np.frombuffer(START.tobytes(), np.float32)
    grad, state = GRAD[::-1].copy()[::-1], functional.init(RULE, param)
    for _ in range(2):
        param, state = functional.update(RULE, param, grad, state, differentiable=differentiable)
    assert {type(leaf) for leaf in (param, state.step, *state.slots.values())} == {np.ndarray}
    assert param.dtype == np.float32
    assert_allclose(param, AFTER_TWO, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_flat_buffer_is_stepped_with_no_copy_and_no_torch_arithmetic(dtype):
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if not func.is_view and isinstance(result, torch.Tensor) and result.numel() == START.size:
                made.append(func)
            return result

    param, grad = START.astype(dtype), GRAD.astype(dtype)
    state = functional.init(RULE, param)
    moment = state.slots["exp_avg"]
    with Watch():
        functional.update_(RULE, param, grad, state)
    assert made == []
    assert state.slots["exp_avg"] is moment
    assert_allclose(moment, 0.1 * GRAD, rtol=1e-6)
    assert_allclose(param, START - 0.1 * np.sign(GRAD), atol=1e-5)


def test_views_into_a_buffer_leave_the_rest_of_it_alone():
    def views(flat):
        return {"w": flat[1:61].reshape(6, 10), "fortran": flat[61:73].reshape(3, 4).T, "b": flat[73:99]}

    flat = START.copy()
    step_twice(views(flat), views(GRAD))
    assert_allclose(flat[1:99], AFTER_TWO[1:99], atol=1e-5)
    assert_array_equal(flat[[0, 99]], START[[0, 99]])


@pytest.mark.filterwarnings("ignore:steepest steps")
def test_a_view_with_gaps_is_stepped_in_place():
    flat = START.copy()
    step_twice(flat[::2], GRAD[::2])
    assert_allclose(flat[::2], AFTER_TWO[::2], atol=1e-5)
    assert_array_equal(flat[1::2], START[1::2])


def test_a_run_resumes_from_mapped_files(tmp_path):
    np.stack([START, 0 * START, 0 * START]).tofile(tmp_path / "values")
    np.zeros(()).tofile(tmp_path / "step")
    GRAD.tofile(tmp_path / "grad")
    for _ in range(2):
        param, mean, square = np.memmap(tmp_path / "values", np.float32, "r+", shape=(3, 100))
        step = np.memmap(tmp_path / "step", np.float64, "r+").reshape(())
        state = State(step=step, slots={"exp_avg": mean, "exp_avg_sq": square})
        functional.update_(RULE, param, np.memmap(tmp_path / "grad", np.float32, "r"), state)
    assert np.fromfile(tmp_path / "step") == 2
    assert_allclose(np.fromfile(tmp_path / "values", np.float32)[:100], AFTER_TWO, atol=1e-5)


@pytest.mark.parametrize("role", ["params", "slots"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.frombuffer(bytes(400), np.float32), "is read-only"),
        (np.zeros(100, np.int32), "is int32"),
        (np.zeros(100, np.dtype(np.float32).newbyteorder()), "is byte-swapped"),
        (np.zeros(100, np.float32)[::-1], "has the strides"),
        (np.float32(0), "must be a tensor or a NumPy array"),
    ],
    ids=["read-only", "integer", "byte-swapped", "reversed", "scalar"],
)
def test_an_array_that_cannot_be_stepped_is_refused_before_any_write(role, wrong, message):
    params = [START.copy(), START.copy()]
    state = functional.init(RULE, params)
    (params if role == "params" else state.slots["exp_avg_sq"])[1] = wrong
    with pytest.raises((TypeError, ValueError), match=rf"{role}.*\[1\] {message}"):
        functional.update_(RULE, params, [GRAD, GRAD], state)
    assert_array_equal(params[0], START)
    assert not state.slots["exp_avg"][0].any()
    assert state.step == [0, 0]
