import copy
import io
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from steepest import Rule, rules
from steepest.recipes import MetaOptimizer
from tests.table import TABLE

pytestmark = [pytest.mark.usefixtures("float64_default"), pytest.mark.filterwarnings("error:There is a performance")]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4))


def tasks(seed=0, shape=(3, 5, 4)):
    """A support and a query batch."""
    x, y, query_x, query_y = torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed))
    return (x, y), (query_x, query_y)


def grads(model):
    return {name: param.grad for name, param in model.named_parameters()}


def fitted_by_torch(model, x, y, steps, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)):
    model = copy.deepcopy(model)
    optimizer = optimizer(model)
    for _ in range(steps):
        mse_loss(model(x), y).backward()
        optimizer.step()
        model.zero_grad()
    return model


def assert_matches_finite_differences(meta, support, query):
    """Along one random direction for each tensor that the outer step trains."""
    params = [param for group in meta.optimizer.param_groups for param in group["params"]]
    meta.backward(support, query)
    for param, grad in [(param, param.grad.clone()) for param in params]:
        own, direction, losses = param.detach().clone(), torch.randn_like(param), []
        for shift in (1e-6, -1e-6):
            param.data = own + shift * direction
            losses.append(meta.backward(support, query))
        param.data = own
        assert_close((grad * direction).sum(), (losses[0] - losses[1]) / 2e-6, rtol=1e-6, atol=1e-8)


class Branching(nn.Module):
    """Changes nothing, but `vmap` cannot take it."""

    def forward(self, x):
        return x if x.isfinite().all() else x.nan_to_num()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.tied, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.tied.weight = self.first.weight
        self.again = self.first

    def forward(self, x):
        return self.again(self.tied(self.frozen(self.first(x).tanh())))


@dataclass(frozen=True)
class Halving(Rule):
    def update(self, param, grad, state, step):
        return param - grad / 2, {}


