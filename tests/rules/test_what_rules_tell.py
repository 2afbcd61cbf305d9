"""Whatever a built-in rule tells the engine, a user's can tell it too, or it is found from the trace."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import steepest
from steepest import Optimizer, Rule, Slot, functional, ops, rules
from tests.support import make_params, train


def test_no_hook_is_private():
    for cls in Rule, Slot, steepest.Wrapper:
        assert [name for name in vars(cls) if name.startswith("_") and not name.endswith("__")] == []


@dataclass(frozen=True)
class Decoupled(Rule):
    lr: float = 0.1
    weight_decay: float = 0.5

    def direction(self, param, grad, state, step):
        return ops.sign(grad), {}


class Penalized(Decoupled):
    def direction(self, param, grad, state, step):
        return ops.sign(grad) + self.weight_decay * param, {}


@pytest.mark.parametrize("rule", [Decoupled(), Penalized()], ids=lambda rule: type(rule).__name__)
def test_a_direction_gets_its_decay_once(rule):
    params = make_params()
    train(Optimizer(params, rule), [0])
    assert_close(params, [0.95 * old - 0.1 * new.grad.sign() for old, new in zip(make_params(), params, strict=True)])


def test_a_decay_that_a_whole_function_may_have_applied_is_an_error():
    rule = type("Unsure", (Decoupled,), {"direction": lambda self, _, grad, *__: (whole(self, grad), {})})
    whole = ops.whole(lambda rule, grad: grad)
    with pytest.raises(TypeError, match="decoupled_weight_decay = False"):
        train(Optimizer(make_params(), rule()), [0])


class Shrinking(rules.SGD):
    def update(self, param, grad, state, step):
        return super().update(0.9 * param, grad, state, step)


class Drifting(rules.Adagrad):
    def direction(self, param, grad, state, step):
        return super().direction(param, grad + 0.1, state, step)


@dataclass(frozen=True)
class Signs(Rule):
    lr: float = 0.1
    sparse_gradients = "accepted"

    def direction(self, param, grad, state, step):
        return ops.tanh(grad), {}


@pytest.mark.filterwarnings("ignore:steepest steps every row")
@pytest.mark.parametrize(
    ("rule", "rests"),
    [
        (Shrinking(lr=0.1), False),
        (Drifting(), False),
        (steepest.wrap(rules.SGD(lr=0.1), steepest.wrappers.Lookahead(2)), False),
        (steepest.wrap(rules.SGD(lr=0.1), steepest.wrappers.Langevin()), False),
        (rules.SGD(lr=0.1, maximize=True), True),
        (rules.Adagrad(rowwise=True, initial_accumulator_value=1), True),
        (Signs(), True),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_sparse_gradient_gives_a_dense_ones_result_and_spares_the_rows_that_would_rest(quick_backend, rule, rests):
    sparse, dense = (make_params(quick_backend.device, shapes=[(9, 4)]) for _ in range(2))
    optimizers = [Optimizer(params, rule, backend=quick_backend.name) for params in (sparse, dense)]
    for step in range(4):
        dense[0].grad = torch.zeros_like(dense[0]).index_fill(0, torch.tensor(step).to(quick_backend.device), 0.5)
        sparse[0].grad = dense[0].grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(sparse, dense)
    assert ("rows that were looked up" in optimizers[0].explain()) == rests


@dataclass(frozen=True)
class OwnAdam(Rule):
    lr: float = 1e-3

    def slots(self):
        return {"m": Slot(divided_by="v"), "v": Slot(), "slow": Slot(narrowest=torch.bfloat16)}

    def direction(self, param, grad, state, step):
        m, v = ops.lerp(state["m"], grad, 0.1), ops.lerp(state["v"], grad * grad, 0.001)
        return m / (ops.sqrt(v) + 1e-8), {"m": m, "v": v, "slow": m}


def test_a_users_slots_are_stored_as_adams_are():
    own, adams = (Optimizer(make_params(shapes=[(4096,)]), x, state_dtype="int4") for x in (OwnAdam(), rules.Adam()))
    train(own, [0]), train(adams, [0])
    (found,), (expected,) = own.state.values(), adams.state.values()
    assert found.pop("slow").dtype == torch.bfloat16
    assert [key.replace("exp_avg_sq", "v").replace("exp_avg", "m") for key in expected] == list(found)


@dataclass(frozen=True)
class Polyak(Rule):
    def slots(self):
        return {"mean": Slot(init=Slot.WEIGHTS, evaluated_at=1.0)}

    def update(self, param, grad, state, step):
        return param - grad, {"mean": ops.lerp(state["mean"], param - grad, 1 / step)}


def test_a_users_rule_may_have_weights_to_evaluate():
    params, visited = make_params(shapes=[(3,)]), []
    optimizer = Optimizer(params, Polyak())
    for step in range(4):
        train(optimizer, [step])
        visited.append(params[0].detach().clone())
    optimizer.eval()
    assert_close(params[0], torch.stack(visited).mean(0))
    optimizer.train()
    assert torch.equal(params[0], visited[-1])


@pytest.mark.parametrize(
    "slot", [Slot(shape=lambda s: (s[1], s[1])), Slot(when=lambda s: 1 / (s[0] - 3)), Slot(shape=len)]
)
def test_an_error_in_a_slots_function_names_the_slot_and_the_parameter(slot):
    rule = type("Own", (Rule,), {"slots": lambda _: {"gram": slot}, "update": lambda _, p, g, s, t: (p, s)})()
    bias = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match=r"slot 'gram' cannot take parameter 'layer\.bias', of the shape \(3,\)"):
        train(Optimizer([("layer.bias", bias)], rule), [0])
    with pytest.raises(ValueError, match=r"slot 'gram' cannot take params\['bias'\]"):
        functional.init(rule, {"bias": copy.deepcopy(bias)})
