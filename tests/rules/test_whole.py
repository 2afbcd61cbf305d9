"""Functions of whole tensors in a rule of one's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

from steepest import Optimizer, Rule, Slot, functional, ops
from tests.support import make_params, set_grads, train

SHAPES = [(4, 6), (5, 5), (4, 6), (3, 1)]


def doubles(device="cpu"):
    return make_params(device, torch.float64, SHAPES)


@ops.whole
def whitened(grad, gram, decay, power=0.5):
    gram = decay * gram + grad @ grad.mT
    values, vectors = torch.linalg.eigh(gram + torch.eye(len(gram), device=gram.device))
    return {"direction": vectors * values**-power @ vectors.mT @ grad, "gram": gram, "largest": values[-1]}


@ops.whole
def lengths(x, times):
    for _ in range(times):
        x = 2 * x
    return x.norm(dim=1, keepdim=True), x.norm(dim=0, keepdim=True), x > 0


@dataclass(frozen=True)
class OneSided(Rule):
    """Uses every kind of argument and result."""

    lr: float = 0.1
    decay: float = 0.9
    times: int = 2

    def slots(self):
        return {"gram": Slot(init=0.0, shape=lambda shape: (shape[0], shape[0])), "rows": Slot(reduced=-1)}

    def update(self, param, grad, state, step):
        found = whitened(grad / ops.norm(grad), state["gram"], self.decay, power=1 / (1 + step))
        rows, columns, is_positive = lengths(found["direction"], self.times)
        direction = ops.where(is_positive, found["direction"], 0) / rows / (1 + columns) * found["largest"]
        return param - self.lr * direction / (1 + ops.mean(rows)), {"gram": found["gram"], "rows": rows}


def one_sided(w, grads):
    gram = 0
    for t, g in enumerate(grads, 1):
        g = g / g.norm()
        gram = 0.9 * gram + g @ g.T
        values, vectors = torch.linalg.eigh(gram + torch.eye(len(g), device=g.device))
        u = vectors @ torch.diag(values ** (-1 / (1 + t))) @ vectors.T @ g
        rows, columns = 4 * u.norm(dim=1, keepdim=True), 4 * u.norm(dim=0)
        w = w - 0.1 * u.clamp(min=0) / rows / (1 + columns) * values.max() / (1 + rows.mean())
    return w


@pytest.mark.parametrize("transposed", [False, True])
def test_whole_functions_mix_with_reductions_and_slots_of_any_shape(backend, transposed):
    def laid_out(tensor):
        return tensor.detach().mT.contiguous().mT if transposed else tensor.detach()

    params, grads = list(map(laid_out, doubles(backend.device))), [[] for _ in SHAPES]
    optimizer = Optimizer(params, OneSided(), backend=backend.name)
    for step, resting in enumerate([None, 0, 2, None]):
        set_grads(params, step)
        for index, param in enumerate(params):
            param.grad = None if index == resting else laid_out(param.grad)
            grads[index] += [] if index == resting else [param.grad]
        optimizer.step()
    assert_close(params, list(map(one_sided, doubles(backend.device), grads)))
    assert f"{backend.name}: 4 tensors" in optimizer.explain()


@pytest.mark.parametrize("differentiable", [False, True])
def test_whole_functions_mix_with_reductions_in_the_functional_form(differentiable):
    params, grads = doubles(), [param.detach().cos() for param in doubles()]
    new, state = params, functional.init(OneSided(), params)
    for _ in range(2):
        new, state = functional.update(OneSided(), new, grads, state, differentiable=differentiable)
    assert_close(new, [one_sided(param, [grad] * 2) for param, grad in zip(params, grads, strict=True)])


@dataclass(frozen=True)
class Applying(Rule):
    function: Callable

    def update(self, param, grad, state, step):
        return param - self.function(grad, step), {}


def assert_subtracts(function, expected, backend):
    params = doubles(backend.device)
    train(Optimizer(params, Applying(function), backend=backend.name), [0])
    assert_close(params, [start - expected(p.grad) for start, p in zip(doubles(backend.device), params, strict=True)])


def test_a_function_may_branch_on_a_value_and_call_another(backend):
    inner = ops.whole(lambda x: x.flip(0))
    function = ops.whole(lambda x, step: inner(x) if x.sum() > 0 else float(step) * x)
    assert_subtracts(function, lambda grad: grad.flip(0) if grad.sum() > 0 else grad, backend)


def test_one_function_may_hand_another_a_tensor_of_any_shape_and_dtype(backend):
    order, take = ops.whole(lambda x: x.flatten().argsort()), ops.whole(lambda x, i: x.flatten()[i].view(x.shape))
    assert_subtracts(lambda x, _: take(x, order(x)), lambda x: x.flatten().sort().values.view(x.shape), backend)


def test_a_batched_function_gets_the_parameters_of_one_shape_together(kernel):
    seen = []

    @ops.whole(batched=True)
    def centered(x):
        seen.append(tuple(x.shape))
        return x - x.mean((1, 2), keepdim=True)

    assert_subtracts(lambda x, _: centered(x), lambda grad: grad - grad.mean(), kernel)
    assert seen[-3:] == [(2, 4, 6), (1, 5, 5), (1, 3, 1)]


def test_but_not_with_numbers_of_their_own(kernel):
    scaled = ops.whole(batched=True)(lambda x, norm: x / norm)
    assert_subtracts(lambda x, _: scaled(x, ops.norm(x)), lambda grad: grad / grad.norm(), kernel)


@dataclass(frozen=True)
class Keeping(Rule):
    body: Callable

    def slots(self):
        return {"a": Slot(init=1.0, shape=lambda _: (7,)), "b": Slot(init=2.0, shape=lambda _: (7,))}

    def update(self, param, grad, state, step):
        new_param, a, b = self.body(param, state["a"], state["b"])
        return new_param, {"a": a, "b": b}


def test_a_function_may_swap_two_slots(backend):
    optimizer = Optimizer(doubles(backend.device), Keeping(ops.whole(lambda p, a, b: (p, b, a))), backend=backend.name)
    train(optimizer, range(3))
    assert [(state["a"].tolist(), state["b"].tolist()) for state in optimizer.state.values()] == [
        ([2] * 7, [1] * 7)
    ] * 4


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda p, a, b: (p, 2 * a, b), TypeError, "Move that arithmetic into such a function"),
        (lambda p, a, b: (p, b, b), TypeError, "slot 'a' of Keeping has a shape of its own"),
        (
            lambda p, a, b: (p + ops.sum(ops.whole(lambda x: x[:2, :2])(p)), a, b),
            TypeError,
            "does not follow from the param",
        ),
        (ops.whole(lambda p, a, b: (p + 1, a[:3], b)), ValueError, r"shape \(3,\), but the slot 'a' has .* \(7,\)"),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_refused_before_any_write(backend, body, error, message):
    params = doubles(backend.device)
    with pytest.raises(error, match=message):
        train(Optimizer(params, Keeping(body), backend=backend.name), [0])
    assert_close(params, doubles(backend.device), rtol=0, atol=0)


def test_a_decomposition_never_sees_the_gradient_of_a_skipped_step(backend):
    function = ops.whole(lambda x, _: x / (1 + torch.linalg.svdvals(x)[0]))
    params = doubles(backend.device)
    optimizer = Optimizer(params, Applying(function), backend=backend.name, skip_nonfinite=True)
    set_grads(params, 0, math.nan)
    optimizer.step()
    assert_close(params, doubles(backend.device), rtol=0, atol=0)


@dataclass(frozen=True)
class Calling(Rule):
    body: Callable
    number: float = 2

    def update(self, param, grad, state, step):
        return param - self.body(grad, self.number, step), {}


def stepped(rule, backend, shapes=((4, 6), (6, 4)), steps=1):
    """From weights of 0 with gradients of 1, in place and in the differentiable form, which must agree."""
    params = [torch.zeros(shape, dtype=torch.float64, device=backend.device) for shape in shapes]
    grads, expected, state = (
        list(map(torch.ones_like, params)),
        list(map(torch.clone, params)),
        functional.init(rule, params),
    )
    optimizer = Optimizer(params, rule, backend=backend.name)
    for _ in range(steps):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        expected, state = functional.update(rule, expected, grads, state, differentiable=True)
    assert_close(params, expected)
    return [-param.mean().item() for param in params]


def test_what_a_function_returns_may_depend_on_the_shape_and_on_a_field(backend):
    sides = ops.whole(lambda x, most: (x, None) if len(x) <= most else (None, x))

    def body(grad, most, _):
        left, right = sides(grad, most)
        return 10 * right if left is None else left

    assert [stepped(Calling(body, most), backend) for most in (5, 9, 2)] == [[1, 10], [1, 1], [10, 10]]


def test_but_not_on_the_step(backend):
    function = ops.whole(lambda x, step: (None if step == 1 else 100 * x, x))
    with pytest.raises(ValueError, match="must return the same structure"):
        stepped(Calling(lambda grad, _, step: function(grad, step)[1]), backend, steps=2)


def test_numbers_shapes_and_conditions_arrive_as_they_are(backend):
    facts = ops.whole(lambda x: (x.shape, x.sum(0) > 0))

    @ops.whole
    def function(x, times, width, inverse, shape, mask):
        return x.new_ones(shape) * (len(range(times)) + len(torch.eye(width)) + inverse + 10 * mask.ndim)

    def body(grad, n, _):
        return function(grad, n + 1, ops.size(grad, -1), ops.where(n > 2, ops.rsqrt(n - 2), 0.5), *facts(grad))

    assert stepped(Calling(body), backend) == [19.5, 17.5]
    scaled = ops.whole(lambda x, factor: x * factor.to(x.dtype))
    assert stepped(Calling(lambda grad, n, _: scaled(grad, n), torch.tensor(3.0)), backend) == [3, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ops.whole(lambda x: x.div_(2)), "changes an argument in place"),
        (ops.whole(lambda x: x / ops.total(x)), r"take ops.total in update\(\)"),
        (lambda x: x * ops.whole(lambda x: x.sum(0))(x), "with keepdim=True"),
    ],
)
def test_a_function_that_would_differ_between_back_ends_is_refused(backend, function, message):
    with pytest.raises(TypeError, match=message):
        stepped(Calling(lambda grad, *_: function(grad)), backend)


def test_a_function_is_never_given_a_total_that_is_not_complete():
    function = ops.whole(lambda x: x * torch.linalg.svdvals(x)[0])
    rule, params = Calling(lambda grad, *_: function(grad / ops.total(grad))), [torch.zeros(2, 2)] * 2
    grads = [torch.zeros(2, 2), torch.ones(2, 2)]
    new, _ = functional.update(rule, params, grads, functional.init(rule, params), differentiable=True)
    assert_close(new, [torch.zeros(2, 2), torch.full((2, 2), -0.125)])
