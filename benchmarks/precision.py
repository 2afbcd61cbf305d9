"""Trains the demo's model on a text with each storage setting, and compares the held-out loss with float32's.

python benchmarks/precision.py TEXT
python benchmarks/precision.py TEXT --lr 1e-5 --steps 400 --seeds 0 --settings float32 bfloat16 compensated nearest

The forward and backward passes run on float32 copies of the weights, because many CPUs have no bfloat16 arithmetic.
Weights, gradients and state are stored as the setting says, so storage is all that differs between the runs.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from pathlib import Path
from statistics import mean

import torch

import steepest
from steepest.cli import devices, text
from steepest.cli.demo import BATCH, CONTEXT
from steepest.cli.errors import InputError
from steepest.cli.tables import table
from steepest.cli.transformer import Transformer

SETTINGS = {
    "float32": (torch.float32, {}),
    "bfloat16-state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "int4": (torch.float32, {"state_dtype": torch.int4}),
    "compensated": (torch.bfloat16, {"rounding": "compensated"}),
    "nearest": (torch.bfloat16, {"rounding": "nearest"}),
    "bfloat16": (torch.bfloat16, {}),
    "both": (torch.bfloat16, {"state_dtype": torch.int8}),
    "both-int4": (torch.bfloat16, {"state_dtype": torch.int4}),
    "int8-gradients": (torch.float32, {"grad_dtype": torch.int8}),
    "least": (torch.bfloat16, {"state_dtype": torch.int4, "grad_dtype": torch.int8}),
}
"""The weights' dtype, and the optimizer's options."""
HELD_OUT_BATCHES, HELD_OUT_BATCH = 8, 64


def held_out_loss(corpus, make, steps, micro_batches, device, seed, setting):
    """After training. The seed alone fixes the first weights and the batches."""
    dtype, options = SETTINGS[setting]
    torch.manual_seed(seed)
    model = Transformer(len(corpus.alphabet), CONTEXT).to(device, dtype)
    opt = make(model, max_grad_norm=1.0, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, steepest.schedules.warmup_linear(steps // 20, steps))
    batches = text.batches(corpus.train, BATCH, CONTEXT, device, seed)
    for _ in range(steps):
        opt.zero_grad()
        for inputs, targets in islice(batches, micro_batches):
            weights = {name: param.float() for name, param in model.named_parameters()}
            logits = torch.func.functional_call(model, weights, inputs)
            (torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) / micro_batches).backward()
        opt.step()
        scheduler.step()
    held_out = text.batches(corpus.held_out, HELD_OUT_BATCH, CONTEXT, device)
    return model.float().mean_loss(islice(held_out, HELD_OUT_BATCHES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--micro-batches", type=int, default=1, help="whose gradients a step accumulates")
    parser.add_argument("--lr", type=float, default=5e-4, help="the peak rate, which then falls in a line to 0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--settings", choices=SETTINGS, nargs="+", default=list(SETTINGS)[:-2])
    parser.add_argument("--optimizer", default="adamw", help="a name that steepest.create takes")
    parser.add_argument("--momentum", type=float, help="for an optimizer that takes one")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    try:
        corpus, device = text.Corpus.of(text.read(args.text)), devices.usable(args.device)
    except InputError as error:
        parser.error(str(error))

    runs = list(product(args.seeds, args.settings))
    momentum = {} if args.momentum is None else {"momentum": args.momentum}
    make = functools.partial(steepest.create, args.optimizer, lr=args.lr, **momentum)
    train = functools.partial(held_out_loss, corpus, make, args.steps, args.micro_batches, device)
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        losses = dict(zip(runs, pool.map(train, *zip(*runs, strict=True)), strict=True))

    by_setting = {setting: [losses[seed, setting] for seed in args.seeds] for setting in args.settings}
    first = args.settings[0]
    rows = [["", *(f"seed {seed}" for seed in args.seeds), "mean", f"against {first}"]]
    for setting, each in by_setting.items():
        change = mean(each) / mean(by_setting[first]) - 1
        rows.append([setting, *(f"{loss:.4f}" for loss in [*each, mean(each)]), f"{change:+.2%}"])
    print(f"Held-out loss after {args.steps:,} steps of {args.optimizer} at a peak rate of {args.lr:g}, on {device}\n")
    print(table(rows))


if __name__ == "__main__":
    main()
