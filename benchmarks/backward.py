"""Times the backward pass and AdamW's step together, with `grad_dtype` and `step_in_backward`, against the usual loop.

python benchmarks/backward.py
"""

import argparse
import copy
import time
from statistics import median

import torch
import transformers

import steepest
from steepest.cli.tables import table


def distilbert(tokens):
    model = transformers.DistilBertModel(transformers.DistilBertConfig())
    inputs = torch.randint(model.config.vocab_size, (max(1, tokens // 32), 32))
    return model, lambda model: model(inputs).last_hidden_state.square().mean()


def small_tensors(_):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(500)))
    inputs = torch.randn(8, 32)
    return model, lambda model: torch.stack([layer(inputs) for layer in model]).square().mean()


def seconds(model, optimizer, loss_of, accumulation):
    total = 0
    for _ in range(accumulation):
        loss = loss_of(model)
        start = time.perf_counter()
        loss.backward()
        total += time.perf_counter() - start
    start = time.perf_counter()
    optimizer.step()
    optimizer.zero_grad()
    return total + time.perf_counter() - start


def row(make, accumulation, args):
    model, loss_of = make(args.tokens)
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [steepest.AdamW(each, grad_dtype=x) for each, x in zip(models, (None, torch.int8, None), strict=True)]
    steepest.step_in_backward(optimizers[2], accumulation)
    pairs = list(zip(models, optimizers, strict=True))
    rounds = [[seconds(*pair, loss_of, accumulation) for pair in pairs] for _ in range(2 + args.rounds)][2:]
    ratios = (median(each[index] / each[0] for each in rounds) for index in (1, 2))
    return [f"{1e3 * median(each[0] for each in rounds):.1f}", *(f"{ratio:.2f}" for ratio in ratios)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=128, help="in DistilBERT's batch")
    parser.add_argument("--rounds", type=int, default=15, help="which the three take in turns")
    args = parser.parse_args()
    rows = [["", "usual loop, ms", "times with grad_dtype", "times in backward"]]
    for name, make in ("DistilBERT", distilbert), ("1,000 small tensors", small_tensors):
        rows += [[f"{name}, accumulating {count}", *row(make, count, args)] for count in (1, 4)]
    print(table(rows))


if __name__ == "__main__":
    main()
