"""Autocast changes no step, and serves no weights from before one of our writes."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import steepest
from steepest import functional, recipes, rules
from tests.support import BITWISE, make_params, set_grads
from tests.table import EVERY, MODERN, WHOLE, Case

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.slow_in_interpreter
def test_a_step_over_whole_tensors_is_the_same_inside_autocast(backend, name, dtype):
    sides = [make_params(backend.device, shapes=[(12, 12)]) for _ in range(2)]
    for inside, params in enumerate(sides):
        optimizer = getattr(steepest, name)(params, backend=backend.name)
        for step in range(12 if name == "SOAP" else 2):
            set_grads(params, step, 1e-4)
            with torch.autocast(backend.device, dtype, enabled=bool(inside)):
                optimizer.step()
    assert_close(*sides, **BITWISE)


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("case", [case for case in MODERN if case.row.differentiable], ids=str)
def test_a_functional_update_is_the_same_inside_autocast(case, differentiable):
    rule, (param, grad) = getattr(rules, case.name)(**case.arguments), make_params(shapes=[(12, 12)] * 2)
    arguments = rule, param, 1e-4 * grad, functional.init(rule, param)
    with torch.autocast("cpu", torch.float16):
        inside, _ = functional.update(*arguments, differentiable=differentiable)
    assert_close(inside, functional.update(*arguments, differentiable=differentiable)[0], **BITWISE)


def step(model, optimizer, stack):
    optimizer.step()


def step_in_backward(model, optimizer, stack):
    stack.enter_context(steepest.step_in_backward(optimizer))
    model.weight.sum().backward()


def enter_the_average(model, optimizer, stack):
    stack.enter_context(optimizer.ema_weights())


def leave_the_average(model, optimizer, stack):
    with optimizer.ema_weights():
        model(model.weight.new_ones(4))


def switch_to_eval(model, optimizer, stack):
    optimizer.eval()


def switch_back(model, optimizer, stack):
    optimizer.eval()
    model(model.weight.new_ones(4))
    optimizer.train()


def update_in_place(model, optimizer, stack):
    rule = rules.SGD(lr=1.0)
    functional.update_(rule, model.weight, model.weight.grad, functional.init(rule, model.weight))


def initialise(model, optimizer, stack):
    steepest.init_normal_(model, seed=0)


@pytest.mark.parametrize(
    "write",
    [
        step,
        step_in_backward,
        enter_the_average,
        leave_the_average,
        switch_to_eval,
        switch_back,
        update_in_place,
        initialise,
    ],
)
def test_a_forward_pass_after_any_write_of_ours_sees_the_weights_as_they_are(backend, write):
    model = nn.Linear(4, 4, bias=False).to(backend.device)
    optimizer = steepest.ScheduleFreeAdamW(model, lr=1.0, ema_decay=0.5, backend=backend.name)
    for index in range(3):
        set_grads(model.parameters(), index)
        optimizer.step()
    inputs = torch.eye(4, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16), contextlib.ExitStack() as stack:
        model(inputs)
        write(model, optimizer, stack)
        assert_close(model(inputs), model.weight.T.bfloat16(), **BITWISE)


class InFloat32(nn.Linear):
    """A layer that opts out of autocast, in the backward pass too."""

    def forward(self, inputs):
        with torch.autocast("cpu", enabled=False):
            return super().forward(inputs.float())


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), InFloat32(8, outputs))


@pytest.mark.parametrize("d_steps", [1, 2])
def test_a_gan_trains_inside_one_autocast_block_as_it_does_without_the_cache(d_steps):
    results = []
    for cache_enabled in (True, False):
        torch.manual_seed(0)
        networks = nn.ModuleList([network(2, 3), network(3, 1)])
        gan = recipes.GANOptimizer(
            *networks, g_lr=0.1, d_lr=0.1, betas=(0.5, 0.9), eps=1.0, penalty=None, d_steps=d_steps
        )
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
            for _ in range(4):
                gan.step(torch.randn(6, 3), torch.randn(6, 2))
        results.append(networks.state_dict())
    assert_close(*results, rtol=0, atol=2e-3)  # a cached cast adds up its gradients in bfloat16


def test_ppos_step_is_the_same_inside_autocast():
    results = []
    for inside in (True, False):
        torch.manual_seed(0)
        policy, value = networks = nn.ModuleList([network(2, 1), network(2, 1)])
        ppo, (inputs, rest) = recipes.PPOOptimizer(policy, value, eps=1.0), (torch.randn(6, 2), torch.randn(3, 6))
        with torch.autocast("cpu", torch.bfloat16):
            log_prob, values = policy(inputs), value(inputs)
        with torch.autocast("cpu", torch.bfloat16, enabled=inside):
            ppo.step(log_prob, rest[0], rest[1], values, rest[2])
        results.append(networks.state_dict())
    assert_close(*results, **BITWISE)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_optimizer_trains_a_transformer_alike_inside_and_outside_autocast(case, seed):
    """Most rows of the embeddings get no gradient. One run stays in a single autocast block from start to end."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    start = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes))
    tokens = torch.randint(200, (2, 12))

    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    def train(inside):
        model = copy.deepcopy(start)
        optimizer = Case(case.name, {"lr": case.row.rate} | ({"d0": 2e-3} if case.name == "Prodigy" else {})).ours(
            model, max_grad_norm=1.0
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        with torch.autocast("cpu", torch.bfloat16) if inside else contextlib.nullcontext():
            for _ in range(3):
                loss = loss_of(model)
                with torch.autocast("cpu", enabled=False):
                    loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return model

    inside, outside = train(True), train(False)
    assert all(param.isfinite().all() for param in inside.parameters())
    assert_close(inside.state_dict(), outside.state_dict(), **BITWISE)
    assert loss_of(inside) < loss_of(start) - 0.01
