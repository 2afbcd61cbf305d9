"""The average's warm-up, its state dict, and how it gets into the model."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import steepest
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.interrupting import interrupted
from tests.support import BITWISE, FLOAT64_ROUNDING, make_params, set_grads, through_file, train


def test_by_default_a_short_run_leaves_little_of_the_first_weights():
    optimizer = steepest.SGD([param := torch.ones((), dtype=torch.float64)], lr=1, ema_decay=0.999)
    for step in range(50):
        param.grad = torch.full_like(param, step == 0)
        optimizer.step()
    with optimizer.ema_weights():
        assert param.item() == pytest.approx(math.prod((1 + t) / (10 + t) for t in range(1, 51)))


def test_the_warm_up_comes_back_from_a_checkpoint_and_needs_an_average():
    first, second = steepest.SGD(make_params(), ema_decay=0.9, ema_warmup=False), steepest.SGD(make_params())
    second.load_state_dict(through_file(first.state_dict()))
    assert second.param_groups[0]["ema_warmup"] is False
    with pytest.raises(ValueError, match="pass ema_decay too"):
        steepest.SGD(make_params(), ema_warmup=True)


def tied_model(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1)).to(dtype)
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_state_dict_is_that_inside_ema_weights_and_the_model_is_not_touched(dtype):
    model = tied_model(dtype)
    optimizer = steepest.SGD([{"params": model[:3]}, {"params": model[3], "ema_decay": None}], 0.5, ema_decay=0.9)
    assert_close(optimizer.ema_state_dict(model), model.state_dict(), **BITWISE)
    train(optimizer, range(3))
    versions = [param._version for param in model.parameters()]
    found = optimizer.ema_state_dict(model)
    assert [param._version for param in model.parameters()] == versions
    with optimizer.ema_weights():
        expected = copy.deepcopy(model.state_dict())
    train(optimizer, [3])
    del found["3.weight"], found["3.bias"], expected["3.weight"], expected["3.bias"]  # as ever, views of the model's
    assert_close(found, expected, **BITWISE)
    assert found["0.weight"] is found["2.weight"]
    assert found._metadata == expected._metadata
    assert not any(tensor.requires_grad for tensor in found.values())


def test_it_never_gives_the_training_weights_for_the_average():
    model = tied_model()
    with pytest.raises(RuntimeError, match="pass ema_decay"):
        steepest.SGD(model).ema_state_dict(model)
    train(optimizer := steepest.SGD(model, ema_decay=0.9), [0])
    with pytest.raises(ValueError, match="none of the parameters"):
        optimizer.ema_state_dict(copy.deepcopy(model))
    model.register_state_dict_post_hook(lambda _, saved, *__: saved.update({"3.bias": saved["3.bias"].half()}))
    with pytest.raises(ValueError, match=r"changes or leaves out '3\.bias'"):
        optimizer.ema_state_dict(model)


def averaged(params, **options):
    optimizer = steepest.SGD(params, lr=0.5, ema_decay=0.5, ema_warmup=False, **options)
    for param in params:
        param.grad = torch.randn_like(param)
    averages = [param.detach() - 0.25 * param.grad for param in params]
    optimizer.step()
    return optimizer, averages


def test_the_block_keeps_the_weights_where_they_lie_and_one_copy_of_them():
    params = make_params(shapes=[*[(300, 301)] * 20, (30, 31, 3, 3), (), (0,)])
    params[-3].data = params[-3].data.contiguous(memory_format=torch.channels_last)
    optimizer, averages = averaged(params)
    before, addresses = snapshot(optimizer), [param.data_ptr() for param in params]

    def look():
        with optimizer.ema_weights(), optimizer.ema_weights():
            assert [param.data_ptr() for param in params] == addresses

    assert peak_bytes(look) < 1.2 * sum(param.nbytes for param in params)
    with optimizer.ema_weights():
        assert_close(params, averages)
    assert_identical(snapshot(optimizer), before)


OPTIMIZERS = {
    "AdamW": lambda model: steepest.AdamW(model, lr=0.1, ema_decay=0.9),
    "Muon": lambda model: steepest.Muon(model, lr=0.1, ema_decay=0.9),
    "Schedule-Free": lambda model: steepest.ScheduleFreeAdamW(model, lr=0.1),
    "both": lambda model: steepest.ScheduleFreeAdamW(model, lr=0.1, ema_decay=0.9),
}


class Run:
    """Its table edits itself in every forward pass."""

    def __init__(self, name, dtype, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Linear(4, 4), nn.Linear(4, 2)).to(dtype)
        self.optimizer = OPTIMIZERS[name](self.model)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.model(torch.tensor([step % 9, 3])).square().sum().backward()
            self.optimizer.step()
        return self

    @contextlib.contextmanager
    def evaluating(self):
        """As Lightning does, in inference mode."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if hasattr(self.optimizer, "eval"):
                self.optimizer.eval()
                stack.callback(self.optimizer.train)
            if self.optimizer.defaults["ema_decay"]:
                stack.enter_context(self.optimizer.ema_weights())
            yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_neither_an_evaluation_nor_a_checkpoint_inside_it_changes_the_run(name, dtype, order):
    unbroken, first, second = Run(name, dtype).train(range(6)), Run(name, dtype).train(range(3)), Run(name, dtype, 1)
    with first.evaluating():
        first.model(torch.arange(9))
        saved = through_file([first.model.state_dict(), first.optimizer.state_dict()])
    for part, state in list(zip((second.model, second.optimizer), saved, strict=True))[::order]:
        part.load_state_dict(state)
    getattr(second.optimizer, "train", bool)()
    for run in first, second:
        assert_identical(snapshot(run.train(range(3, 6)).optimizer), snapshot(unbroken.optimizer))


