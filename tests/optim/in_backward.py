"""A model and a loop for the tests of `step_in_backward`."""

import torch
from torch import nn


class Net(nn.Module):
    """Has a weight that is used twice, a layer that only some batches use, one that none does, and a frozen one."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.last = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.last.weight = self.first.weight
        self.sometimes, self.never, self.frozen = (nn.Parameter(torch.randn(width)) for _ in range(3))
        self.frozen.requires_grad_(False)

    def forward(self, batch):
        inputs = torch.randn(4, len(self.never), generator=torch.Generator().manual_seed(batch))
        hidden = self.first(inputs.to(self.never)).tanh() + self.frozen
        return self.last(hidden * self.sometimes if batch % 3 == 0 else hidden).square().mean()


def loop(model, optimizer, steps, accumulation_steps=1):
    for step in steps:
        for batch in range(step * accumulation_steps, (step + 1) * accumulation_steps):
            model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
