"""One plan serves a whole run: what changes between steps is patched, and nothing is checked or compiled twice."""

import contextlib
import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import functional, rules
from steepest.binding import kernels
from steepest.compiler import cutting
from steepest.optim import group_reader
from steepest.runtime import plan, routing
from tests.compact import peak_bytes
from tests.support import make_params, set_grads, train
from tests.table import EVERY, Case

ADAMW = Case("AdamW", {"lr": 0.1})
SHAPES = [(5, 7), (3,), (0,), (70,), ()]
NO_CHECK = [(plan.Plan, "__init__"), (plan.Plan, "reset"), (routing, "route"), (cutting.Cutter, "cut")]
NO_TABLE = [*NO_CHECK, (kernels.KernelLauncher, "__init__")]


@contextlib.contextmanager
def forbidden(targets):
    with contextlib.ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{name} was called")))
        yield


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}]


def some_gradients(params, step):
    set_grads(params, step)
    for param in random.Random(step).sample(params, step % (len(params) + 1)):
        param.grad = None


@pytest.mark.usefixtures("float64_default")
@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["number", "tensor"])
def test_a_schedule_and_gradients_that_come_and_go_make_no_plan_and_compile_nothing(kernel, rate):
    params, expected = make_params(kernel.device, torch.float64, SHAPES), make_params("cpu", torch.float64, SHAPES)
    ours = ADAMW.ours(two_groups(params), lr=rate(0.1), max_grad_norm=1.0, backend=kernel.name)
    theirs = ADAMW.torchs(two_groups(expected))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in (ours, theirs)]
    for step in range(9):
        some_gradients(params, step)
        some_gradients(expected, step)
        norm = torch.nn.utils.clip_grad_norm_(expected, 1.0)
        with forbidden([*NO_TABLE, (group_reader.GroupReader, "_build")] if step else []):
            ours.step()
        assert ours.last_step.grad_norm.item() == pytest.approx(norm.item())
        for part in (theirs, *schedulers):
            part.step()
    assert_close(params, expected, check_device=False)


def test_a_cycled_momentum_and_a_changing_limit_keep_the_tables(kernel):
    params = make_params(kernel.device)
    optimizer = ADAMW.ours(params, max_grad_norm=1.0, ema_decay=0.5, backend=kernel.name)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    train(optimizer, [0])
    with forbidden(NO_TABLE):
        for step in range(1, 4):
            scheduler.step()
            optimizer.param_groups[0].update(max_grad_norm=step / 2, ema_decay=1 - 0.5 / step)
            train(optimizer, [step])
    assert optimizer.state[params[0]]["step"] == 4


def test_a_number_that_slots_reads_still_changes_the_state(backend):
    (param,) = make_params(backend.device, shapes=[(4096,)])
    optimizer = steepest.SGD([param], state_dtype=torch.int8, backend=backend.name)
    for momentum, key in [(0.5, "momentum_buffer_codes"), (0.6, "momentum_buffer_codes"), (0.9999, "momentum_buffer")]:
        optimizer.param_groups[0]["momentum"] = momentum
        train(optimizer, [0])
        assert key in optimizer.state[param]


def test_a_number_that_a_shape_reads_is_noticed_at_once():
    optimizer = steepest.SOAP(make_params(shapes=[(4, 9)]))
    train(optimizer, range(2))
    optimizer.param_groups[0]["max_precond_dim"] = 5
    with pytest.raises(ValueError, match="the state 'right' of parameter 0"):
        train(optimizer, [2])


def test_new_memory_for_weights_and_state_needs_no_new_check(kernel):
    params, expected = make_params(kernel.device), make_params()
    optimizer = ADAMW.ours(params, backend=kernel.name)
    train(optimizer, [0])
    with forbidden(NO_CHECK):
        for param in params:
            param.data = param.data.clone()
        train(optimizer, [1])
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, [2])
    train(ADAMW.torchs(expected), range(3))
    assert_close(params, expected, check_device=False)


def test_only_a_parameter_that_is_new_is_checked(kernel):
    params = make_params(kernel.device, shapes=[(5, 7), (3,), (1, 1, 2, 1, 2, 3, 2)])
    optimizer = ADAMW.ours(params[:2], backend=kernel.name)
    train(optimizer, [0])
    optimizer.add_param_group({"params": params[2:]})
    with mock.patch.object(routing, "route", wraps=routing.route) as route:
        train(optimizer, [1, 2])
    assert [call.args[0].name for call in route.call_args_list] in ([], ["parameter 0 of group 1"])
    assert [optimizer.state[param]["step"] for param in params] == [3, 3, 2]


