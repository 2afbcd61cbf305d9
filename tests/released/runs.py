"""Runs whose defaults have changed since format 1.

`runs.xz` has what `record` gave with that release. Never write it again.
"""

import io
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import steepest
from steepest import ops


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))


class Stage(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block())


class Model(nn.Module):
    """That release's `param_groups` took a stage for one block, and decayed the positions."""

    def __init__(self):
        super().__init__()
        self.positions, self.tokens = nn.Parameter(torch.randn(1, 3, 4)), nn.Embedding(5, 4)
        self.stages = nn.ModuleList([Stage(), Stage()])
        self.late, self.head = nn.Embedding(5, 4), nn.Linear(4, 2)


@dataclass(frozen=True)
class Undeclared(steepest.Rule):
    lr: float = 0.1

    def slots(self):
        return {"v": steepest.Slot()}

    def update(self, param, grad, state, step):
        v = ops.lerp(state["v"], grad * grad + 1, 0.1)
        return param - self.lr * grad / ops.sqrt(v), {"v": v}


def of_timm(name):
    def build(model):
        steepest.integrations.timm.register()
        return timm.optim.create_optimizer_v2(model, f"steepest_{name}", lr=0.1, weight_decay=0.1)

    return build


def with_a_further_group(model):
    return steepest.Lion([*steepest.param_groups(model.stages, 0.1, 0.1, 0.5), {"params": model.head.parameters()}])


RUNS = {
    "an average": lambda model: steepest.AdamW(model, lr=0.1, ema_decay=0.9),
    "a warmed average": lambda model: steepest.SGD(model, lr=0.1, ema_decay=0.9, ema_warmup=True),
    "Muon": lambda model: steepest.Muon(model, lr=0.1, adamw_lr=0.1),
    "LARS": lambda model: steepest.LARS(model, lr=0.1),
    "param_groups": lambda model: steepest.AdamW(steepest.param_groups(model, 0.1, 0.1, 0.5)),
    "param_groups without layer decay": lambda model: steepest.AdamW(steepest.param_groups(model, 0.1, 0.1)),
    "param_groups without weight decay": lambda model: steepest.SGD(steepest.param_groups(model, 0.1, 0.0, 0.5)),
    "param_groups and a further group": with_a_further_group,
    "timm's adafactor": of_timm("adafactor"),
    "timm's muon": of_timm("muon"),
    "an undeclared slot": lambda model: steepest.Optimizer(model, Undeclared(), state_dtype=torch.int8),
}
DISTRIBUTED = ("an average", "a warmed average", "Muon")
PICKLED = ("an average", "an undeclared slot")


def start(name):
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False) if name == "an undeclared slot" else Model().double()
    optimizer = RUNS[name](model)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, steepest.schedules.warmup_linear(1, 9))


def go(model, optimizer, scheduler, steps):
    """The weights afterwards, and their average if there is one."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
        scheduler.step()
    model.zero_grad()
    sets = model.state_dict(), *([optimizer.ema_state_dict(model)] if optimizer.defaults["ema_decay"] else [])
    return torch.cat([value.flatten() for each in sets for value in each.values()])


def record():
    """By name: the checkpoint, the pickle, the files of a distributed checkpoint, and the result three steps later."""
    saved = {}
    for index, name in enumerate(RUNS):
        go(*(run := start(name)), range(3))
        torch.save([part.state_dict() for part in run], states := io.BytesIO())
        torch.save(run if name in PICKLED else None, pickled := io.BytesIO())
        if name in DISTRIBUTED:
            dcp.save(get_optimizer_state_dict(*run[:2]), checkpoint_id=f"run{index}")
        files = {path.name: path.read_bytes() for path in Path(f"run{index}").glob("*")}
        saved[name] = states.getvalue(), pickled.getvalue(), files, go(*run, range(3, 6))
    return saved
