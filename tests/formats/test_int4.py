"""What is particular to 4-bit state."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import steepest
from steepest import Optimizer, Rule, Slot, ops
from steepest.backends.llvm import job as llvm
from steepest.backends.triton import emit as triton
from tests.compact import BLOCK, SIZE, assert_identical, block_max, distance, exact, slot, snapshot
from tests.support import make_params, through_file, train
from tests.table import EVERY, Case


@dataclass(frozen=True)
class Keep(Rule):
    """Stores the gradient, and adds up what it finds stored."""

    def slots(self):
        return {"signed": Slot(), "squared": Slot(holds="squared")}

    def update(self, param, grad, state, step):
        return param + state["signed"] + state["squared"], {"signed": grad, "squared": ops.abs(grad) + 0.25}


@settings(max_examples=3)
@given(blocks=st.integers(0, 8), beyond=st.integers(-17, 17))
@example(blocks=0, beyond=0)
@example(blocks=0, beyond=1)
@example(blocks=8, beyond=-1)
def test_every_size_is_coded_and_decoded_to_its_end_and_no_further(backend, blocks, beyond):
    chunks = llvm.CHUNK if backend.name == "llvm" else 2 * triton.CHUNK
    size, buffers = max(chunks + blocks * BLOCK + beyond, SIZE), []

    def fenced(span, dtype):
        buffers.append(torch.full((-(-size // span) + 2 * BLOCK,), 99, dtype=dtype, device=backend.device))
        return buffers[-1][BLOCK:-BLOCK].zero_()

    param = fenced(1, torch.float32)
    param.grad = fenced(1, torch.float32).normal_()
    optimizer = Optimizer([param], Keep(), state_dtype="int4", backend=backend.name)
    state = optimizer.state[param]
    for name in Keep().slots():
        state |= {f"{name}_codes4": fenced(2, torch.uint8), f"{name}_scales4": fenced(BLOCK, torch.float32)}
    state["squared_gaps4"] = fenced(BLOCK, torch.int32)
    optimizer.step()

    grad, (signed, squared) = exact(param.grad), (slot(state, name, name)[:size] for name in Keep().slots())
    assert torch.equal(state["signed_scales4"], block_max(param.grad))
    assert ((signed - grad).abs() <= block_max(grad).repeat_interleave(BLOCK)[:size] * 13.01 / 49).all()
    assert ((squared / (grad.abs() + 0.25)).log().abs() < 0.33).all()  # 14 steps over a range of 20, at most
    assert not (size % 2 and state["signed_codes4"][-1] >> 4)
    optimizer.step()
    torch.testing.assert_close(exact(param), signed + squared, rtol=0, atol=1e-5)
    assert all((buffer[:BLOCK] == 99).all() and (buffer[-BLOCK:] == 99).all() for buffer in buffers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Adamax", "LAMB"])
@pytest.mark.slow_in_interpreter
def test_the_kernels_draw_the_codes_of_the_torch_back_end(kernel, name, dtype):
    found = []
    for backend in (kernel.name, "torch"):
        (param,) = make_params(kernel.device, dtype, [(67, 71)])
        train(optimizer := Case(name, {}).ours([param], state_dtype=torch.int4, backend=backend), range(2))
        found.append(torch.cat([x for x in optimizer.state[param].values() if x.dtype == torch.uint8]))
    assert (found[0] == found[1]).float().mean() > 0.99  # a last place may tip a rounding


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_optimizer_resumes_bit_for_bit_and_has_no_wider_slot_than_explain_says(case):
    def start():
        return case.ours(make_params(dtype=torch.bfloat16, shapes=[(65, 65)]), state_dtype=torch.int4)

    first, resumed = start(), start()
    train(first, range(2))
    ((param, state),) = first.state.items()
    resumed.param_groups[0]["params"][0].detach().copy_(param)
    resumed.load_state_dict(through_file(first.state_dict()))
    train(first, [2])
    train(resumed, [2])
    assert_identical(snapshot(resumed), snapshot(first))
    for name, declared in first._stepper.plan.settings[0].pipeline.rule.slots().items():
        if declared.holds != "exact" and not (
            declared.scalar or declared.shared or declared.when or declared.shape or declared.reduced
        ):
            assert (f"{name}_scales4" in state) != (f"{name}: kept in" in first.explain()), name


@pytest.mark.parametrize(
    ("case", "key"),
    [
        (Case("Lion", {}), "exp_avg"),
        (Case("Adamax", {}), "exp_inf"),
        (Case("Adam", {"betas": (0.96, 0.999)}), "exp_avg"),
        (Case("Adam", {"lazy": True}), "exp_avg_sq"),
        (Case("SparseAdam", {}), "exp_avg"),
    ],
    ids=str,
)
def test_a_longer_memory_and_lazy_rows_keep_8_bits(case, key):
    (param,) = make_params(shapes=[(64, 64)])
    train(optimizer := case.ours([param], state_dtype=torch.int4), range(2))
    assert optimizer.state[param][f"{key}_codes"].dtype == torch.int8
    assert f"{key}: kept in int8, because" in optimizer.explain()


def test_a_momentum_changes_its_format_with_its_decay():
    (param,), (reference,), (start,) = (make_params(shapes=[(SIZE,)]) for _ in range(3))
    ours, theirs = steepest.Adam([param], state_dtype=torch.int4), torch.optim.Adam([reference])
    for step, beta in enumerate([0.9, 0.97, 0.9, 0.99, 0.9]):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["betas"] = beta, 0.999
            train(optimizer, [step])
        assert ("exp_avg_ratios4" in ours.state[param]) == (beta == 0.9)
    assert distance(param - start, reference - start) < 0.25


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_gradients_a_hundred_times_smaller_than_their_neighbours_are_followed_as_well(name):
    scales = torch.where(torch.arange(SIZE) % 2 == 0, 1, 0.01)
    params = [torch.zeros(SIZE) for _ in range(2)]
    optimizers = [Case(name, {}).ours(params[:1], state_dtype=torch.int4), Case(name, {}).torchs(params[1:])]
    for _ in range(100):
        params[0].grad = params[1].grad = scales * (torch.randn(SIZE) + 0.5)
        for optimizer in optimizers:
            optimizer.step()
    for half in (0, 1):
        assert params[0][half::2].mean().item() == pytest.approx(params[1][half::2].mean().item(), rel=0.05)
        assert distance(params[0][half::2], params[1][half::2]) < 0.3


@dataclass(frozen=True)
class PlainAdam(Rule):
    """A user's rule, of which nothing says that one slot is divided by the other."""

    def slots(self):
        return {"mean": Slot(), "square": Slot(holds="squared")}

    def update(self, param, grad, state, step):
        mean, square = ops.lerp(state["mean"], grad, 0.1), ops.lerp(state["square"], grad * grad, 0.001)
        direction = mean / (1 - 0.9**step) / (ops.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return param - direction, {"mean": mean, "square": square}


@pytest.mark.parametrize("outlier", [30, 100, 1e4])
def test_a_users_rule_takes_no_giant_step_beside_an_outlier(outlier):
    param = torch.zeros(SIZE)
    optimizer = Optimizer([param], PlainAdam(), state_dtype=torch.int4)
    for _ in range(200):
        param.zero_().grad = torch.randn(SIZE).index_fill(0, torch.arange(0, SIZE, BLOCK), outlier)
        optimizer.step()
        assert param.abs().max() < 0.1 / 0.001**0.5  # Adam's own largest step, after a spike
    assert sum(x.nbytes for x in optimizer.state[param].values()) < 1.06 * SIZE


def test_over_40_000_steps_of_noise_adams_steps_keep_their_size_and_direction():
    """Each element is noisy, by the figures in the docs, but nothing drifts."""
    params = [torch.zeros(SIZE) for _ in range(2)]
    optimizer = steepest.Adam([{"params": params[:1]}, {"params": params[1:], "state_dtype": torch.int4}])
    params[0].grad = params[1].grad = grad = torch.empty(SIZE)
    for step in range(40_000):
        grad.normal_()
        for param in params if step == 39_000 else ():
            param.zero_()
        optimizer.step()
    wide, narrow = params
    assert (narrow @ wide / (wide @ wide)).item() == pytest.approx(1, abs=0.05)
    assert distance(narrow, wide) < 0.5
    found, expected = (slot(optimizer.state[param], "exp_avg_sq", "squared") for param in (narrow, wide))
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.1)
    assert distance(found, expected) < 0.3


