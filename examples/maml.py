"""Meta-learn a network that fits a new sinusoid from ten points (Finn et al., 2017), and plot such a fit.

python examples/maml.py --seed 0
"""

import argparse
import copy
import math
import statistics
import time

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.func import functional_call
from torch.nn.functional import mse_loss
from tqdm import tqdm

from steepest import recipes

TASKS, SHOTS = 25, 10
META_LR, INNER_LR = 1e-3, 0.01
GRID = torch.linspace(-5, 5, 100)[:, None]


def sinusoids(tasks):
    """A function from inputs shaped (task, point, 1) to each task's targets."""
    amplitude = torch.empty(tasks, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(tasks, 1, 1).uniform_(0, math.pi)
    return lambda x: amplitude * torch.sin(x - phase)


def sample(curves, tasks):
    x = torch.empty(tasks, SHOTS, 1).uniform_(-5, 5)
    return x, curves(x)


def episode():
    """The support and query points of new tasks."""
    curves = sinusoids(TASKS)
    return sample(curves, TASKS), sample(curves, TASKS)


def make_meta(model, on_torch):
    meta = recipes.MetaOptimizer(model, mse_loss, meta_lr=META_LR, inner_lr=INNER_LR)
    if on_torch:  # the same meta-gradient, with torch's Adam
        meta.optimizer = torch.optim.Adam(model.parameters(), META_LR)
    return meta


def evaluate(meta, tasks, steps):
    """The error over the whole curve after `steps` steps on ten of its points, averaged over new tasks."""
    curves = sinusoids(tasks)
    fits = [meta.adapt(x, y, steps)(GRID) for x, y in zip(*sample(curves, tasks), strict=True)]
    return mse_loss(torch.stack(fits), curves(GRID)).item()


def loop_over_tasks(model):
    """The same outer step as it is usually written, in plain torch."""
    optimizer = torch.optim.Adam(model.parameters(), META_LR)
    params = dict(model.named_parameters())

    def step(support, query):
        losses = []
        for x, y, query_x, query_y in zip(*support, *query, strict=True):
            grads = torch.autograd.grad(mse_loss(model(x), y), [*params.values()], create_graph=True)
            fitted = {name: params[name] - INNER_LR * grad for name, grad in zip(params, grads, strict=True)}
            losses.append(mse_loss(functional_call(model, fitted, query_x), query_y))
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(model, rounds=20, burst=10):
    """Time an outer step in three ways. They take turns, so that other load on the machine slows all alike."""
    ways = {name: make_meta(copy.deepcopy(model), on_torch=name == "torch").step for name in ("steepest", "torch")}
    ways["loop over tasks"] = loop_over_tasks(copy.deepcopy(model))
    seconds = {name: [] for name in ways}
    for _ in range(rounds):
        episodes = [episode() for _ in range(burst)]
        for name, step in ways.items():
            for support, query in episodes:
                start = time.perf_counter()
                step(support, query)
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median * 1e3:.2f} ms a step ({median / medians['steepest']:.2f} times)")


def plot(meta, losses, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    training, fit = figure.subplots(1, 2)
    chunks = torch.tensor(losses).split(window := max(1, len(losses) // 50))
    training.plot(range(0, len(losses), window), [chunk.mean() for chunk in chunks])
    training.set(xlabel="outer step", ylabel="query loss")
    curve = sinusoids(1)
    (x,), (y,) = sample(curve, 1)
    fit.plot(GRID, curve(GRID)[0], "k", label="a new task")
    fit.plot(x, y, "ko")
    for steps, label in {0: "before", 1: "1 step", 10: "10 steps"}.items():
        fit.plot(GRID, meta.adapt(x, y, steps)(GRID), "--", label=label)
    figure.legend(loc="outside right upper")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000, help="outer steps")
    parser.add_argument("--test-tasks", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torch", action="store_true", help="run the same loop on torch.optim")
    parser.add_argument("--compare", action="store_true", help="afterwards, time a step against plain torch")
    parser.add_argument("--plot", default="maml.png")
    args = parser.parse_args(argv)
    if min(args.steps, args.test_tasks) < 1:
        parser.error("--steps and --test-tasks must be 1 or more")

    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    meta = make_meta(model, args.torch)

    losses, start = [], time.perf_counter()
    for step in (bar := tqdm(range(args.steps), unit="step")):
        losses.append(meta.step(*episode()).item())
        if step % 100 == 0:
            bar.set_postfix(loss=statistics.mean(losses[-100:]))
    print(f"trained in {time.perf_counter() - start:.1f} s")

    errors = {steps: evaluate(meta, args.test_tasks, steps) for steps in (0, 1, 10)}
    print(f"{SHOTS}-shot error, by steps taken:", ", ".join(f"{steps}: {error:.3f}" for steps, error in errors.items()))

    plot(meta, losses, args.plot)
    if args.compare:
        compare(model)
    return errors


if __name__ == "__main__":
    main()