def test_a_further_optimizer_for_the_same_shapes_needs_no_check_and_keeps_torchs_order_of_states(kernel):
    train(ADAMW.ours(make_params(kernel.device, shapes=SHAPES[1:]), backend=kernel.name), [0])
    params, expected = make_params(kernel.device, shapes=SHAPES[1:]), make_params(shapes=SHAPES[1:])
    optimizer = ADAMW.ours(two_groups(params), backend=kernel.name)
    with forbidden([(routing, "route")]):
        train(optimizer, range(2))
    train(ADAMW.torchs(two_groups(expected)), range(2))
    assert_close(params, expected, check_device=False)
    optimizer = ADAMW.ours([*params, *make_params(kernel.device, shapes=[(13, 1, 3)])], backend=kernel.name)
    train(optimizer, [0])
    assert list(map(id, optimizer.state)) == list(map(id, optimizer.param_groups[0]["params"]))


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
def test_a_parameter_that_only_looks_like_an_earlier_one_is_checked_and_the_others_still_step(kernel):
    params = [torch.zeros(4, 4, device=kernel.device) for _ in range(2)]
    optimizer = steepest.SGD(params, lr=1, backend=kernel.name)
    grad = params[0].grad = torch.arange(16.0, device=kernel.device).view(4, 4)
    optimizer.step()
    params[1].grad = grad.T
    optimizer.step()
    assert_close(params, [-2 * grad, -grad.T])


def test_stepping_in_backward_keeps_its_plans(kernel):
    params = make_params(kernel.device)
    optimizer = ADAMW.ours(params, backend=kernel.name)
    steepest.step_in_backward(optimizer)
    for step, used in enumerate([params, params[:1], params[1:], params]):
        optimizer.param_groups[0]["lr"] *= 0.5
        with forbidden(NO_TABLE if step else []):
            sum(param.sum() for param in used).backward()
            optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [3, 3]


@pytest.mark.parametrize("as_numpy", [False, True])
def test_the_functional_form_keeps_its_plan(as_numpy):
    expected = make_params(shapes=SHAPES)
    params = [param.detach().clone().numpy() if as_numpy else param.detach().clone() for param in expected]
    theirs, state = ADAMW.torchs(expected), functional.init(rules.AdamW(), params)
    for step in range(6):
        some_gradients(expected, step)
        lr = theirs.param_groups[0]["lr"] = 0.1 / (1 + step)
        with forbidden(NO_TABLE if step else []):
            functional.update_(rules.AdamW(lr=lr), params, [param.grad for param in expected], state)
        theirs.step()
    assert_close([torch.as_tensor(param) for param in params], expected)


def offload(optimizer):
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})


REPLACEMENTS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "load": lambda optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "offload": offload,
}


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("how", REPLACEMENTS)
@pytest.mark.parametrize("case", [case for case in EVERY if case.name in ("AdamW", "Adafactor")], ids=str)
@pytest.mark.slow_in_interpreter
def test_replaced_state_and_cleared_gradients_are_freed_at_once(backend, case, how, in_backward):
    params = make_params(backend.device)
    optimizer = case.ours(params, ema_decay=0.9, backend=backend.name)
    if in_backward:
        steepest.step_in_backward(optimizer)
    for _ in range(2):
        sum(param.sum() for param in params).backward()
        optimizer.step()
    tensors = [value for state in optimizer.state.values() for value in state.values()]
    tensors += [param.grad for param in params if param.grad is not None]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    REPLACEMENTS[how](optimizer)
    optimizer.zero_grad()
    assert [storage() for storage in storages] == [None] * len(storages)


def test_loading_twice_needs_no_more_memory_than_loading_once():
    optimizer = ADAMW.ours(make_params(shapes=[(100_000,)]))
    saved = ADAMW.ours(make_params(shapes=[(100_000,)]))
    train(saved, [0])

    def run():
        train(optimizer, [0])
        optimizer.zero_grad()
        for _ in range(2):
            optimizer.load_state_dict(saved.state_dict())

    assert peak_bytes(run) < 4.1 * 400_000  # two moments, and the two that replace them


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_unfused_and_staged_parameters_are_not_checked_again_either(backend, name):
    optimizer = Case(name, {}).ours(make_params(backend.device), backend=backend.name)
    train(optimizer, [0])
    with forbidden([(routing, "route")]):
        train(optimizer, [1])
    assert [state["step"] for state in optimizer.state.values()] == [2, 2]


def test_differentiable_in_one_group_applies_to_all_from_the_next_step_on():
    optimizer = ADAMW.ours(two_groups([param.detach() for param in make_params(shapes=SHAPES)]))
    train(optimizer, [0])
    optimizer.param_groups[1]["differentiable"] = True
    train(optimizer, [1])
    assert "llvm" not in optimizer.explain()
