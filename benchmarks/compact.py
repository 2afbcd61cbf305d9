"""Measures AdamW's bytes and step time with each storage setting, beside other libraries' compact AdamW.

python benchmarks/compact.py    (the other libraries come with `pip install -e '.[benchmarks]'`)
"""

import argparse
import importlib
from functools import partial
from statistics import median

import torch

import steepest
from steepest.cli import devices
from steepest.cli.errors import InputError
from steepest.cli.tables import table

SHAPE = (1024, 1024)  # one for all, because torchao compiles a kernel for each
F32, BF16, INT8, INT4 = torch.float32, torch.bfloat16, torch.int8, torch.int4


def peer(module, params, name="AdamW8bit"):
    return getattr(importlib.import_module(module), name)(params)


CONTENDERS = {
    "torch fused, float32": (F32, partial(torch.optim.AdamW, fused=True)),
    "float32": (F32, steepest.AdamW),
    "float32, bfloat16 state": (F32, partial(steepest.AdamW, state_dtype=BF16)),
    "float32, int8 state": (F32, partial(steepest.AdamW, state_dtype=INT8)),
    "float32, int4 state": (F32, partial(steepest.AdamW, state_dtype=INT4)),
    "bfloat16, compensated": (BF16, partial(steepest.AdamW, rounding="compensated")),
    "bfloat16, nearest": (BF16, partial(steepest.AdamW, rounding="nearest")),
    "bfloat16": (BF16, steepest.AdamW),
    "bfloat16, int8 state": (BF16, partial(steepest.AdamW, state_dtype=INT8)),
    "bfloat16, int4 state": (BF16, partial(steepest.AdamW, state_dtype=INT4)),
    "bitsandbytes 8-bit, float32": (F32, partial(peer, "bitsandbytes.optim")),
    "bitsandbytes 8-bit, bfloat16": (BF16, partial(peer, "bitsandbytes.optim")),
    "torchao 8-bit, float32": (F32, partial(peer, "torchao.optim")),
    "torchao 8-bit, bfloat16": (BF16, partial(peer, "torchao.optim")),
    "torchao 4-bit, bfloat16": (BF16, partial(peer, "torchao.optim", name="AdamW4bit")),
}
"""The weights' dtype, and what makes the optimizer."""


def storages(value):
    """The bytes at each address that a tensor, or a wrapper of tensors, holds."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from storages(getattr(value, name))
    elif isinstance(value, torch.Tensor):
        yield value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()


def held_bytes(optimizer):
    """Weights, gradients and state."""
    values = [value for param, state in optimizer.state.items() for value in (param, param.grad, *state.values())]
    return sum(dict(pair for value in values for pair in storages(value)).values())


def steps(tensors, rounds, device):
    optimizers = {}
    for name, (dtype, make) in CONTENDERS.items():
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(SHAPE, device=device).to(dtype)) for _ in range(tensors)]
        for param in params:
            param.grad = torch.randn_like(param)
        try:
            optimizer = make(params)
            optimizer.step()  # makes the state, and compiles
            optimizer.step()
            optimizers[name] = optimizer
        except Exception as error:  # a library may be missing, or lack a kernel or a compiler for this device
            print(f"{name} cannot run: {type(error).__name__}: {error}")

    seconds = {name: [] for name in optimizers}
    for _ in range(rounds):  # they take turns, so that whatever else the machine does slows all alike
        for name, optimizer in optimizers.items():
            start = devices.clock(device)
            optimizer.step()
            seconds[name].append(devices.clock(device) - start)

    size = tensors * SHAPE[0] * SHAPE[1]
    rows = [[f"{size:,} parameters", "bytes a parameter", "median ms", "least", "most"]]
    for name, times in seconds.items():
        milliseconds = (f"{1e3 * pick(times):.1f}" for pick in (median, min, max))
        rows.append([name, f"{held_bytes(optimizers[name]) / size:.2f}", *milliseconds])
    return table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensors", type=int, default=20, help="of 1024 x 1024 parameters each")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    try:
        device = devices.usable(args.device)
    except InputError as error:
        parser.error(str(error))
    print(f"torch {torch.__version__}, on {devices.describe(device)}")
    print(steps(args.tensors, args.rounds, device))


if __name__ == "__main__":
    main()
