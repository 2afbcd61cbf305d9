"""What `step_in_backward` cannot honour is an error, before any weight is written."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import steepest
from tests.compact import assert_identical, snapshot
from tests.optim.in_backward import Net, loop


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_grad_norm": 1.0}, "need every gradient"),
        ({"skip_nonfinite": True}, "need every gradient"),
        ({"differentiable": True}, "cannot record"),
        ({"fused": True}, "GradScaler"),
    ],
    ids=str,
)
def test_what_it_cannot_honour_is_refused_with_the_reason(options, reason):
    model = Net()
    with pytest.raises(ValueError, match=reason):
        steepest.step_in_backward(steepest.AdamW(model, **options))
    model(0).backward()
    assert model.first.weight.grad is not None  # no hook was left behind


def test_clipping_that_a_checkpoint_brings_is_refused_before_any_update():
    model = Net()
    optimizer = steepest.AdamW(model)
    steepest.step_in_backward(optimizer)
    optimizer.load_state_dict(steepest.AdamW(model, max_grad_norm=1.0).state_dict())
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="need every gradient"):
        model(0).backward()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("accumulation_steps", [0, -1, 1.5, "2", None])
def test_accumulation_steps_must_be_a_count(accumulation_steps):
    with pytest.raises(ValueError, match="accumulation_steps must be a whole number"):
        steepest.step_in_backward(steepest.AdamW(Net()), accumulation_steps)


def test_torchs_optimizer_is_refused():
    with pytest.raises(TypeError, match="takes a steepest optimizer"):
        steepest.step_in_backward(torch.optim.AdamW(Net().parameters()))


def test_several_ranks_are_refused(monkeypatch):
    optimizer = steepest.AdamW(Net())
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="before the ranks have averaged"):
        steepest.step_in_backward(optimizer)


def test_a_backward_pass_too_many_names_the_parameter_and_updates_nothing():
    model = Net()
    optimizer = steepest.AdamW(model)
    steepest.step_in_backward(optimizer)
    model(1).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"'first\.weight' has been updated.*call step\(\)"):
        model(1).backward()
    assert_identical(snapshot(optimizer), before)


def test_a_backward_pass_inside_ema_weights_is_refused():
    model = Net()
    optimizer = steepest.AdamW(model, ema_decay=0.9)
    steepest.step_in_backward(optimizer)
    loop(model, optimizer, [0])
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        model(1).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_scaled_loss_is_refused_before_any_weight_is_written(reentrant):
    model, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu")
    optimizer, inputs = steepest.SGD(model, lr=0.1), torch.ones(3, requires_grad=True)
    before = snapshot(optimizer)
    with steepest.step_in_backward(optimizer):
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(checkpoint(model, inputs, use_reentrant=reentrant).sum()).backward()
        assert_identical(snapshot(optimizer), before)
        optimizer.zero_grad()
        scaler.scale(nn.Linear(3, 3)(inputs).sum()).backward()  # of another model
        expected = model.bias.detach() - 0.1
        torch.amp.GradScaler("cpu", enabled=False).scale(model(inputs).sum()).backward()
    torch.testing.assert_close(model.bias.detach(), expected)


@pytest.mark.parametrize(
    "late",
    [
        lambda model, _: clip_grad_norm_(model.parameters(), 1.0),
        lambda model, _: nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(2.0)),
        lambda _, optimizer: optimizer.grad_norm(),
        lambda _, optimizer: optimizer.scale_grads(0.5),
    ],
)
def test_clipping_after_the_backward_pass_is_an_error(late):
    model, other = Net(), Net()
    with steepest.step_in_backward(optimizer := steepest.SGD(model)):
        (model(0) + other(0)).backward()
        with pytest.raises(RuntimeError, match=r"too late.*'\w+'.*clip_by='tensor'"):
            late(model, optimizer)
        late(other, steepest.SGD(other))
        optimizer.step()
    model(0).backward()
    late(model, optimizer)
