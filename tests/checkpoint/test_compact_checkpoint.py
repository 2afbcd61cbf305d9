"""Compact state stays compact in a checkpoint, resumes exactly, and converts to any other form."""

import io
import itertools

import pytest
import torch

import steepest
from tests.compact import BLOCK, assert_identical, block_max, peak_bytes, slot, snapshot
from tests.support import make_params, params_of, through_file, train
from tests.table import OPTIMIZERS

SHAPES = [(41, 101), (3,)]  # 16 blocks and a part of one; and a tensor too small for 8 bits
MOMENTS = {"exp_avg": "signed", "exp_avg_sq": "squared"}
ERRORS = {torch.float32: 0, torch.bfloat16: 2**-8, torch.int8: 1 / 126}  # of a conversion, beside a block's largest


def adamw(dtype=torch.float32, device="cpu", steps=0, shapes=SHAPES, **options):
    optimizer = steepest.AdamW(make_params(device, dtype, shapes), **options)
    train(optimizer, range(steps))
    return optimizer


def moment(state, name):
    return state[name].cpu().double().flatten() if name in state else slot(state, name, MOMENTS[name])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"state_dtype": torch.int8, "max_grad_norm": 1.0, "ema_decay": 0.9}),
        (torch.bfloat16, {"state_dtype": torch.float32, "rounding": "compensated"}),
        (torch.float16, {"state_dtype": torch.int8, "rounding": "compensated"}),
        (torch.float16, {"state_dtype": torch.bfloat16}),
        (torch.float64, {"state_dtype": torch.int8}),
        (torch.bfloat16, {"state_dtype": torch.int4, "max_grad_norm": 1.0, "clip_by": "tensor", "ema_decay": 0.9}),
    ],
    ids=str,
)
@pytest.mark.slow_in_interpreter
def test_a_resumed_run_is_bit_identical(backend, dtype, options):
    def start():
        optimizer = adamw(dtype, backend.device, backend=backend.name, **options)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run(optimizer, scheduler, steps):
        for step in steps:
            train(optimizer, [step])
            scheduler.step()

    first, resumed = start(), start()
    run(*first, range(2))
    weights, *saved = through_file([params_of(first[0]), *(part.state_dict() for part in first)])
    for param, weight in zip(params_of(resumed[0]), weights, strict=True):
        param.detach().copy_(weight)
    for part, state_dict in zip(resumed, saved, strict=True):
        part.load_state_dict(state_dict)
    run(*first, [2])
    run(*resumed, [2])
    assert_identical(snapshot(resumed[0]), snapshot(first[0]))


@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
def test_every_optimizer_reloads_its_codes_and_hands_its_state_to_torchs_class(case):
    params, copies = make_params(shapes=SHAPES), make_params(shapes=SHAPES)
    ours, reloaded = (case.ours(params, state_dtype=torch.int8) for _ in range(2))
    train(ours, range(3))
    reloaded.load_state_dict(through_file(ours.state_dict()))
    assert_identical(snapshot(reloaded), snapshot(ours))

    theirs = case.torchs(copies)
    theirs.load_state_dict(through_file(ours.torch_state_dict()))
    for copy, param in zip(copies, params, strict=True):
        copy.detach().copy_(param)
    train(ours, [3])
    train(theirs, [3])
    torch.testing.assert_close(params, copies)


