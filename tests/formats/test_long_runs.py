"""Rounding noise over many steps: it does not repeat, and it does not swamp a slot with a long memory."""

import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import steepest
from tests.support import make_params, train
from tests.table import Case

SIZE = 4096
PLACE = 2.0**-7  # between bfloat16's neighbours of 1.5


def moves_in_rounds(backend, rounds, steps, gradient, **arguments):
    """How many last places each weight falls, with a new optimizer for each round."""
    param = torch.full((SIZE,), 1.5, dtype=torch.bfloat16, device=backend.device)
    for _ in range(rounds):
        optimizer = steepest.SGD([param], backend=backend.name, **arguments)
        for _ in range(steps):
            param.grad = gradient().to(param)
            optimizer.step()
    return (1.5 - param.double()) / PLACE


def assert_binomial(moves, draws, chance):
    assert moves.mean().item() == pytest.approx(draws * chance, rel=0.05)
    assert moves.var().item() == pytest.approx(draws * chance * (1 - chance), rel=0.25)


@pytest.mark.parametrize("spread", [0.1, 0.01])
def test_a_new_optimizer_for_each_round_draws_new_noise(backend, spread):
    rounds, steps, lr = (10, 2, 2e-3) if backend.name == "triton" and backend.device == "cpu" else (200, 5, 1e-4)
    moves = moves_in_rounds(backend, rounds, steps, lambda: 1 + spread * torch.randn(SIZE), lr=lr)
    assert_binomial(moves, rounds * steps, lr / PLACE)


def test_each_round_draws_new_noise_for_the_decay_of_weights_with_a_zero_gradient(backend):
    unused = torch.arange(SIZE) % 3 == 0
    gradient = lambda: 1e-6 * torch.randn(SIZE).masked_fill(unused, 0)  # noqa: E731
    moves = moves_in_rounds(backend, 16, 1, gradient, lr=1e-3, weight_decay=1.0)
    assert_binomial(moves[unused], 16, 1.5e-3 / PLACE)


def test_each_round_draws_new_noise_for_the_one_row_that_has_a_gradient(backend):
    moves = moves_in_rounds(backend, 16, 1, lambda: (1 + 0.3 * torch.randn(SIZE)) * (torch.arange(SIZE) < 250), lr=2e-3)
    assert moves[:250].var().item() == pytest.approx(16 * 0.256 * 0.744, rel=0.35)


LONG_MEMORIES = [
    (Case("AdEMAMix", {}), {"exp_avg_slow": torch.float32}),
    (Case("Adam", {"amsgrad": True}), dict.fromkeys(["exp_avg_sq", "max_exp_avg_sq"], torch.bfloat16)),
    (Case("Adam", {"betas": (0.999, 0.9999)}), dict.fromkeys(["exp_avg", "exp_avg_sq"], torch.bfloat16)),
    (Case("Adagrad", {}), {"sum": torch.bfloat16}),
    (Case("Adadelta", {}), dict.fromkeys(["square_avg", "acc_delta"], torch.bfloat16)),
    (Case("Adadelta", {"rho": 0.999}), dict.fromkeys(["square_avg", "acc_delta"], torch.float32)),
    (Case("SGD", {"momentum": 0.9999}), {"momentum_buffer": torch.float32}),
]
long_memories = pytest.mark.parametrize(("case", "dtypes"), LONG_MEMORIES, ids=[str(case) for case, _ in LONG_MEMORIES])


@long_memories
@pytest.mark.slow
def test_after_40_000_steps_of_noise_compact_state_is_within_a_tenth_of_float32(case, dtypes):
    params = [torch.zeros(SIZE) for _ in range(4)]
    formats = zip(params, (torch.float32, torch.bfloat16, torch.int8, torch.int4), strict=True)
    optimizer = case.ours([{"params": [param], "state_dtype": dtype} for param, dtype in formats])
    grad, scales = torch.empty(SIZE), (0.5 * torch.randn(SIZE)).exp()
    for step in range(40_000):
        grad.normal_().mul_(scales)
        for param in params if step in (0, 39_999) else ():
            param.zero_().grad = grad  # so the weights end as the last update
        optimizer.step()
    exact, *compact = ({"update": param, **optimizer.state[param]} for param in params)
    for found in compact:
        is_coarse = any(key.endswith("4") for key in found)  # then short memories make each update noisy
        for key in dtypes if is_coarse else ("update", *dtypes):
            assert (found[key].float() - exact[key]).norm() < 0.1 * exact[key].norm(), key


@long_memories
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, torch.int8), (torch.float32, torch.int4), (torch.bfloat16, None)],
    ids=str,
)
def test_a_long_memory_keeps_more_bits_and_explain_says_so(backend, case, dtypes, dtype, state_dtype):
    (param,) = make_params(backend.device, dtype, [(SIZE,)])
    optimizer = case.ours([param], state_dtype=state_dtype, backend=backend.name)
    train(optimizer, [0])
    assert {key: optimizer.state[param][key].dtype for key in dtypes} == dtypes
    for key, kept in dtypes.items():
        assert (f"{key}: kept in {str(kept).removeprefix('torch.')}" in optimizer.explain()) == (
            kept != dtype or dtype == torch.float32
        )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize(("name", "key"), [("AdEMAMix", "exp_avg_slow"), ("Adagrad", "sum")])
def test_a_checkpoint_that_holds_such_a_slot_in_8_bits_is_widened(name, key, distributed, monkeypatch, tmp_path):
    model = torch.nn.Linear(64, 64, bias=False)
    with monkeypatch.context() as patch:
        slots = getattr(steepest.rules, name)().slots()
        narrow = {key: dataclasses.replace(slot, narrowest=torch.int8) for key, slot in slots.items()}
        patch.setattr(getattr(steepest.rules, name), "slots", lambda _: narrow)
        patch.setattr("steepest.optim.spare_plan.take", lambda kind: None)  # a plan knows the class as it was
        old = getattr(steepest, name)(model, state_dtype=torch.int8)
        train(old, range(2))
        saved, expected = get_optimizer_state_dict(model, old), old.torch_state_dict()["state"][0][key]
        assert f"{key}_codes" in saved["state"]["weight"]
    if distributed:
        dcp.save(saved, checkpoint_id=tmp_path / "old")
        dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
        saved = torch.load(tmp_path / "whole.pt")
    model.zero_grad()
    optimizer = getattr(steepest, name)(model, state_dtype=torch.int8)
    set_optimizer_state_dict(model, optimizer, saved)
    torch.testing.assert_close(optimizer.state[model.weight][key].float(), expected, rtol=2**-8, atol=0)


def test_a_decay_that_is_a_tensor_counts_too():
    (param,) = make_params(shapes=[(SIZE,)])
    optimizer = steepest.Adam([param], betas=(torch.tensor(0.9999), torch.tensor(0.9)), state_dtype=torch.int8)
    train(optimizer, [0])
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq_codes", "exp_avg_sq_scales"}
