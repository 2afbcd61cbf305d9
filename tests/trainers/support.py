"""A small regression, for trainers that take any model."""

import torch
from torch import nn

SETTINGS = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}  # with a large eps, a wrong clip factor shows in Adam
CLIP = 0.05


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 1))


def batches(count=8):
    return list(torch.randn(count, 4, 6, generator=torch.Generator().manual_seed(0)))


def loss_of(model, batch):
    return (model(batch[:, :5]).float() - batch[:, 5:]).square().mean()


def assert_weights_close(ours, theirs, atol=1e-6):
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=atol)