def parabola(**options):
    """A model whose loss is w²/2, at w = 1."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    batch = torch.ones(2, 1, 1), torch.zeros(2, 1, 1)
    return model.weight, MetaOptimizer(model, lambda out, y: mse_loss(out, y) / 2, **options), batch


@pytest.mark.parametrize(("method", "expected"), [("maml", 0.81), ("first_order", 0.9), ("reptile", 0.1)])
@pytest.mark.parametrize(
    "rate", [{"inner_lr": 0.1}, {"inner_rule": rules.SGD(0.1)}, {"inner_lr": 0.1, "inner_rule": rules.SGD()}]
)
def test_backward_adds_the_meta_gradient_of_a_parabola(method, expected, rate):
    weight, meta, batch = parabola(method=method, **rate)
    for calls in (1, 2):
        loss = meta.backward(batch, batch)
        assert (weight.item(), weight.grad.item()) == pytest.approx((1, calls * expected))
    assert loss.item() == pytest.approx(0.9**2 / 2)
    assert not loss.requires_grad


@pytest.mark.parametrize(
    ("options", "end"), [({"inner_lr": 0.01, "inner_rule": rules.SGD()}, 0.99), ({"inner_rule": Halving()}, 0.5)]
)
def test_a_rule_takes_a_passed_rate_that_equals_the_default_and_needs_none(options, end):
    _, meta, (x, y) = parabola(**options)
    assert meta.adapt(x[0], y[0], steps=1)(x[0]).item() == pytest.approx(end)


@pytest.mark.parametrize("method", ["maml", "first_order"])
def test_a_learned_rate_has_its_gradient_and_may_turn_negative(method):
    _, meta, (x, y) = parabola(method=method, inner_lr=0.1, learn_inner_lr=True, inner_rule=rules.SGD())
    meta.backward((x, y), (x, y))
    assert meta.inner_lrs["weight"].grad.item() == pytest.approx(-0.9)  # of (1 - rate)² / 2
    meta.inner_lrs["weight"].data.fill_(-0.5)
    assert meta.adapt(x[0], y[0], steps=1)(x[0]).item() == pytest.approx(1.5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learn_inner_lr": True},
        {"adapt_only": lambda name: name.startswith("2.")},
        {"inner_rule": rules.SGD(momentum=0.9, weight_decay=0.1)},
        {"inner_rule": rules.Adam(eps=1e-3), "learn_inner_lr": True},
    ],
)
def test_meta_gradients_match_finite_differences(options):
    assert_matches_finite_differences(MetaOptimizer(mlp(), mse_loss, inner_lr=0.1, inner_steps=3, **options), *tasks())


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.BatchNorm1d(4), lambda: nn.LayerNorm(4), lambda: weight_norm(nn.Linear(4, 4))],
    ids=["batch", "layer", "weight"],
)
def test_meta_gradients_through_norms_match_finite_differences(layer):
    model, (support, query) = mlp(layer()), tasks()
    meta, (x, y) = MetaOptimizer(model, mse_loss, inner_lr=0.1), (part[0] for part in support)
    assert_close(meta.adapt(x, y, steps=2)(x), fitted_by_torch(model, x, y, 2)(x))
    assert_matches_finite_differences(meta, support, query)


@pytest.mark.parametrize(("training", "count"), [(True, 2), (False, 2), (True, 1)])
def test_attention_has_second_derivatives(training, count):
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, activation="gelu", batch_first=True).train(training)
    assert_matches_finite_differences(MetaOptimizer(model, mse_loss, inner_lr=0.1), *tasks(shape=(count, 2, 3, 4)))
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"padding_idx": -1}, {"sparse": True}])
def test_every_task_adapts_an_embedding_as_torch_does(options):
    model, ids, y = nn.Embedding(3, 4, **options), torch.arange(15).view(3, 5) % 3, torch.randn(3, 5, 4)
    loss = MetaOptimizer(model, mse_loss, inner_lr=0.1, inner_steps=2).backward((ids, y), (ids, y))
    fits = [fitted_by_torch(model, x, target, 2)(x) for x, target in zip(ids, y, strict=True)]
    assert_close(loss, mse_loss(torch.stack(fits), y))
    assert model.padding_idx is None or not model.weight.grad[model.padding_idx].any()


@pytest.mark.parametrize(("name", "cause"), [("Muon", "orthogonalises matrices"), ("SOAP", "cannot be differentiated")])
def test_an_inner_rule_that_cannot_serve_is_refused_by_name(name, cause):
    meta = MetaOptimizer(mlp(nn.ReLU()), mse_loss, inner_rule=getattr(rules, name)())
    with pytest.raises((ValueError, RuntimeError), match=f"{name} {cause}"):
        meta.backward(*tasks())


def test_muon_adapts_the_matrices():
    model, matrices = mlp(nn.ReLU()), lambda name: name.endswith("weight")
    MetaOptimizer(model, mse_loss, inner_rule=rules.Muon(lr=0.05), adapt_only=matrices).backward(*tasks())
    assert all(grad.isfinite().all() and grad.any() for grad in grads(model).values())


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.vectors and row.differentiable])
def test_any_rule_adapts_as_torchs_class_and_has_a_finite_meta_gradient(name):
    model, (support, query) = mlp(nn.ReLU()), tasks()
    meta = MetaOptimizer(model, mse_loss, inner_steps=2, inner_rule=getattr(rules, name)(lr=0.05))
    loss = meta.backward(support, query)
    assert all(grad.isfinite().all() for grad in grads(model).values())
    if hasattr(torch.optim, name) and name != "SparseAdam":
        optimizer = lambda model: getattr(torch.optim, name)(model.parameters(), lr=0.05)  # noqa: E731
        fits = [fitted_by_torch(model, x, y, 2, optimizer)(at) for x, y, at, _ in zip(*support, *query, strict=True)]
        assert_close(loss, mse_loss(torch.stack(fits), query[1]))


@pytest.mark.parametrize("method", ["first_order", "reptile"])
def test_first_order_methods_match_copies_trained_by_torch(method):
    model, (support, query) = mlp(nn.BatchNorm1d(4)), tasks()
    settings = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.3}
    expected = dict.fromkeys(grads(model), 0)
    for x, y, query_x, query_y in zip(*support, *query, strict=True):
        fit = fitted_by_torch(model, x, y, 3, lambda model: torch.optim.SGD(model.parameters(), **settings))
        mse_loss(fit(query_x), query_y).backward()
        for name, param in fit.named_parameters():
            expected[name] += (param.grad if method == "first_order" else model.get_parameter(name) - param) / 3
    meta = MetaOptimizer(model, mse_loss, inner_steps=3, method=method, inner_rule=rules.SGD(**settings))
    meta.backward(support, query)
    assert_close(grads(model), expected)


def test_step_is_adam_on_the_meta_gradient_alone_with_further_options():
    weight, meta, batch = parabola(meta_lr=0.5, inner_lr=0.1, eps=1.0)
    weight.grad = torch.full_like(weight, 100.0)
    with torch.no_grad():
        meta.step(batch, batch)
    assert weight.item() == pytest.approx(1 - 0.5 * 0.81 / 1.81)
    assert weight.grad is None


@pytest.mark.parametrize("method", ["maml", "first_order", "reptile"])
def test_a_model_that_vmap_refuses_warns_once_and_gives_the_same_result(method, recwarn):
    model = mlp(nn.BatchNorm1d(4), nn.Identity())
    refused = copy.deepcopy(model)
    refused[2] = Branching()
    for each in (model, refused):
        MetaOptimizer(each, mse_loss, inner_lr=0.1, inner_steps=2, method=method).backward(*tasks())
        assert len(recwarn) == (each is refused)
    assert "task by task" in str(recwarn[0].message)
    assert_close(grads(refused), grads(model))


def test_a_recurrent_model_has_second_derivatives():
    meta = MetaOptimizer(nn.LSTM(4, 4), lambda output, y: mse_loss(output[0], y), inner_lr=0.1)
    with pytest.warns(UserWarning, match="task by task"):
        assert_matches_finite_differences(meta, *tasks())


def test_a_models_own_error_is_raised_and_not_blamed_on_vmap():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        MetaOptimizer(mlp(), mse_loss).step(*tasks(shape=(3, 5, 7)))


def test_activation_checkpointing_is_refused():
    model = mlp()
    model.forward = lambda x: checkpoint(model[0], x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        MetaOptimizer(model, mse_loss).step(*tasks())


def test_one_task_never_affects_the_next_or_the_model():
    model = mlp(nn.BatchNorm1d(4), nn.Dropout())
    meta, before = MetaOptimizer(model, mse_loss, inner_lr=0.1), copy.deepcopy(model.state_dict())
    a, b = tasks(shape=(5, 4))
    alone = meta.adapt(*b)
    meta.adapt(*a)
    after_a = meta.adapt(*b)
    assert all(grad is None for grad in grads(model).values())
    after_a(a[0])  # in training mode, which must not move its statistics either
    meta.backward(*tasks())
    model.eval()
    assert_close(after_a(a[0]), alone(a[0]), rtol=0, atol=0)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_fitted_function_keeps_its_own_statistics_and_weights():
    model, (x, y) = mlp(nn.BatchNorm1d(4)), tasks(shape=(5, 4))[0]
    meta = MetaOptimizer(model, mse_loss, meta_lr=0.1, inner_lr=0.1, adapt_only=lambda name: name.startswith("3."))
    expected = fitted_by_torch(model, x, y, 10, lambda model: torch.optim.SGD(model[3].parameters(), 0.1)).eval()
    with torch.inference_mode():
        predict = meta.adapt(x.clone(), y.clone())
    meta.step(*tasks())
    model.eval()
    assert_close(predict(x), expected(x))
    assert not predict(x).requires_grad


@pytest.mark.parametrize("method", ["maml", "first_order", "reptile"])
@pytest.mark.parametrize("rule", [None, rules.SGD(0.1)])
def test_unused_frozen_and_tied_parameters(method, rule):
    model, (x, y) = Awkward(), tasks(shape=(5, 4))[0]
    meta = MetaOptimizer(model, mse_loss, inner_lr=0.1, inner_steps=2, method=method, inner_rule=rule)
    assert_close(meta.adapt(x, y, steps=3)(x), fitted_by_torch(model, x, y, 3)(x))
    weight, before = model.first.weight, copy.deepcopy(model.state_dict())
    meta.step(*tasks())
    assert model.tied.weight is model.again.weight is model.first.weight is weight
    for name, value in model.state_dict().items():
        assert torch.equal(value, before[name]) == name.startswith(("frozen", "unused"))


def test_a_tied_parameter_is_chosen_by_either_name():
    meta = MetaOptimizer(Awkward(), mse_loss, learn_inner_lr=True, adapt_only=lambda name: name == "tied.weight")
    assert list(meta.inner_lrs) == ["first.weight"]


def test_inputs_may_be_nests():
    model, (support, query) = mlp(), tasks()
    expected = MetaOptimizer(model, mse_loss).backward(support, query)
    model.register_forward_pre_hook(lambda _, args: args[0]["features"])
    nested = [({"features": x}, y) for x, y in (support, query)]
    assert_close(MetaOptimizer(model, mse_loss).backward(*nested), expected)


@pytest.mark.filterwarnings("ignore:steepest. vmap")
@pytest.mark.parametrize("layer", [nn.Identity, Branching])
def test_a_resumed_run_matches_one_that_never_stopped(layer):
    def start():
        model = mlp(nn.Dropout(), layer())
        return model, MetaOptimizer(model, mse_loss, meta_lr=0.01, inner_lr=0.1, learn_inner_lr=True)

    def train(meta, seeds):
        for seed in seeds:
            torch.manual_seed(seed)
            meta.step(*tasks(seed))

    whole, resumed, file = start(), start(), io.BytesIO()
    train(whole[1], range(3))
    torch.save([part.state_dict() for part in whole], file)
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    for _, meta in (whole, resumed):
        train(meta, range(3, 6))
    assert_close(*((model.state_dict(), meta.inner_lrs) for model, meta in (whole, resumed)), rtol=0, atol=0)
    assert all(rate != 0.1 for rate in whole[1].inner_lrs.values())
    with pytest.raises(ValueError, match="pass the same learn_inner_lr"):
        MetaOptimizer(whole[0], mse_loss).load_state_dict(whole[1].state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fomaml"}, "method must be one of"),
        ({"inner_lr": 0}, "inner_lr must be"),
        ({"inner_steps": 0}, "inner_steps must be"),
        ({"inner_steps": 1.5}, "inner_steps must be"),
        ({"method": "reptile", "learn_inner_lr": True}, "Reptile has no gradient"),
        ({"inner_rule": rules.Adam}, "instance of a Rule"),
        ({"inner_rule": rules.Adam(0.2), "inner_lr": 0.1}, "give the learning rate in one place"),
        ({"inner_rule": Halving(), "inner_lr": 0.1}, "Halving has no field lr"),
        ({"inner_rule": Halving(), "learn_inner_lr": True}, "needs an inner_rule with an lr"),
        ({"adapt_only": "0.weight"}, "adapt_only must be a function"),
        ({"adapt_only": lambda name: "head" in name}, r"none of the model's parameters: \['0.weight'"),
        ({"max_grad_nrom": 1}, "max_grad_norm"),
    ],
)
def test_a_faulty_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MetaOptimizer(mlp(), mse_loss, **options)


def test_a_faulty_call_is_named():
    meta, (support, query) = MetaOptimizer(mlp(), mse_loss), tasks()
    with pytest.raises(ValueError, match=r"same number of tasks.*'query': \[\(2, 5, 4\)"):
        meta.step(support, [part[:2] for part in query])
    with pytest.raises(TypeError, match="support must be a pair"):
        meta.step(*support)
    with pytest.raises(ValueError, match="steps must be"):
        meta.adapt(*support, steps=-1)
    with pytest.raises(ValueError, match=r"loss_fn must return a 0-d tensor for one task, got the shape \(5, 4\)"):
        MetaOptimizer(mlp(), nn.MSELoss(reduction="none")).step(support, query)
    with pytest.raises(ValueError, match="all frozen"):
        MetaOptimizer(mlp().requires_grad_(False), mse_loss).step(support, query)
