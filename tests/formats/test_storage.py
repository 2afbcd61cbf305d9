"""Compact state: nothing large is invented, and every rule trains with it."""

import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import steepest
from steepest import Optimizer, Rule, Slot, ops
from steepest.backends.llvm import job as llvm
from steepest.backends.triton import emit as triton
from tests.compact import (
    BLOCK,
    SIZE,
    assert_identical,
    block_max,
    compact_run,
    distance,
    exact,
    filled,
    peak_bytes,
    slot,
    snapshot,
)
from tests.support import Backend, make_params, set_grads, train
from tests.table import CASES, OPTIMIZERS

COMPACT = [torch.bfloat16, torch.int8]
BYTES = {torch.bfloat16: 2, torch.int8: 1, torch.int4: 0.5}
coded = pytest.mark.parametrize("state_dtype", [torch.int8, torch.int4], ids=str)

# Coded state


def adam_steps(backend, grads, state_dtype, name="Adam"):
    """The size of each weight's move on each step, in units of the rate; and the state."""
    param = filled(backend, 0.0, torch.float32)
    optimizer = getattr(steepest, name)([param], lr=1.0, state_dtype=state_dtype, backend=backend.name)
    moves = []
    for grad in grads:
        before, param.grad = exact(param), grad.to(backend.device)
        optimizer.step()
        moves.append((exact(param) - before).abs())
    return torch.stack(moves), optimizer.state[param]


@coded
def test_zero_gradients_move_nothing_among_active_ones_or_in_a_block_of_their_own(backend, state_dtype):
    still = torch.arange(SIZE) % 7 == 0
    still[BLOCK : 2 * BLOCK] = True
    moves, state = adam_steps(backend, torch.randn(4, SIZE).masked_fill(still, 0), state_dtype)
    assert not moves[:, still].any()
    assert (moves[0, ~still] > 0.99).all()
    assert moves.isfinite().all()
    assert not slot(state, "exp_avg", "signed")[still].any()
    assert torch.equal(slot(state, "exp_avg_sq", "squared") > 0, ~still)


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8])
@coded
@pytest.mark.slow_in_interpreter
def test_the_neighbours_of_an_outlier_take_no_giant_step(backend, name, outlier, state_dtype):
    """The last gradients are 0, so that only the stored moments decide the step."""
    grads = torch.randn(5, SIZE)
    grads[:, ::BLOCK] = outlier
    grads[3:] = 0
    moves, _ = adam_steps(backend, grads, state_dtype, name)
    assert moves.max() < 2
    assert moves[:3, ::BLOCK].flatten().tolist() == pytest.approx(
        [1] * 48, rel=0.03 if state_dtype == torch.int8 else 0.2
    )


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
@coded
def test_rounding_noise_beside_a_lasting_outlier_does_not_build_up_to_a_giant_step(name, state_dtype):
    grads = torch.randn(400, SIZE) + 0.3
    grads[:, ::BLOCK] = 1e4
    moves, _ = adam_steps(Backend("llvm", "cpu"), grads, state_dtype, name)
    assert moves.max() < 1.5


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e17])
@coded
def test_tiny_and_huge_gradients_give_no_nan(backend, scale, state_dtype):
    moves, state = adam_steps(backend, scale * torch.randn(3, SIZE), state_dtype)
    assert moves.max() < 2
    assert all(value.isfinite().all() for value in state.values())


@coded
def test_a_nan_gradient_spoils_no_other_block(backend, state_dtype):
    grads = torch.randn(2, SIZE)
    grads[0, BLOCK + 3] = math.nan
    moves, _ = adam_steps(backend, grads, state_dtype)
    assert moves[0].isnan().nonzero().tolist() == [[BLOCK + 3]]
    assert moves[1].isnan().view(-1, BLOCK).any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_a_skipped_step_changes_no_bit(backend, rounding):
    optimizer = compact_run(backend, skip_nonfinite=True, rounding=rounding)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["params"][1].grad[0] = math.inf
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


@dataclass(frozen=True)
class Keep(Rule):
    """Stores the gradient in each kind of slot."""

    def slots(self):
        return {holds: Slot(holds=holds) for holds in ("signed", "positive", "squared")}

    def update(self, param, grad, state, step):
        return param + 1, {"signed": grad, "positive": ops.abs(grad), "squared": ops.abs(grad)}


