"""Rules with reductions, on every back end, against float64 tensor operations."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import steepest
from steepest import Optimizer, Rule, Slot, functional, ops
from tests.compact import assert_identical, snapshot
from tests.rules import graphs
from tests.support import MATRICES, make_params, set_grads, train

lengths = st.sampled_from([0, 1, 1, 2, 3, 5, 16, 17, 33])
shapes = st.one_of(st.tuples(lengths, lengths), st.tuples(*[st.integers(1, 3)] * 2, lengths, lengths))


def laid_out(tensor, order):
    """Dense, with its dimensions in memory as `order` ranks them."""
    dims = sorted(range(tensor.ndim), key=order.__getitem__)
    return torch.empty_permuted(tensor.shape, dims, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def assert_follows_formula(tree, shapes, order, dtype, backend, steps=2):
    params = [laid_out(param.detach(), order) for param in make_params(backend.device, dtype, shapes)]
    optimizer, grads = Optimizer(params, graphs.Formula(tree), backend=backend.name, state_dtype=torch.float32), []
    if dtype == torch.float64:
        optimizer.param_groups[0]["state_dtype"] = None
    for step in range(steps):
        set_grads(params, step)
        for param in params:
            param.grad = laid_out(param.grad, order)
        grads.append([param.grad for param in params])
        optimizer.step()
    tolerance = 1e-11 if dtype == torch.float64 else 1e-4
    for param, expected in zip(params, graphs.expected_states(tree, params, grads), strict=True):
        for name, value in expected.items():
            scale = 1 + value.nan_to_num(0, 0, 0).abs().sum() / max(1, value.numel())
            found = optimizer.state[param][name].cpu().double()
            assert_close(found, value, rtol=tolerance, atol=tolerance * float(scale), equal_nan=True)


@settings(max_examples=20)
@given(
    tree=graphs.trees,
    shapes=st.lists(shapes, min_size=1, max_size=2),
    order=st.one_of(st.sampled_from([(0, 1, 2, 3), (0, 3, 1, 2)]), st.permutations(range(4))),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
)
@example(("total", ("mean", "row", "grad")), [(0, 3), (2, 0), (3, 1)], (0, 1, 2, 3), torch.float32)
@example(("amax", "column", ("norm", "row", "grad")), [(2, 3, 5, 17)], (0, 3, 1, 2), torch.bfloat16)
@pytest.mark.slow_in_interpreter
def test_a_random_formula_gives_the_values_of_float64_operations(backend, tree, shapes, order, dtype):
    assert_follows_formula(tree, shapes, order, dtype, backend)


EVERY_AXIS = ("add", ("multiply", ("norm", "row", "grad"), ("amax", "column", "param")), ("mean", "all", "element"))


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((301, 701), (0, 1)),
        ((301, 701), (1, 0)),
        ((2, 150_001), (0, 1)),
        ((70, 5003), (0, 1)),
        ((300, 256), (0, 1)),
        ((300, 257), (0, 1)),
        ((2, 288, 3, 35), (0, 3, 1, 2)),
        ((70_001, 3), (0, 1)),
        ((67, 131, 3, 3), (0, 1, 2, 3)),
        ((67, 131, 3, 3), (0, 3, 1, 2)),
        ((3, 2, 190, 210), (2, 0, 3, 1)),
    ],
    ids=str,
)
def test_rows_and_columns_may_cross_chunks(quick_backend, shape, order):
    assert_follows_formula(EVERY_AXIS, [shape, shape], order, torch.float64, quick_backend)


def test_rows_and_columns_may_cross_chunks_on_a_gpu(kernel):
    assert_follows_formula(EVERY_AXIS, [(70, 67)], (1, 0), torch.float64, kernel, steps=1)


@dataclass(frozen=True)
class Finding(Rule):
    """Leaves in a scalar slot what a function makes of the gradient."""

    function: Callable

    def slots(self):
        return {"found": Slot(scalar=True)}

    def update(self, param, grad, state, step):
        return param, {"found": self.function(grad)}


def found(function, backend, *grads):
    params = [torch.zeros_like(grad, device=backend.device) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(backend.device)
    optimizer = Optimizer(params, Finding(function), backend=backend.name)
    optimizer.step()
    return [optimizer.state[param]["found"].item() for param in params]


def test_a_norm_does_not_overflow_and_a_long_sum_does_not_stall(quick_backend):
    assert found(ops.norm, quick_backend, torch.full((4,), 2.0**100)) == [2.0**101]
    assert found(ops.sum, quick_backend, torch.tensor([2.0**30, *[1.0] * 100_001])) == [2**30 + 100_001]


@pytest.mark.parametrize("where", [0, 17, 2100])
def test_a_nan_wins_a_maximum_wherever_it_lies(backend, where):
    grad = -torch.arange(1.0, 2102).view(11, 191)
    assert found(ops.amax, backend, grad) == [-1]
    grad.view(-1)[where] = math.nan
    for dim in (None, -1, -2):
        assert math.isnan(*found(lambda x, dim=dim: ops.amax(ops.amax(x, dim)), backend, grad))


def test_conditions_count_as_one_and_sizes_are_the_parameters(backend):
    grads = torch.tensor([[1.0, -1, 2], [3, 0, -5]]), torch.ones(4, 1, 5)
    assert found(lambda x: ops.mean(x > 0), backend, *grads) == [0.5, 1]
    assert found(lambda x: ops.amax(ops.sum(x > 0, -1)), backend, *grads) == [2, 5]
    assert found(lambda x: ops.sum(ops.where(ops.sum(x, -1) > 0, x, 0)), backend, *grads) == [2, 20]
    assert found(lambda x: 100 * ops.size(x) + 10 * ops.size(x, -2) + ops.size(x, -1), backend, *grads) == [623, 2015]
    assert found(lambda x: ops.total(ops.size(x)) + ops.total(1) / 10, backend, *grads) == [26.2, 26.2]


def test_a_rule_may_branch_on_the_number_of_dimensions(backend):
    function = lambda x: ops.sum(ops.mean(x, -2)) if x.ndim > 1 else ops.sum(x) + 100  # noqa: E731
    assert found(function, backend, torch.ones(3, 4), torch.ones(5), torch.tensor(2.0)) == [4, 105, 102]


def test_a_size_of_zero_divides_as_a_float_does(backend):
    assert found(lambda x: 1 / ops.size(x), backend, torch.ones(0, 3), torch.ones(4)) == [math.inf, 0.25]


def test_a_rule_that_asks_for_the_shape_refuses_complex_parameters(backend):
    with pytest.raises(TypeError, match="Finding does not support complex"):
        found(lambda x: x.ndim, backend, torch.ones(3, dtype=torch.complex64))


@dataclass(frozen=True)
class Counting(Rule):
    lr: float = 1.0

    def update(self, param, grad, state, step):
        return param + ops.sum(ops.where(self.lr > 0, 1.0, grad)), {}


def test_a_choice_by_a_field_has_every_element(backend):
    params = make_params(backend.device)
    train(Optimizer(params, Counting(), backend=backend.name), [0])
    assert_close(params, [param + param.numel() for param in make_params(backend.device)])


@pytest.mark.parametrize(
    "rule", [Finding(lambda x: ops.sum(ops.mean(x, -2))), graphs.Formula("grad")], ids=["ops", "slot"]
)
def test_a_vector_has_no_columns_and_nothing_is_stepped(backend, rule):
    params = make_params(backend.device)
    optimizer = Optimizer(params, rule, backend=backend.name)
    with pytest.raises(TypeError, match=r"dim=-2 of a parameter of the shape \(3,\).*param.ndim"):
        train(optimizer, [0])
    assert not optimizer.state


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reduced": 0}, "reduced must be -1, -2 or None"),
        ({"reduced": -1, "scalar": True}, "both scalar and reduced"),
        ({"shared": True, "init": abs}, "cannot be a function"),
        ({"shared": True, "when": bool}, "cannot take when"),
    ],
)
def test_a_slot_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Slot(**arguments)


@dataclass(frozen=True)
class RowMomentum(Rule):
    """A momentum that may be compact, over its rows' moving root mean square and all the parameters' norm."""

    lr: float = 0.1

    def slots(self):
        return {"momentum": Slot(), "rows": Slot(reduced=-1), "norm": Slot(init=1.0, shared=True)}

    def update(self, param, grad, state, step):
        momentum = 0.5 * state["momentum"] + grad
        rows = ops.lerp(state["rows"], ops.mean(momentum * momentum, -1), 0.5)
        norm = ops.lerp(state["norm"], ops.sqrt(ops.total(grad * grad)), 0.5)
        return param - self.lr * momentum / ops.sqrt(rows) / norm, {"momentum": momentum, "rows": rows, "norm": norm}


def row_momentum(params, steps, lr=0.1):
    momenta, rows, norm = [0] * len(params), [0] * len(params), 1
    for grads in steps:
        norm = (norm + sum(grad.square().sum() for grad in grads).sqrt()) / 2
        momenta = [0.5 * momentum + grad for momentum, grad in zip(momenta, grads, strict=True)]
        rows = [(row + m.square().mean(-1, keepdim=True)) / 2 for row, m in zip(rows, momenta, strict=True)]
        params = [p - lr * m / row.sqrt() / norm for p, m, row in zip(params, momenta, rows, strict=True)]
    return params


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {"max_grad_norm": 1e6, "ema_decay": 0.5}, 1e-5),
        (torch.float32, {"state_dtype": torch.int8}, 0.02),
        (torch.bfloat16, {"state_dtype": torch.int8, "rounding": "compensated"}, 0.03),
        (torch.float16, {"state_dtype": torch.bfloat16}, 0.01),
    ],
)
def test_reductions_go_with_every_storage_format(backend, dtype, options, tolerance):
    long_rows = [(9, 512), (7, 700), (2, 2100)] if backend.name == "llvm" else []  # in whole blocks, and across them
    params = make_params(backend.device, dtype, [(61, 71), (5,), *long_rows])
    starts, steps = [param.detach().double() for param in params], []
    optimizer = Optimizer(params, RowMomentum(lr=30.0), backend=backend.name, **options)
    for step in range(3):
        train(optimizer, [step])
        steps.append([param.grad.double() for param in params])
    for param, start, expected in zip(params, starts, row_momentum(starts, steps, 30.0), strict=True):
        assert (param - expected).norm() < tolerance * (expected - start).norm()


def test_a_skipped_step_leaves_no_trace(backend):
    params, twins = (make_params(backend.device, shapes=MATRICES) for _ in range(2))
    rule = graphs.Formula(("add", ("sorted", ("total", "grad")), EVERY_AXIS))
    optimizer, twin = (Optimizer(each, rule, backend=backend.name, skip_nonfinite=True) for each in (params, twins))
    for step in range(2):
        for each in (optimizer, twin):
            train(each, [step])
        params[1].grad[0, 0, 0] = math.inf
        optimizer.step()
        assert optimizer.last_step.skipped
        assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.filterwarnings("ignore:steepest steps .* unfused")
def test_a_total_takes_parameters_of_every_dtype_and_back_end(backend):
    params = [*make_params(backend.device), torch.zeros(5, 8, dtype=torch.float64, device=backend.device)[:, ::2]]
    optimizer = Optimizer([{"params": params[:1]}, {"params": params[1:]}], Finding(ops.total), backend=backend.name)
    for step, resting in enumerate([None, 0, 2, None]):
        set_grads(params, step)
        if resting is not None:
            params[resting].grad = None
        optimizer.step()
        expected = sum(param.grad.double().sum() for param in params if param.grad is not None)
        assert_close(optimizer.state[params[1]]["found"], expected)


@dataclass(frozen=True)
class Tally(Rule):
    gain: float = 1.0
    per_parameter: bool = False

    def slots(self):
        return {"tally": Slot(shared=True)}

    def update(self, param, grad, state, step):
        return param + state["tally"], {"tally": state["tally"] + (step if self.per_parameter else self.gain)}


def test_a_parameter_that_rests_or_joins_late_sees_the_shared_number_of_all(backend):
    params = [torch.zeros(2, device=backend.device) for _ in range(3)]
    optimizer = Optimizer(params[:2], Tally(), backend=backend.name)
    for step, active in enumerate([[1], [1], [], [0], [2], [1, 2]]):
        if step == 4:
            optimizer.add_param_group({"params": params[2:]})
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for index, param in enumerate(params):
            param.grad = torch.ones_like(param) if index in active else None
        optimizer.step()
    assert [param[0].item() for param in params] == [2, 0 + 1 + 4, 3 + 4]
    assert [state["tally"].item() for state in optimizer.state_dict()["state"].values()] == [5, 5, 5]


def test_a_shared_slot_cannot_differ_between_parameters_or_groups(backend):
    first, second = params = make_params(backend.device)
    with pytest.raises(TypeError, match=r"shared slot 'tally' of Tally .* differs from parameter to parameter"):
        train(Optimizer(params, Tally(per_parameter=True), backend=backend.name), [0])
    with pytest.raises(ValueError, match=r"gain goes into numbers that all .* got 1.0 and 2.0"):
        train(Optimizer([{"params": [first]}, {"params": [second], "gain": 2.0}], Tally(), backend=backend.name), [0])
    assert_close(params, make_params(backend.device), rtol=0, atol=0)


@dataclass(frozen=True)
class Uneven(Rule):
    def update(self, param, grad, state, step):
        return param - (ops.total(grad) if param.ndim > 1 else ops.total(grad * ops.total(param))), {}


def test_totals_that_do_not_pair_up_are_refused(backend):
    with pytest.raises(TypeError, match=r"Uneven must call ops.total in the same way"):
        train(Optimizer(make_params(backend.device), Uneven(), backend=backend.name), [0])


@pytest.mark.parametrize("rule", [Finding(ops.total), Tally()], ids=["total", "shared"])
def test_stepping_in_backward_refuses_a_total_by_name(rule):
    with pytest.raises(ValueError, match=f"cannot honour {type(rule).__name__}: with ops.total"):
        steepest.step_in_backward(Optimizer(make_params(), rule))


def two_updates(params, lr, scale=1.0):
    rule, steps = RowMomentum(lr), []
    state, new = functional.init(rule, params), params
    for _ in range(2):
        steps.append([scale * (param - 0.3) ** 3 for param in new])
        new, state = functional.update(rule, new, steps[-1], state, differentiable=True)
    return new, steps


def test_the_functional_form_has_totals_over_the_nest_and_true_derivatives():
    params, lr = make_params(dtype=torch.float64, shapes=[(3, 2), (4,)]), torch.tensor(0.1, dtype=torch.float64)
    new, steps = two_updates(params, lr)
    assert_close(new, row_momentum(params, steps))
    assert torch.autograd.gradcheck(
        lambda lr, *each: tuple(two_updates(list(each), lr)[0]), [lr.requires_grad_(), *params]
    )


def test_under_vmap_each_member_has_its_own_sums():
    params, scales = make_params(dtype=torch.float64, shapes=[(3, 2), (4,)]), torch.tensor([0.5, 1.0, 7.0]).double()
    batched = torch.vmap(lambda scale: two_updates(params, 0.1, scale)[0])(scales)
    for index, scale in enumerate(scales):
        assert_close([each[index] for each in batched], row_momentum(params, two_updates(params, 0.1, scale)[1]))


def test_a_differentiable_step_in_place_passes_a_gradient_through_a_total():
    def in_place(*starts):
        params = [start.clone() for start in starts]
        optimizer = Optimizer([{"params": [torch.zeros(1)]}], RowMomentum(), differentiable=True)
        optimizer.param_groups[0]["params"] = params
        for _ in range(2):
            for param in params:
                param.grad = (param - 0.3) ** 3
            optimizer.step()
        return params

    starts = make_params(dtype=torch.float64, shapes=[(3, 2), (4,)])
    ours, expected = in_place(*starts), two_updates(starts, 0.1)[0]
    assert_close(*(torch.autograd.grad(sum(x.square().sum() for x in each), starts) for each in (ours, expected)))
