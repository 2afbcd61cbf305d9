"""A rule means its traced program, on every back end and under every transform."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils import _pytree

from steepest import SGD, Optimizer, Rule, functional, ops, rules
from tests.rules import graphs
from tests.support import BACKENDS, BITWISE, make_params


def on_backend(backend):
    def run(rule, params, steps):
        params = [param.to(backend.device, copy=True) for param in params]
        optimizer = Optimizer(params, rule, backend=backend.name)
        for grads in steps:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(backend.device)
            optimizer.step()
        slots = {name: [optimizer.state[param][name].cpu() for param in params] for name in rule.slots()}
        return [param.cpu() for param in params], slots

    return run


def updated(rule, params, steps, differentiable=False):
    state = functional.init(rule, params)
    for grads in steps:
        params, state = functional.update(rule, params, grads, state, differentiable=differentiable)
    return params, {name: x if isinstance(x, list) else [x] * len(params) for name, x in state.slots.items()}


def differentiably(rule, params, steps):
    return updated(rule, [param.clone().requires_grad_() for param in params], steps, differentiable=True)


def under_vmap(rule, params, steps):
    """The other member of the ensemble has other gradients."""
    both = _pytree.tree_map(lambda grad: torch.stack([1 - grad, grad]), steps)
    return _pytree.tree_map(lambda x: x[1], torch.vmap(lambda own: updated(rule, params, own))(both))


def compiled(rule, params, steps):
    torch.compiler.reset()
    return torch.compile(updated, fullgraph=True, backend="aot_eager")(rule, params, steps)


PATHS = {str(each): on_backend(each) for each in BACKENDS} | {"vmap": under_vmap, "differentiable": differentiably}
shapes = st.lists(st.sampled_from([(3, 5), (3, 5), (1, 4), (2, 1), (2, 3, 17)]), min_size=1, max_size=3)


@settings(max_examples=30)
@given(tree=graphs.conditional_trees, shapes=shapes)
@example(("total", ("count", "grad", ("amax", "row", "param"))), [(3, 5), (3, 5), (1, 4)])
@example(("where", "scalar", ("sorted", ("above", "grad", "column")), ("gap", "row", "shared")), [(2, 3, 17)] * 2)
def test_a_random_rule_has_one_result_on_every_path(tree, shapes):
    params = [param.detach() for param in make_params(dtype=torch.float64, shapes=shapes)]
    steps = [[(param * factor).sin() for param in params] for factor in (3, 7)]
    states = graphs.expected_states(tree, params, steps)
    expected = {name: [state[name] for state in states] for name in states[0]}
    for name, run in PATHS.items():
        _, slots = run(graphs.Formula(tree), params, steps)
        assert_close(slots, expected, rtol=1e-10, atol=1e-10, msg=lambda text, name=name: f"{name}: {text}")


@dataclass(frozen=True)
class Subtracting(Rule):
    formula: object
    zero: float = 0.0

    def update(self, param, grad, state, step):
        return param - self.formula(param, grad, self.zero), {}


doubled = ops.whole(lambda x: 2 * x)
FORMULAS = {  # for weights of 1, and gradients of -1, 0 and 1
    "sum of conditions": (lambda p, g, _: (g > 0) + (p > 0), [1, 1, 2]),
    "difference of conditions": (lambda p, g, _: (g > 0) - (g < 0), [-1, 0, 1]),
    "division by a field of 0": (lambda p, g, zero: ops.minimum(1 / zero, g + 5), [4, 5, 6]),
    "before a whole function": (lambda p, g, zero: doubled((g > 0) - (g < 0) + ops.minimum(1 / zero, 1)), [0, 2, 4]),
}


@pytest.mark.parametrize("path", [*PATHS, "compiled"])
@pytest.mark.parametrize("name", FORMULAS)
def test_what_tensors_would_compute_otherwise_has_the_kernels_value(name, path):
    formula, change = FORMULAS[name]
    (found,), _ = PATHS.get(path, compiled)(Subtracting(formula), [torch.ones(3)], [[torch.arange(3.0) - 1]])
    assert found.tolist() == [1 - x for x in change]


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 1e-3), (torch.float16, 1e-4)], ids=str)
def test_a_differentiable_update_rounds_as_any_other_and_has_the_exact_derivative(dtype, rate):
    start, steps, lr = torch.ones(500, dtype=dtype), [[torch.ones(500, dtype=dtype)]] * 200, torch.tensor(rate)
    (expected,), _ = updated(rules.SGD(lr=lr), [start], steps)
    (found,), _ = updated(rules.SGD(lr=lr.requires_grad_()), [start], steps, differentiable=True)
    assert_close(found, expected, **BITWISE)
    assert found.float().mean().item() == pytest.approx(1 - 200 * rate, abs=10 * rate)
    assert torch.autograd.grad(found.float().sum(), lr)[0] == -200 * 500

    optimizer = SGD([param := start.clone()], lr=rate, differentiable=True)
    for (param.grad,) in steps:
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(1 - 200 * rate, abs=10 * rate)


def test_one_compiled_graph_serves_every_learning_rate_and_shape():
    def step(params, state, lr):
        return functional.update(rules.AdamW(lr=lr), params, params, state, max_grad_norm=1.0)[0]

    torch.compiler.reset()
    graph = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for width in 4, 5, 6:
        params = torch.randn(3, width)
        arguments = params, functional.init(rules.AdamW(), params), 0.5 / width
        with torch.compiler.set_stance("fail_on_recompile" if width > 4 else "default"):
            assert_close(graph(*arguments), step(*arguments))


@pytest.mark.parametrize(
    "rule", [rules.Prodigy(), *(pytest.param(x(), marks=pytest.mark.slow) for x in (rules.Adafactor, rules.NorMuon))]
)
def test_reductions_totals_and_whole_functions_compile(rule):
    params = [param.detach() for param in make_params(dtype=torch.float64, shapes=[(4, 6), (5, 3)])]
    steps = [[param.cos() for param in params]]
    assert_close(compiled(rule, params, steps), updated(rule, params, steps))
