"""Derivatives of `update`, and its use under torch's transforms."""

import dataclasses

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from steepest import functional, rules
from steepest.functional import State
from tests.table import CASES, EVERY, OPTIMIZERS


def rule_of(case, **fields):
    return getattr(rules, case.name)(**case.arguments | fields)


def unrolled(rule, params, grad_of, state=None, **options):
    state = state or functional.init(rule, params)
    for _ in range(3):
        params, state = functional.update(rule, params, grad_of(params), state, **options)
    return params, state


@pytest.mark.parametrize(
    ("make", "max_grad_norm"),
    [
        (lambda lr, beta: rules.SGD(lr=lr, momentum=beta), None),
        (lambda lr, beta: rules.Adam(lr=lr, betas=(beta, 0.9)), None),
        (lambda lr, beta: rules.AdamW(lr=lr, betas=(0.9, beta), weight_decay=beta), 0.5),
    ],
    ids=["SGD", "Adam", "AdamW-clipped"],
)
def test_first_and_second_derivatives_through_three_steps(make, max_grad_norm):
    def run(param, target, moment, lr, beta):
        rule = make(lr, beta)
        state = State(step=2, slots=dict.fromkeys(rule.slots(), moment))
        options = {"max_grad_norm": max_grad_norm, "differentiable": True}
        return unrolled(rule, param, lambda p: (p - target) ** 3, state, **options)[0]

    values = ([0.5, -1.0], [1.5, 0.2], [0.3, 0.6], 0.1, 0.8)
    inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    assert gradcheck(run, inputs, check_forward_ad=True)
    assert gradgradcheck(run, inputs)


def learnable(value, found):
    if isinstance(value, tuple):
        return tuple(learnable(entry, found) for entry in value)
    if isinstance(value, bool):
        return value
    found.append(torch.tensor(float(value), requires_grad=True))
    return found[-1]


@pytest.mark.parametrize("scales", [[0.0, 1e-3, 1.0], [0.0, 0.0, 0.0]], ids=["some-zero", "all-zero"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_meta_gradients_are_finite(case, scales):
    inputs = [torch.tensor([0.0, 1.0, -2.0], requires_grad=True), torch.tensor(scales, requires_grad=True)]
    param, scale = inputs
    fields = {name: learnable(value, inputs) for name, value in dataclasses.asdict(rule_of(case)).items()}
    new, _ = unrolled(rule_of(case, **fields), param, lambda p: scale * p, max_grad_norm=1.0, differentiable=True)
    grads = torch.autograd.grad((new - 1).square().sum(), inputs, materialize_grads=True)
    assert all(grad.isfinite().all() for grad in grads)
    assert grads[0].any()


def test_func_grad_gives_the_closed_form_and_nothing_by_default():
    def final(lr, differentiable):
        start = torch.tensor([1.0, 2.0])
        return unrolled(rules.SGD(lr=lr), start, lambda p: p, differentiable=differentiable)[0].sum()

    lr, derivative = torch.tensor(0.1), torch.func.grad(final)  # of 3 (1 - lr)^3
    assert_close(derivative(lr, True), -9 * (1 - lr) ** 2)
    assert_close(torch.func.grad(derivative)(lr, True), 18 * (1 - lr))
    assert derivative(lr, False) == 0


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("case", [case for case in EVERY if case.row.vectors and case.row.differentiable], ids=str)
def test_an_ensemble_under_vmap_equals_separate_runs(case, differentiable):
    sizes = torch.logspace(-2, 1, 8, dtype=torch.float64)  # some models are clipped and some are not
    params = {"w": torch.randn(8, 3, 2).double() * sizes[:, None, None], "b": torch.randn(8).double() * sizes}
    rates = torch.linspace(0.01, 0.1, 8, dtype=torch.float64)
    state = torch.vmap(lambda p, lr: functional.init(rule_of(case, lr=lr), p))(params, rates)

    def run(params, state, lr):
        rule = rule_of(case, lr=lr)
        return unrolled(rule, params, lambda p: p, state, max_grad_norm=1.0, differentiable=differentiable)

    together, _ = torch.vmap(run)(params, state, rates)
    for model in range(8):
        own = {name: value[model].clone() for name, value in params.items()}
        optimizer = case.ours(list(own.values()), lr=float(rates[model]), max_grad_norm=1.0)
        for _ in range(3):
            for param in own.values():
                param.grad = param.clone()
            optimizer.step()
        assert_close({name: value[model] for name, value in together.items()}, own)


@pytest.mark.parametrize(
    "case",
    [case if case.name == "NAdam" else pytest.param(case, marks=pytest.mark.slow) for case in OPTIMIZERS],
    ids=str,
)
def test_compiles_to_one_graph_that_serves_every_step(case):
    rule, params = rule_of(case), {"w": torch.randn(3, 2), "b": [torch.randn(2)]}

    def step(params, state):
        return functional.update(rule, params, params, state, max_grad_norm=1.0)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    start = params, functional.init(rule, params)
    result = compiled(*start)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = compiled(*result)
    assert isinstance(result[1], State)
    assert_close(pytree.tree_leaves(result), pytree.tree_leaves(step(*step(*start))))


def test_a_compiled_function_may_build_the_rule_and_state_and_is_differentiable():
    def final(start, lr):
        return unrolled(rules.AdamW(lr=lr), start, torch.sin, differentiable=True)[0].sum()

    inputs = torch.randn(3, requires_grad=True), torch.tensor(0.1, requires_grad=True)
    compiled = torch.compile(final, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(final(*inputs), inputs))