def test_schedule_free_goes_on_from_a_checkpoint_of_the_eval_mode_that_lacks_the_training_weights():
    first, second = Run("Schedule-Free", torch.float64).train(range(3)), Run("Schedule-Free", torch.float64, 1)
    with first.evaluating():
        weights, saved = through_file([first.model.state_dict(), first.optimizer.state_dict()])
    for state in saved["state"].values():
        del state["training_weights"]
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(saved)
    second.optimizer.train()
    assert_close(snapshot(second.optimizer), snapshot(first.optimizer), **FLOAT64_ROUNDING)


def test_torchs_class_loads_a_checkpoint_with_the_average_of_a_parameter_that_was_never_stepped():
    ours, theirs = steepest.AdamW(params := make_params(), ema_decay=0.9), torch.optim.AdamW(make_params())
    set_grads(params[:1], 0)
    ours.step()
    theirs.load_state_dict(through_file(ours.state_dict()))
    for optimizer in ours, theirs:
        train(optimizer, [1])
    assert_close(params[1], theirs.param_groups[0]["params"][1])


def test_loading_inside_the_block_is_refused():
    optimizer, _ = averaged(make_params())
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        optimizer.load_state_dict(optimizer.state_dict())


def test_a_cast_there_and_back_inside_changes_nothing():
    model = nn.Linear(3, 2)
    optimizer, _ = averaged(list(model.parameters()))
    before = snapshot(optimizer)
    with optimizer.ema_weights():
        model.half().float()
    assert_identical(snapshot(optimizer), before)


def test_an_interrupt_at_any_line_puts_weights_and_averages_back():
    optimizer, _ = averaged([*make_params(shapes=[(70_000,)]), *make_params(dtype=torch.bfloat16, shapes=[(2,)])])
    before, line = snapshot(optimizer), 0

    def look():
        with optimizer.ema_weights():
            pass

    while interrupted(look, line := line + 1):
        assert_identical(snapshot(optimizer), before)
    assert line > 100


def test_an_edit_of_a_frozen_weight_inside_is_undone_too():
    model = tied_model()
    model[3].requires_grad_(False)
    optimizer, before = steepest.SGD(model, ema_decay=0.9), copy.deepcopy(model.state_dict())
    with optimizer.ema_weights():
        model[3].weight.data.add_(1)  # as merging a LoRA does
    assert_close(model.state_dict(), before, **BITWISE)
    assert not optimizer.state


def test_an_average_that_is_loaded_after_such_a_checkpoint_can_be_evaluated():
    first, second = Run("AdamW", torch.float32).train(range(3)), Run("AdamW", torch.float32, 1)
    with first.evaluating():
        weights, saved = through_file([first.model.state_dict(), first.optimizer.state_dict()])
        expected = first.model(torch.arange(9))
    second.optimizer.load_state_dict(saved)
    second.model.load_state_dict(weights)
    with torch.no_grad():
        assert_close(second.model(torch.arange(9)), expected, **BITWISE)
    assert_identical(snapshot(second.train([3]).optimizer), snapshot(first.train([3]).optimizer))
    assert not nn.modules.module._global_forward_pre_hooks
