"""Helpers for saving and resuming with torch.distributed.checkpoint."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import steepest
from tests.distributed.pool import run
from tests.distributed.support import (
    CLIP,
    SETTINGS,
    assert_whole_close,
    fit,
    make_model,
    sharded,
    whole,
)

FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "int4": (torch.float32, {"state_dtype": torch.int4}),
    "stochastic": (torch.bfloat16, {}),
    "compensated": (torch.bfloat16, {"rounding": "compensated"}),
}


def start(form="float32", seed=0):
    """A model and its optimizer: sharded on ranks, and plain in the test's own process."""
    dtype, options = FORMATS[form]
    model = make_model(seed).to(dtype)
    model = sharded(model) if dist.is_initialized() else model
    return model, steepest.AdamW(model, max_grad_norm=CLIP, ema_decay=0.5, ema_warmup=False, **SETTINGS | options)


def go(model, optimizer, steps):
    fit(model, optimizer, steps, None if dist.is_initialized() else (0, 1))


def anywhere(size, function, *args):
    return function(*args) if size == 1 else run(size, function, *args)


def state_of(model, optimizer, flat=False):
    both = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    return dict(zip(("model", "optimizer"), both, strict=True))


def load(model, optimizer, path, flat=False, partial=False, planner=dcp.DefaultLoadPlanner):
    state = state_of(model, optimizer, flat)
    dcp.load(state, checkpoint_id=path, planner=planner(allow_partial_load=partial))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )


def snapshot(model, optimizer):
    """The whole weights and state, with coded slots decoded."""
    states = optimizer.torch_state_dict()["state"]
    return whole([*model.parameters(), *(value for index in sorted(states) for value in states[index].values())])


def results(model, optimizer):
    weights = whole(model.parameters())
    with optimizer.ema_weights():
        return weights + whole(model.parameters())


def save_and_go_on(folder, form, flat=False):
    model, optimizer = start(form)
    go(model, optimizer, range(3))
    dcp.save(state_of(model, optimizer, flat), checkpoint_id=folder / "run")
    saved = snapshot(model, optimizer)
    go(model, optimizer, range(3, 6))
    record = saved, snapshot(model, optimizer), results(model, optimizer)
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(record, folder / "unbroken.pt")


def resume(folder, form, flat, atol):
    saved, final, weights = torch.load(folder / "unbroken.pt")
    model, optimizer = start(form, seed=1)
    load(model, optimizer, folder / "run", flat)
    assert_whole_close(snapshot(model, optimizer), saved, atol=0)
    go(model, optimizer, range(3, 6))
    assert_whole_close(results(model, optimizer), weights, atol=atol)
    if not atol:
        assert_whole_close(snapshot(model, optimizer), final, atol=0)
    assert "not fused" not in optimizer.explain()