def saved_by(algorithm, **options):
    train(optimizer := Case(algorithm, {}).ours(make_params(shapes=[(41, 101)]), **options), range(3))
    return optimizer


@pytest.mark.parametrize("other", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(("algorithm", "name"), [("AdamW", "exp_avg_sq"), ("Adamax", "exp_inf")])
def test_it_is_converted_to_and_from_every_format(algorithm, name, other):
    holds = {"exp_avg": "signed", name: "squared" if algorithm == "AdamW" else "positive"}
    for source, target, tolerance in [(torch.int4, other, 0.02), (other, torch.int4, 0.25)]:
        saved, loader = saved_by(algorithm, state_dtype=source).state_dict(), saved_by(algorithm, state_dtype=target)
        keys = loader.state_dict()["state"][0].keys()
        loader.load_state_dict(through_file(saved))
        found = loader.state_dict()["state"][0]
        assert found.keys() == keys
        for key in holds:
            values = [slot(each, key, holds[key])[: 41 * 101] for each in (found, saved["state"][0])]
            assert distance(*values) < (1e-6 if target == torch.float32 else tolerance)


def test_the_stored_format_is_the_one_in_the_docs(backend):
    """Written out, so that a change of the format fails here."""
    pairs, blocks = torch.arange(256, dtype=torch.uint8).repeat(8), torch.arange(1.0, 17.0)
    state = {"step": 9, "exp_avg_ratios4": pairs, "exp_avg_scales4": blocks, "exp_avg_sq_codes4": pairs.roll(37)}
    state |= {"exp_avg_sq_scales4": blocks + 1, "exp_avg_sq_gaps4": 700_001 * blocks.int()}
    param = torch.zeros(SIZE, device=backend.device)
    optimizer = steepest.Adam([param], 0.5, (0.5, 0.75), eps=1.0, state_dtype=torch.int4, backend=backend.name)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
    param.grad = torch.zeros_like(param)
    optimizer.step()
    divisor = (0.75 * slot(state, "exp_avg_sq", "squared") / (1 - 0.75**10)).sqrt() + 1
    expected = -0.25 * slot(state, "exp_avg", "signed") / (1 - 0.5**10) / divisor
    torch.testing.assert_close(exact(param), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("exp_avg_ratios4", lambda codes: codes[:-1], r"must have the shape \(2071,\)"),
        ("exp_avg_ratios4", torch.Tensor.char, "needs 4-bit codes in uint8"),
        ("exp_avg_sq_gaps4", lambda gaps: None, "and int32 gaps"),
        ("exp_avg_sq_gaps4", torch.Tensor.float, "and int32 gaps"),
    ],
)
def test_damaged_codes_are_refused_and_change_nothing(key, damage, message):
    optimizer = saved_by("AdamW", state_dtype=torch.int4)
    saved, before = through_file(optimizer.state_dict()), snapshot(optimizer)
    saved["state"][0][key] = damage(saved["state"][0][key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_the_state_of_a_transposed_shape_is_refused():
    up, down = (steepest.AdamW(make_params(shapes=[shape]), state_dtype=torch.int4) for shape in [(256, 64), (64, 256)])
    train(up, [0])
    with pytest.raises(ValueError, match=r"must have the shape \(64, 128\)"):
        down.load_state_dict(up.state_dict())


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_a_second_moment_that_is_lifted_to_its_floor_lifts_no_momentum(name):
    """Gradients far below eps, beside ordinary ones, hardly move their weights on average."""
    param, scales = torch.zeros(SIZE), torch.where(torch.arange(SIZE) % 2 == 0, 1, 1e-11)
    optimizer = Case(name, {"lr": 1.0}).ours([param], state_dtype=torch.int4)
    for _ in range(30):
        param.grad = scales * (1 + 0.1 * torch.randn(SIZE))
        optimizer.step()
    assert param[1::2].abs().max() < 0.1
