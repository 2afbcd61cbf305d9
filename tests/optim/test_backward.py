"""`step_in_backward` gives the results of an ordinary loop, without holding the gradients."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import steepest
from tests.compact import assert_identical, peak_bytes, snapshot
from tests.optim.in_backward import Net, loop
from tests.support import assert_same
from tests.table import OPTIMIZERS


def twins(make_optimizer, model=None):
    model = Net() if model is None else model
    return [(each, make_optimizer(each)) for each in (model, copy.deepcopy(model))]


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize("case", OPTIMIZERS, ids=str)
@pytest.mark.usefixtures("float64_default")
def test_the_weights_are_those_of_torchs_ordinary_loop(case, accumulation_steps):
    model = Net()
    twin = copy.deepcopy(model)
    optimizer = case.ours(model)
    with steepest.step_in_backward(optimizer, accumulation_steps):
        loop(model, optimizer, range(4), accumulation_steps)
    loop(twin, case.torchs(twin.parameters()), range(4), accumulation_steps)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": torch.int8}, {"state_dtype": torch.int4}, {"rounding": "compensated", "ema_decay": 0.9}],
    ids=["int8", "int4", "compensated"],
)
def test_the_rounding_noise_is_that_of_an_ordinary_step(backend, options):
    model = Net(64).to(backend.device, torch.bfloat16)
    ours, plain = twins(lambda each: steepest.AdamW(each, backend=backend.name, **options), model)
    with steepest.step_in_backward(ours[1], 2):
        loop(*ours, range(2), 2)
    loop(*plain, range(2), 2)
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_a_gradient_is_kept_until_its_last_pass_and_then_freed():
    model = Net()
    before, optimizer = model.first.weight.detach().clone(), steepest.SGD(model, lr=0.1)
    steepest.step_in_backward(optimizer, accumulation_steps=2)
    model(0).backward()
    assert model.first.weight.grad is not None
    assert torch.equal(model.first.weight, before)
    model(1).backward()
    assert model.first.weight.grad is None
    assert not torch.equal(model.first.weight, before)
    assert model.sometimes.grad is not None
    optimizer.step()
    assert model.sometimes.grad is None
    assert model.never not in optimizer.state


def test_an_early_step_uses_the_gradients_so_far():
    """As at the end of an epoch whose batches do not divide evenly."""
    ours, plain = twins(steepest.AdamW)
    steepest.step_in_backward(ours[1], accumulation_steps=3)
    for each in (ours, plain):
        loop(*each, [0], accumulation_steps=2)
        loop(*each, [1], accumulation_steps=3)
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_groups_a_scheduler_and_a_loaded_checkpoint_are_followed():
    def make(model):
        return steepest.AdamW([{"params": model.first, "lr": 0.1}, {"params": [("scale", model.sometimes)]}])

    ours, plain = twins(make)
    steepest.step_in_backward(ours[1])
    for model, optimizer in (ours, plain):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loop(model, optimizer, [0])
        saved = copy.deepcopy(optimizer.state_dict())
        for step in range(1, 6):
            loop(model, optimizer, [step])
            scheduler.step()
            if step == 2:
                optimizer.load_state_dict(saved)
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_parameters_that_are_added_or_thawed_later_are_stepped_by_step():
    ours, plain = twins(lambda model: steepest.AdamW([model.first.weight, model.frozen]))
    steepest.step_in_backward(ours[1])
    for model, optimizer in (ours, plain):
        model.frozen.requires_grad_(True)
        optimizer.add_param_group({"params": [model.sometimes]})
        loop(model, optimizer, range(4))
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_a_closure_and_activation_checkpointing_work():
    ours, plain = twins(steepest.AdamW)
    steepest.step_in_backward(ours[1])
    ours[1].step(lambda: checkpoint(ours[0], 0, use_reentrant=False).backward())
    loop(*plain, [0])
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_a_sparse_gradient_is_stepped():
    embedding = nn.Embedding(5, 3, sparse=True)
    expected = embedding.weight.detach() - torch.tensor([0, 1, 0, 0.5, 0])[:, None]
    with steepest.step_in_backward(steepest.SGD(embedding, lr=0.5)):
        embedding(torch.tensor([1, 1, 3])).sum().backward()
    torch.testing.assert_close(embedding.weight.detach(), expected)


def test_removing_the_handle_brings_back_the_ordinary_step():
    model = Net()
    before, optimizer = model.first.weight.detach().clone(), steepest.SGD(model, lr=0.1)
    with steepest.step_in_backward(optimizer) as handle:
        pass
    model(0).backward()
    assert torch.equal(model.first.weight, before)
    optimizer.step()
    torch.testing.assert_close(model.first.weight.detach(), before - 0.1 * model.first.weight.grad)

    steepest.step_in_backward(optimizer)
    handle.remove()  # the old handle has no hold on the new hooks
    with pytest.raises(RuntimeError, match="already steps in backward"):
        steepest.step_in_backward(optimizer)


def test_the_peak_falls_by_nearly_all_of_the_gradients():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(32)))
    optimizer, inputs = steepest.AdamW(model), torch.randn(1, 128)

    def step():
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    ordinary = peak_bytes(step)
    with steepest.step_in_backward(optimizer):
        step()
        assert ordinary - peak_bytes(step) > 0.95 * sum(param.nbytes for param in model.parameters())


def thaw(optimizer, weight):
    weight.requires_grad_()


def add(optimizer, weight):
    optimizer.add_param_group({"params": [weight.requires_grad_()]})


def insert_in_front(optimizer, weight):
    optimizer.param_groups.insert(0, optimizer.param_groups[0] | {"params": [weight.requires_grad_()]})


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize("join", [thaw, add, insert_in_front])
def test_a_parameter_that_joins_later_needs_no_zero_grad(backend, join, accumulation_steps):
    first, late = torch.zeros(1, device=backend.device, requires_grad=True), torch.zeros(1, device=backend.device)
    optimizer = steepest.SGD([first, late] if join is thaw else [first], lr=1, backend=backend.name)
    steepest.step_in_backward(optimizer, accumulation_steps)
    join(optimizer, late)
    optimizer.param_groups[-1]["lr"] = 2 if join is insert_in_front else 1
    for step in range(4):
        for _ in range(accumulation_steps):
            ((first + late) / accumulation_steps).backward()
        assert (late.grad is None) == (step > 0 or join is insert_in_front)  # it is hooked as soon as it is seen
        optimizer.step()
    assert (first.item(), late.item()) == (-8 if join is insert_in_front else -4, -4)


def test_a_parameter_that_has_left_the_optimizer_is_not_stepped():
    kept, dropped = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = steepest.SGD([{"params": [dropped]}, {"params": [kept], "lr": 2}], lr=1)
    steepest.step_in_backward(optimizer)
    del optimizer.param_groups[0]
    (kept + dropped).backward()
    optimizer.step()
    assert (kept.item(), dropped.item(), dropped.grad.item()) == (-2, 0, 1)


@pytest.mark.parametrize("whole_step", [False, True])
def test_backward_may_be_called_inside_torch_compile(backend, whole_step):
    ours, plain = twins(lambda model: steepest.AdamW(model, backend=backend.name), nn.Linear(3, 3).to(backend.device))
    inputs = torch.randn(4, 3, device=backend.device)

    def iteration(model, optimizer):
        model(inputs).square().mean().backward()
        if whole_step:
            optimizer.step()

    torch.compiler.reset()
    steepest.step_in_backward(ours[1])
    for run, (model, optimizer) in ((torch.compile(iteration, backend="aot_eager"), ours), (iteration, plain)):
        for _ in range(3):
            run(model, optimizer)
            if not whole_step:
                optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(snapshot(ours[1]), snapshot(plain[1]))


@pytest.mark.parametrize("grad_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("of_the_model", [True, False])
@pytest.mark.parametrize("dropped", [1, 2])
def test_zero_grad_starts_the_window_again(of_the_model, set_to_none, grad_dtype, dropped):
    ours, plain = twins(lambda model: steepest.AdamW(model, grad_dtype=grad_dtype), Net(64))
    steepest.step_in_backward(ours[1], 3)
    for model, optimizer in ours, plain:
        for batch in range(dropped):
            model(batch).backward()
        (model if of_the_model else optimizer).zero_grad(set_to_none)
        loop(model, optimizer, range(2), 3)
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_after_zero_grad_a_parameter_that_has_been_stepped_takes_another_gradient():
    ours, plain = twins(steepest.AdamW)
    steepest.step_in_backward(ours[1])
    for batch in range(3):
        ours[0](batch).backward()
        ours[1].zero_grad()
    loop(*plain, range(3))
    assert_identical(snapshot(ours[1]), snapshot(plain[1]))


def test_weights_that_are_chunks_of_one_tensor_are_stepped_as_in_the_ordinary_loop():
    start, inputs, found = torch.randn(12, 4), torch.randn(2, 4, requires_grad=True), []
    for in_backward in False, True:
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
        model.load_state_dict(dict(zip(model.state_dict(), start.clone().chunk(3), strict=True)), assign=True)
        optimizer = steepest.SGD(model, lr=0.01)
        if in_backward:
            steepest.step_in_backward(optimizer)
        model(inputs).sum().backward()
        assert all((param.grad is None) == in_backward for param in model.parameters())
        optimizer.step()
        found.append(snapshot(optimizer))
    assert_identical(*found)


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
@pytest.mark.parametrize(
    "options", [{"max_grad_norm": math.inf}, {"max_grad_norm": 0.01, "clip_by": "tensor"}], ids=str
)
def test_many_small_tensors_some_of_them_unused_are_stepped_as_in_the_ordinary_loop(quick_backend, name, options):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(200))).to(quick_backend.device, torch.bfloat16)
    options = options | {"backend": quick_backend.name, "weight_decay": 0.1, "ema_decay": 0.9}
    ours, plain = twins(lambda each: getattr(steepest, name)(each, **options), model)
    steepest.step_in_backward(ours[1])
    for model, optimizer in ours, plain:
        for step in range(3):
            layers = [layer for index, layer in enumerate(model) if (index + step) % 7]
            sum(layer(model[0].bias.new_ones(4)).square().sum() for layer in layers).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*[[*each.parameters()] for each, _ in (ours, plain)])
    torch.testing.assert_close(*[each.ema_state_dict(model) for model, each in (ours, plain)])
    reports = [optimizer.last_step for _, optimizer in (ours, plain)]
    torch.testing.assert_close(*[[each.grad_norm, each.clipped, *each.grad_norms.values()] for each in reports])


def test_the_weights_are_freed_without_remove():
    model = Net()
    steepest.step_in_backward(optimizer := steepest.AdamW(model))
    loop(model, optimizer, range(2))
    alive = [weakref.ref(each) for each in (optimizer, *model.parameters())]
    del model, optimizer
    assert [each() for each in alive] == [None] * len(alive)