@settings(max_examples=4)
@given(blocks=st.integers(0, 8), beyond=st.integers(-17, 17))
@example(blocks=0, beyond=0)
@example(blocks=0, beyond=1)
@example(blocks=0, beyond=-1)
@example(blocks=8, beyond=-1)
def test_every_size_is_coded_to_its_end_and_no_further(backend, blocks, beyond):
    """Sizes start from a whole number of the back end's chunks."""
    chunks = llvm.CHUNK if backend.name == "llvm" else 2 * triton.CHUNK
    size, buffers = max(chunks + blocks * BLOCK + beyond, SIZE), []

    def fenced(count, dtype):
        buffers.append(torch.full((count + 2 * BLOCK,), 99, dtype=dtype, device=backend.device))
        return buffers[-1][BLOCK:-BLOCK].zero_()

    param = fenced(size, torch.float32)
    param.grad = fenced(size, torch.float32).normal_()
    optimizer = Optimizer([param], Keep(), state_dtype=torch.int8, backend=backend.name)
    for holds in Keep().slots():
        optimizer.state[param][f"{holds}_codes"] = fenced(size, torch.int8)
        optimizer.state[param][f"{holds}_scales"] = fenced(-(-size // BLOCK), torch.float32)
    optimizer.step()

    assert (param == 1).all()
    assert all((buffer[:BLOCK] == 99).all() and (buffer[-BLOCK:] == 99).all() for buffer in buffers)
    grad, largest = exact(param.grad), block_max(param.grad)
    for holds, values in [("signed", grad), ("positive", grad.abs()), ("squared", grad.abs())]:
        assert torch.equal(optimizer.state[param][f"{holds}_scales"], largest)
        error = slot(optimizer.state[param], holds, holds) - values
        assert (error.abs() <= exact(largest).repeat_interleave(BLOCK)[:size] / 63).all()  # the widest gap of codes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_tensors_exact_slots_and_the_average_are_not_coded(dtype, backend):
    params = make_params(backend.device, dtype, [(SIZE,), (SIZE - 1,)])
    optimizer = steepest.Rprop(params, state_dtype=torch.int8, ema_decay=0.9, backend=backend.name)
    train(optimizer, range(1))
    large, small = (optimizer.state[param] for param in params)
    assert large["prev_codes"].dtype == torch.int8
    assert [value.dtype for value in (small["prev"], large["step_size"], large["ema"])] == [dtype, dtype, torch.float32]


# Every rule


@pytest.mark.parametrize("state_dtype", BYTES, ids=str)
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
@pytest.mark.slow_in_interpreter
def test_every_optimizer_stays_near_torchs_float64_steps(backend, case, state_dtype):
    (start,), (param,) = (make_params(backend.device, shapes=[(SIZE,)]) for _ in range(2))
    (reference,) = make_params(dtype=torch.float64, shapes=[(SIZE,)])
    train(case.ours([param], state_dtype=state_dtype, backend=backend.name), range(3))
    train(case.torchs([reference]), range(3))
    assert distance(param - start, reference - exact(start)) < {2: 0.005, 1: 0.03, 0.5: 0.25}[BYTES[state_dtype]]


def fit(make_optimizer, dtype, steps=60):
    """The loss at first and at last, on a noisy quadratic whose curvatures span a factor of 100."""
    generator = torch.Generator().manual_seed(0)
    curvature = 10 ** (-2 * torch.rand(SIZE, generator=generator))
    param = torch.nn.Parameter(torch.randn(SIZE, generator=generator).to(dtype))
    optimizer, losses = make_optimizer([param]), []
    for _ in range(steps):
        losses.append((curvature * exact(param) ** 2).mean().item())
        param.grad = (curvature * (param.detach() + 0.1 * torch.randn(SIZE, generator=generator))).to(dtype)
        optimizer.step()
    return losses[0], losses[-1]


@pytest.mark.parametrize("state_dtype", BYTES, ids=str)
@pytest.mark.parametrize("case", [case for case in CASES if "maximize" not in case.arguments], ids=str)
def test_every_optimizer_trains_as_far_as_torchs(case, state_dtype):
    first, expected = fit(case.torchs, torch.float64)
    _, found = fit(lambda params: case.ours(params, state_dtype=state_dtype), torch.float32)
    assert math.log(found / first) == pytest.approx(
        math.log(expected / first), rel=0.15 if state_dtype == torch.int4 else 0.03
    )


@dataclass(frozen=True)
class Normalised(Rule):
    """A user's rule, with a first value that is not 0."""

    lr: float = 0.05

    def slots(self):
        return {"mean": Slot(), "size": Slot(init=0.5, holds="positive")}

    def update(self, param, grad, state, step):
        mean, size = ops.lerp(state["mean"], grad, 0.2), ops.lerp(state["size"], ops.abs(grad), 0.1)
        return param - self.lr * mean / size, {"mean": mean, "size": size}


@pytest.mark.parametrize("state_dtype", COMPACT, ids=str)
def test_a_users_rule_gets_compact_state(backend, state_dtype):
    (param,) = make_params(backend.device, shapes=[(SIZE,)])
    optimizer = Optimizer([param], Normalised(), state_dtype=state_dtype, backend=backend.name)
    start, mean, size, moved = exact(param), 0.0, 0.5, 0.0
    for step in range(4):
        train(optimizer, [step])
        mean, size = 0.8 * mean + 0.2 * exact(param.grad), 0.9 * size + 0.1 * exact(param.grad).abs()
        moved += 0.05 * mean / size
    assert distance(start - exact(param), moved) < 0.02
    assert {value.dtype for value in optimizer.state[param].values() if value.shape == param.shape} == {state_dtype}


# Memory


@pytest.mark.parametrize(("state_dtype", "least"), [(torch.int8, 6), (torch.int4, 5)], ids=str)
def test_adamw_with_bfloat16_weights_holds_little_more_than_its_codes(state_dtype, least):
    model = torch.nn.TransformerEncoderLayer(256, 4, 1024).bfloat16()
    optimizer = steepest.AdamW(model, state_dtype=state_dtype)
    train(optimizer, range(1))
    tensors = [t for param in model.parameters() for t in (param, param.grad, *optimizer.state[param].values())]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert least < held / sum(param.numel() for param in model.parameters()) <= least + 0.15


@pytest.mark.parametrize("state_dtype", BYTES, ids=str)
def test_making_and_stepping_state_holds_no_float32_copy_of_it(backend, state_dtype):
    """The torch back end has temporaries, but of a bounded size."""
    count = {"cpu": 1024, "cuda": 16384}[backend.device] if backend.name == "torch" else 2
    params = make_params(backend.device, torch.bfloat16, [(count * SIZE // 2,)] * 2)
    set_grads(params, 0)
    optimizer = steepest.AdamW(params, state_dtype=state_dtype, backend=backend.name)
    compact, in_float32 = (2 * size * count * SIZE for size in (BYTES[state_dtype], 4))
    assert compact <= peak_bytes(optimizer.step) < compact + in_float32 / 2
    assert peak_bytes(optimizer.step) < in_float32 / 2


# Refusals


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": torch.float16}, "state_dtype must be one of"),
        ({"state_dtype": "8-bit"}, "state_dtype must be one of"),
        ({"rounding": "kahan"}, "rounding must be one of"),
        ({"state_dtype": torch.int8, "differentiable": True}, "cannot pass a gradient"),
        ({"state_dtype": "int4", "differentiable": True}, "cannot pass a gradient"),
        ({"rounding": "compensated", "differentiable": True}, "cannot pass a gradient"),
    ],
    ids=str,
)
def test_storage_that_cannot_be_had_is_refused_for_the_optimizer_and_for_a_group(options, message):
    with pytest.raises(ValueError, match=message):
        steepest.AdamW(make_params(), **options)
    with pytest.raises(ValueError, match=message):
        steepest.AdamW(make_params()).add_param_group({"params": make_params(), **options})


@pytest.mark.parametrize("state_dtype", BYTES, ids=str)
def test_a_complex_parameter_keeps_full_state_beside_compact_ones(backend, state_dtype):
    params, twins = (make_params(backend.device, torch.complex64, [(SIZE,)]) for _ in range(2))
    (real,) = make_params(backend.device, shapes=[(SIZE,)])
    ours = steepest.AdamW([*params, real], state_dtype=state_dtype, backend=backend.name)
    for optimizer in ours, (theirs := torch.optim.AdamW(twins)):
        train(optimizer, range(3))
    ours.load_state_dict(ours.state_dict())
    torch.testing.assert_close(params, twins)
    torch.testing.assert_close(ours.state[params[0]]["exp_avg"], theirs.state[twins[0]]["exp_avg"])
    assert sum(value.nbytes for value in ours.state[real].values()) < 5 * SIZE
