"""With `grad_dtype`, everything else keeps its meaning."""

import copy
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import steepest
from tests.compact import assert_identical, snapshot
from tests.gradients.support import arrive, held, is_quantized
from tests.support import BITWISE, make_params, through_file
from tests.table import EVERY, Case

INT8 = {"grad_dtype": torch.int8}


def assert_steps_as_with_the_decoded_values(case, backend, params, tolerance=None, **options):
    twins = copy.deepcopy(params)
    ours, plain = case.ours(params, backend=backend.name, **INT8 | options), case.ours(twins, **options)
    for _ in range(2):
        for param, twin in zip(params, twins, strict=True):
            for _ in range(2):
                arrive(param, torch.randn_like(param))
            assert is_quantized(param) == (param.numel() >= 4096)
            twin.grad = param.grad.clone()
        for optimizer in ours, plain:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(params, twins, **tolerance or {})
    if "max_grad_norm" in options:
        torch.testing.assert_close(ours.last_step.grad_norm, plain.last_step.grad_norm, rtol=1e-6, atol=0)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_rule_steps_as_with_the_decoded_values(quick_backend, case):
    params = make_params(quick_backend.device, shapes=[(65, 65), (65, 65), (6, 6)])
    tolerance = {"rtol": 0, "atol": 1e-4 if case.row.elementwise else 5e-3}
    assert_steps_as_with_the_decoded_values(case, quick_backend, params, tolerance, max_grad_norm=50.0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor"])
@pytest.mark.slow_in_interpreter
def test_it_is_fused_in_any_layout(backend, name, layout):
    params = [nn.Parameter(torch.randn(5, 4, 15, 14, device=backend.device).contiguous(memory_format=layout))]
    options = {"max_grad_norm": 10.0, "clip_by": "tensor", "ema_decay": 0.9}
    assert_steps_as_with_the_decoded_values(Case(name, {}), backend, params, **options)


@pytest.mark.parametrize("state_dtype", [None, torch.int8, torch.int4], ids=str)
def test_beside_16_bit_weights_and_compact_state(backend, state_dtype):
    params = make_params(backend.device, torch.bfloat16, [(70, 61)])
    case, tolerance = Case("AdamW", {"lr": 0.1}), {"rtol": 0.02, "atol": 0.05}
    assert_steps_as_with_the_decoded_values(case, backend, params, tolerance, state_dtype=state_dtype)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(80, 64), nn.Linear(64, 64), nn.Linear(64, 80, bias=False)
        self.head.weight = self.table.weight

    def forward(self, batch, reentrant=None):
        tokens = (torch.arange(32) * (2 * batch + 3) + batch) % 80
        inputs = self.table(tokens)
        hidden = self.hidden(inputs) if reentrant is None else checkpoint(self.hidden, inputs, use_reentrant=reentrant)
        return nn.functional.cross_entropy(self.head(hidden.tanh()) / 8, tokens.roll(1))


def loop(model, optimizer, steps, scaler=None, **arguments):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        for batch in range(3 * step, 3 * step + 3):
            scaler.scale(model(batch, **arguments)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=step % 2 == 0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def moved(model, start):
    return torch.cat([(p - q).detach().flatten() for p, q in zip(model.parameters(), start.parameters(), strict=True)])


@pytest.mark.parametrize("how", ["plain", "reentrant", "not reentrant", "compiled", "scaled", "scaled and fused"])
def test_an_accumulating_and_clipping_loop_follows_torchs(how):
    start = Tied()
    model, twin = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = steepest.SGD(model, lr=0.1, momentum=0.9, fused="fused" in how, **INT8)
    run = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    scaler = torch.amp.GradScaler("cpu", enabled="scaled" in how)
    loop(run, optimizer, range(3), scaler, reentrant={"reentrant": True, "not reentrant": False}.get(how))
    loop(twin, torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9), range(3))
    assert 0 < (moved(model, start) - moved(twin, start)).norm() < 0.02 * moved(twin, start).norm()


def test_a_whole_iteration_may_be_compiled():
    start = Tied()
    models = [copy.deepcopy(start) for _ in range(2)]
    optimizers = [steepest.SGD(each, lr=0.1, **INT8) for each in models]
    torch.compiler.reset()
    torch.compile(loop, backend="aot_eager")(models[0], optimizers[0], range(2))
    loop(models[1], optimizers[1], range(2))
    ours, expected = (moved(each, start) for each in models)
    assert (ours - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("by", ["skip_nonfinite", "scaler", "fused scaler"])
def test_a_gradient_that_is_not_finite_skips_the_step(quick_backend, by, bad):
    values = torch.randn(5000, device=quick_backend.device)
    values[4321] = bad
    optimizer, param = held(values, quick_backend.name, skip_nonfinite="scaler" not in by, fused="fused" in by)
    scaler = torch.amp.GradScaler(quick_backend.device, init_scale=4.0, enabled="scaler" in by)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert not param.any()
    assert scaler.get_scale() == (2 if "scaler" in by else 1)


@pytest.mark.parametrize("through", ["checkpoint", "pickle", "copy"])
def test_a_resumed_run_is_identical(through):
    model = Tied()
    optimizer = steepest.AdamW(model, state_dtype=torch.int4, **INT8)
    loop(model, optimizer, range(2))
    if through == "checkpoint":
        resumed = steepest.AdamW(twin := copy.deepcopy(model), state_dtype=torch.int4, grad_dtype="int8")
        resumed.load_state_dict(through_file(optimizer.state_dict()))
    else:
        both = model, optimizer
        twin, resumed = copy.deepcopy(both) if through == "copy" else pickle.loads(pickle.dumps(both))
    for each in (model, optimizer), (twin, resumed):
        loop(*each, range(2, 4))
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("own", [None, torch.int8], ids=str)
def test_a_checkpoint_leaves_the_option_as_the_loader_has_it(own):
    model = Tied()
    optimizer = steepest.AdamW(model, grad_dtype=own)
    optimizer.load_state_dict(steepest.AdamW(Tied(), grad_dtype=None if own else torch.int8).state_dict())
    model(0).backward()
    assert is_quantized(model.table.weight) == bool(own)


def test_stepping_in_backward_gives_the_same_weights_and_its_waiting_gradients_are_quantized():
    models = [model := Tied(), copy.deepcopy(model)]
    optimizers = [steepest.AdamW(each, **INT8) for each in models]
    steepest.step_in_backward(optimizers[0], 2)
    for batch in range(6):
        for each, optimizer in zip(models, optimizers, strict=True):
            each(batch).backward()
            assert each.table.weight.grad is None if batch % 2 and each is model else is_quantized(each.table.weight)
            if batch % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_identical(*map(snapshot, optimizers))


def test_it_follows_groups_that_are_added_edited_or_thawed():
    params = make_params(shapes=[(4096,)] * 4)
    params[3].requires_grad_(False)
    optimizer = steepest.SGD(params[:1])

    def quantized():
        optimizer.zero_grad()
        sum(params).sum().backward()
        optimizer.step()
        return [is_quantized(param) for param in params]

    optimizer.param_groups[0]["grad_dtype"] = "int8"
    quantized()
    optimizer.add_param_group({"params": params[1]})
    optimizer.add_param_group({"params": params[2:], **INT8})
    params[3].requires_grad_()
    assert quantized() == [True, False, True, True]
    optimizer.param_groups[0]["grad_dtype"] = None
    assert quantized() == [False, False, True, True]


def test_small_sparse_complex_and_differentiable_gradients_stay_as_they_are():
    table, small = nn.Embedding(100, 64, sparse=True), nn.Parameter(torch.randn(4095))
    complex_, dense = nn.Parameter(torch.randn(5000, dtype=torch.complex64)), nn.Parameter(torch.randn(5000))
    optimizer = steepest.SGD([table.weight, small, complex_, dense], lr=1, **INT8)
    (table(torch.tensor([3])).sum() + small.sum() + complex_.abs().sum()).backward()
    with pytest.warns(UserWarning, match="create_graph"):
        dense.square().sum().backward(create_graph=True)
    assert {type(param.grad) for param in optimizer.param_groups[0]["params"]} == {torch.Tensor}
    torch.testing.assert_close(dense.grad, 2 * dense, **BITWISE)


def test_the_functional_form_and_torchs_classes_read_such_a_gradient():
    _, param = held(torch.randn(5000))
    rule, expected = steepest.rules.SGD(lr=1), -param.grad.clone()
    new, _ = steepest.functional.update(rule, [param.detach()], [param.grad], steepest.functional.init(rule, [param]))
    torch.optim.SGD([param], lr=1, foreach=True).step()
    torch.testing.assert_close([new[0], param.detach()], [expected] * 2)


def test_the_model_keeps_no_optimizer_alive_and_loses_its_hooks_with_it():
    model = Tied()
    optimizer = steepest.AdamW(model, **INT8)
    model(0).backward()
    alive = weakref.ref(optimizer)
    del optimizer
    assert alive() is None
    model(1).backward()
    model.zero_grad()
    model(2).backward()
    assert type(model.table.weight.grad) is torch.Tensor


@pytest.mark.parametrize(
    ("options", "message"),
    [({"grad_dtype": torch.bfloat16}, "must be torch.int8 or None"), (INT8 | {"differentiable": True}, "grad_dtype")],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        steepest.AdamW(Tied(), **options)


def test_a_second_optimizer_without_the_option_names_the_first_as_the_cause_of_its_slow_step():
    (param,) = make_params(shapes=[(65, 65)])
    first, second = steepest.SGD([param], **INT8), steepest.SGD([param], lr=1.0)
    arrive(param, torch.randn_like(param))
    expected = param.detach() - param.grad.clone()
    with pytest.warns(UserWarning, match="another optimizer holds its gradient in 8 bits"):
        second.step()
    torch.testing.assert_close(param.detach(), expected)
    del first