@pytest.mark.parametrize(
    ("state_dtype", "size"), [(torch.bfloat16, 4), (torch.int8, 2 + 8 / BLOCK), (torch.int4, 1 + 12 / BLOCK)], ids=str
)
def test_the_file_is_as_small_as_the_state(state_dtype, size):
    file = io.BytesIO()
    torch.save(adamw(steps=1, shapes=[(500, 500)], state_dtype=state_dtype).state_dict(), file)
    assert file.tell() / 500**2 == pytest.approx(size, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_state_takes_no_trip_through_the_parameters_dtype(backend, dtype):
    saved = adamw(steps=2).state_dict()
    optimizer = adamw(dtype, backend.device, state_dtype=torch.float32, backend=backend.name)
    optimizer.load_state_dict(saved)
    for index, name in itertools.product(range(2), MOMENTS):
        assert torch.equal(optimizer.state_dict()["state"][index][name].cpu(), saved["state"][index][name])


@pytest.mark.parametrize("target", ERRORS, ids=str)
def test_torchs_checkpoint_is_converted(backend, target):
    theirs = torch.optim.AdamW(make_params(shapes=SHAPES))
    train(theirs, range(3))
    assert_converted(backend, theirs.state_dict(), target)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ERRORS, 2)), ids=str)
def test_a_checkpoint_with_another_state_dtype_is_converted(backend, source, target):
    assert_converted(backend, through_file(adamw(steps=3, state_dtype=source).state_dict()), target)


def assert_converted(backend, saved, target):
    optimizer = adamw(device=backend.device, state_dtype=target, backend=backend.name)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["state_dtype"] == target
    state = optimizer.state[params_of(optimizer)[0]]
    assert [value.dtype for value in state.values() if value.shape == SHAPES[0]] == [target, target]
    for name in MOMENTS:
        expected = moment(saved["state"][0], name)
        largest = block_max(expected).repeat_interleave(BLOCK)[: len(expected)]
        assert ((moment(state, name) - expected).abs() <= (ERRORS[target] + 1e-6) * largest).all()
    train(optimizer, [3])
    assert state["step"] == 4


def test_state_dtype_may_change_between_steps():
    optimizer, reference = adamw(steps=2), adamw(steps=4)
    state = optimizer.state[params_of(optimizer)[0]]
    for step, (state_dtype, entries) in enumerate([(torch.int8, 5), (torch.bfloat16, 3)], start=2):
        optimizer.param_groups[0]["state_dtype"] = state_dtype
        train(optimizer, [step])
        assert len(state) == entries
    torch.testing.assert_close(params_of(optimizer), params_of(reference), rtol=0, atol=1e-4)


def test_torch_state_dict_has_torchs_keys_and_leaves_the_optimizer_compact():
    optimizer = adamw(torch.bfloat16, steps=2, state_dtype=torch.int8, rounding="compensated")
    before = snapshot(optimizer)
    state = optimizer.torch_state_dict()["state"][0]
    assert state.keys() == {"step", *MOMENTS}
    for name in MOMENTS:
        expected = moment(optimizer.state_dict()["state"][0], name)
        torch.testing.assert_close(moment(state, name), expected, rtol=2**-8, atol=0)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["state_dtype"] == torch.int8


def format_1(algorithm, second_moment):
    """Written out, so that a change of the format fails here. Each block has every code."""
    codes = torch.arange(-128, 128, dtype=torch.int8).repeat(16)
    state = {
        "step": torch.tensor(9.0, dtype=torch.float64),
        "exp_avg_codes": codes.clamp(min=-127),
        "exp_avg_scales": torch.arange(1.0, 17.0),
        f"{second_moment}_codes": codes,
        f"{second_moment}_scales": torch.arange(2.0, 18.0),
    }
    group = {
        "params": [0],
        "lr": 0.5,
        "betas": (0.5, 0.75),
        "eps": 1.0,
        "weight_decay": 0.0,
        "state_dtype": torch.int8,
        "rounding": "stochastic",
        "steepest_format": 1,
        "steepest_algorithm": algorithm,
    }
    return {"state": {0: state}, "param_groups": [group]}


