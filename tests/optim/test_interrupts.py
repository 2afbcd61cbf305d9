"""An exception from a signal handler leaves no tensor half stepped, and no model half switched."""

import copy
import itertools
import signal
from dataclasses import dataclass

import pytest
import torch

import steepest
from tests.compact import assert_identical, same_bits, snapshot
from tests.interrupting import interrupted
from tests.support import make_params, params_of, set_grads, train
from tests.table import EVERY, TABLE, Case

SHAPES = [(3, 3), (2, 2)]


def restore(optimizer, saved):
    """In place, so that the next step is a steady one."""
    params = params_of(optimizer)
    for (index, key), value in saved.items():
        (params[index].detach() if key == "param" else optimizer.state[params[index]][key]).copy_(value)


def assert_each_tensor_is_stepped_or_not(optimizer, stride, error=KeyboardInterrupt):
    before, handler = snapshot(optimizer), signal.getsignal(signal.SIGINT)
    optimizer.step()
    after, outcomes = snapshot(optimizer), set()
    for line in itertools.count(step=stride):
        optimizer.step()  # after an interrupt it checks everything anew
        restore(optimizer, before)
        was_interrupted = interrupted(optimizer.step, line, error)
        found = snapshot(optimizer)
        for index in {index for index, _ in found}:
            keys = [key for key in found if key[0] == index]
            matches = tuple(all(same_bits(found[key], side[key]) for key in keys) for side in (before, after))
            assert any(matches), line
            outcomes.add(matches)
        assert signal.getsignal(signal.SIGINT) is handler
        if not was_interrupted:
            break
    assert outcomes == {(True, False), (False, True)}


EVERY_FEW_LINES = [pytest.param(*each, marks=pytest.mark.slow) for each in [("llvm", 3), ("torch", 23)]]


def steady(case, name, **options):
    optimizer = case.ours(make_params(shapes=SHAPES), backend=name, **options)
    train(optimizer, range(2))
    return optimizer


@pytest.mark.parametrize(("name", "stride"), [("llvm", 11), *EVERY_FEW_LINES])
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_ctrl_c_leaves_each_tensor_wholly_before_or_after_the_step_of_any_optimizer(case, name, stride):
    assert_each_tensor_is_stepped_or_not(steady(case, name, max_grad_norm=1.0, ema_decay=0.9), stride)


def test_another_handlers_exception_leaves_no_tensor_half_stepped_by_a_whole_function():
    assert_each_tensor_is_stepped_or_not(steady(Case("Adafactor", {}), "llvm"), 1, SystemExit)


@pytest.mark.filterwarnings("ignore:.*lazy=True is the fast way")
@pytest.mark.parametrize("options", [{}, {"rowwise": True}, {"weight_decay": 0.1}], ids=str)
def test_an_interrupt_leaves_no_tensor_half_stepped_in_a_sparse_step(options):
    optimizer = steady(Case("Adagrad", options), "auto")
    for param in optimizer.param_groups[0]["params"]:
        param.grad = param.grad.tril().to_sparse()
    optimizer.step()
    assert_each_tensor_is_stepped_or_not(optimizer, 3 if options else 1, SystemExit)


def test_ema_weights_gives_the_weights_back_wherever_it_is_interrupted():
    optimizer = steady(Case("SGD", {"lr": 1.0}), "auto", ema_decay=0.5)
    before = snapshot(optimizer)

    def evaluate():
        with optimizer.ema_weights():
            pass

    for line in itertools.takewhile(lambda line: interrupted(evaluate, line), itertools.count()):
        assert_identical(snapshot(optimizer), before)
        assert not optimizer._stepper.averaging, line
    assert line > 20


def test_schedule_frees_weights_are_all_those_of_its_mode_wherever_a_switch_is_interrupted():
    params = make_params(shapes=SHAPES)
    start = steepest.ScheduleFreeAdamW(params, lr=0.5)
    for step in range(3):
        set_grads(params, step)
        start.step()
    switched = copy.deepcopy(start)
    switched.eval()
    expected = {True: snapshot(start), False: snapshot(switched)}
    for line in itertools.count():
        optimizer = copy.deepcopy(start)
        if not interrupted(optimizer.eval, line):
            break
        assert_identical(snapshot(optimizer), expected[optimizer.param_groups[0]["train_mode"]])
    assert line > 20


@pytest.mark.parametrize(("name", "stride"), [("llvm", 7), ("torch", 97)])
def test_ctrl_c_in_a_step_with_whole_functions_steps_all_parameters_or_none(name, stride):
    params = make_params(shapes=[(3, 3), (2, 4), (4, 2), (3,)])
    optimizer = steepest.Muon([{"params": params[:3]}, {"params": params[3:], "use_muon": False}], backend=name)
    train(optimizer, range(2))
    start, counts = copy.deepcopy(optimizer), set()
    set_grads(params_of(start), 1)
    before, after = snapshot(start), start.step() or snapshot(start)
    for line in itertools.count(step=stride):
        optimizer.step()
        restore(optimizer, before)
        was_interrupted = interrupted(optimizer.step, line)
        counts.add(count := optimizer.state[params[0]]["step"].item())
        assert_identical(snapshot(optimizer), before if count == 2 else after)
        if not was_interrupted:
            break
    assert counts == {2, 3}


@dataclass(frozen=True)
class Failing(steepest.Rule):
    """Its whole function raises, once, for a gradient that has a 7."""

    def update(self, param, grad, state, step):
        return param - checked(grad), {}


FAILURES = []


@steepest.ops.whole
def checked(grad):
    if not grad.is_meta and (grad == 7).any() and FAILURES:
        FAILURES.pop()()
    return grad + 0


def fail():
    raise ArithmeticError("a 7")


@pytest.mark.parametrize(("index", "note"), [(0, "has stepped no parameter"), (1, "partial: 1 of 2 parameters")])
def test_an_exception_in_a_whole_function_says_whether_the_step_was_partial(index, note, backend):
    params = make_params(backend.device, shapes=SHAPES)
    set_grads(params, 0)
    params[index].grad.fill_(7)
    FAILURES[:] = [fail]
    with pytest.raises(ArithmeticError, match="a 7") as raised:
        steepest.Optimizer(params, Failing(), backend=backend.name).step()
    assert note in raised.value.__notes__[0]


@pytest.mark.parametrize("name", ["llvm", "torch"])
def test_ctrl_c_in_a_lazy_step_leaves_the_grad_mode_on(name):
    optimizer = steepest.AdamW(params := make_params(shapes=[(3, 3)]), lazy=True, ema_decay=0.9, backend=name)
    params[0].grad, modes = torch.eye(3).to_sparse(1), set()

    def step():
        try:
            optimizer.step()
        finally:
            modes.add(torch.is_grad_enabled())

    for line in itertools.count(step=1 if name == "llvm" else 11):
        optimizer.step()
        if not interrupted(step, line):
            break
    assert modes == {True}


@pytest.mark.parametrize("name", TABLE)
def test_a_first_step_or_a_load_in_inference_mode_is_like_any_other(name, quick_backend):
    found = []
    for mode in torch.inference_mode, torch.no_grad:
        params = make_params(quick_backend.device, shapes=SHAPES)
        optimizer = getattr(steepest, name)(params, ema_decay=0.9, backend=quick_backend.name)
        with mode():
            train(optimizer, [0])
        train(optimizer, [1])
        with mode():
            optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, [2])
        found.append(snapshot(optimizer))
    assert_identical(*found)
