"""Tunes a learning rate by its gradient.

A small network is trained for a few steps, and the validation loss is differentiated through all of them.
"""

import math

import torch

import steepest
from steepest import functional, rules

INNER_STEPS, META_STEPS = 10, 25

torch.manual_seed(0)
inputs = torch.randn(128, 4)
targets = torch.sin(inputs @ torch.randn(4, 1) / 2)
training, validation = zip(inputs.chunk(2), targets.chunk(2), strict=True)

model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def loss_of(params, x, y):
    return torch.nn.functional.mse_loss(torch.func.functional_call(model, params, x), y)


def loss_after_training(lr):
    """Every run starts from the model's own weights, which `update` leaves as they are."""
    rule = rules.SGD(lr=lr, momentum=0.5)
    params = dict(model.named_parameters())
    state = functional.init(rule, params)
    for _ in range(INNER_STEPS):
        grads = torch.func.grad(loss_of)(params, *training)
        params, state = functional.update(rule, params, grads, state, differentiable=True)
    return loss_of(params, *validation)


log_lr = torch.tensor(math.log(1e-3), requires_grad=True)  # as a logarithm, the rate stays positive
tuner = steepest.Adam([log_lr], lr=0.3, betas=(0.5, 0.8))
history = []
for step in range(META_STEPS):
    loss = loss_after_training(log_lr.exp())
    history.append((log_lr.exp().item(), loss.item()))
    tuner.zero_grad()
    loss.log().backward(inputs=[log_lr])
    tuner.step()
    if step % 5 == 0 or step == META_STEPS - 1:
        print(f"step {step:2}: rate {history[-1][0]:.4f}, validation loss {history[-1][1]:.4f}")