@pytest.mark.parametrize(
    ("algorithm", "name", "holds"), [("AdamW", "exp_avg_sq", "squared"), ("Adamax", "exp_inf", "positive")]
)
def test_a_format_1_checkpoint_means_what_the_docs_say(backend, algorithm, name, holds):
    saved = format_1(algorithm, name)
    first, second = slot(saved["state"][0], "exp_avg", "signed"), slot(saved["state"][0], name, holds)
    param = torch.zeros(4096, device=backend.device)
    optimizer = getattr(steepest, algorithm)([param], state_dtype=torch.int8, backend=backend.name)
    optimizer.load_state_dict(saved)
    expanded = optimizer.torch_state_dict()["state"][0]
    torch.testing.assert_close(expanded["exp_avg"].cpu().double(), first, rtol=2e-6, atol=0)
    torch.testing.assert_close(expanded[name].cpu().double(), second, rtol=2e-6, atol=0)

    param.grad = torch.zeros_like(param)
    optimizer.step()
    divisor = (0.75 * second / (1 - 0.75**10)).sqrt() + 1 if algorithm == "AdamW" else (0.75 * second).clamp(min=1)
    torch.testing.assert_close(param.cpu().double(), -0.25 * first / (1 - 0.5**10) / divisor, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("exp_avg_scales", lambda scales: scales[:-1], "must be 17 numbers"),
        ("exp_avg_scales", lambda scales: None, "needs int8 codes and float32 scales"),
        ("exp_avg_scales", torch.Tensor.bfloat16, "needs int8 codes and float32 scales"),
        ("exp_avg_codes", lambda codes: None, "needs int8 codes and float32 scales"),
        ("exp_avg_codes", torch.Tensor.float, "needs int8 codes and float32 scales"),
        ("exp_avg_codes", torch.Tensor.t, "has shape"),
    ],
)
def test_damaged_codes_are_refused_and_change_nothing(key, damage, message):
    saved = through_file(adamw(steps=1, state_dtype=torch.int8).state_dict())
    saved["state"][0][key] = damage(saved["state"][0][key])
    optimizer = adamw(steps=2, state_dtype=torch.int8)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("source", "target"), list(itertools.product([torch.bfloat16, torch.int8], repeat=2)), ids=str)
def test_saving_and_loading_hold_no_float32_copy_of_the_state(source, target, tmp_path):
    shapes, count = [(8192,)] * 32, 2 * 32 * 8192
    saver, loader = adamw(steps=1, shapes=shapes, state_dtype=source), adamw(shapes=shapes, state_dtype=target)
    assert peak_bytes(lambda: torch.save(saver.state_dict(), tmp_path / "optimizer.pt")) < count / 10
    saved = torch.load(tmp_path / "optimizer.pt", weights_only=True)
    assert target.itemsize <= peak_bytes(lambda: loader.load_state_dict(saved)) / count < target.itemsize + 1


def test_one_large_tensor_is_converted_piece_by_piece():
    shapes = [(8_000_001,)]
    values = torch.linspace(1, 2, shapes[0][0])
    saved = adamw(shapes=[(1,)]).state_dict() | {"state": {0: {"step": 1, "exp_avg": values, "exp_avg_sq": values}}}
    optimizer = steepest.AdamW([torch.empty(shapes[0])], state_dtype=torch.int8)
    assert peak_bytes(lambda: optimizer.load_state_dict(saved)) < values.nbytes
    assert (optimizer.torch_state_dict()["state"][0]["exp_avg"] - values).abs().max() < 1e-3


def test_8_bit_state_can_be_widened_pruned_and_coded_again():
    (param,) = make_params(shapes=[(200, 50)])
    optimizer = steepest.AdamW([param], state_dtype=torch.int8)
    train(optimizer, range(2))
    expected = slot(optimizer.state[param], "exp_avg", "signed").view(200, 50)[::2]
    optimizer.param_groups[0]["state_dtype"] = torch.float32
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state[param].update({key: x[::2].clone() for key, x in optimizer.state[param].items() if x.ndim})
    param.data, optimizer.param_groups[0]["state_dtype"] = param.data[::2].clone(), torch.int8
    param.grad = torch.zeros_like(param)
    optimizer.step()
    found = slot(optimizer.state[param], "exp_avg", "signed").view(100, 50)
    assert (found - 0.9 * expected).norm() < 0.02 * expected.norm()
