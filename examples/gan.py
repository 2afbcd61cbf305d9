"""Train a GAN on a ring of eight Gaussians.

python examples/gan.py --seed 0
"""

import argparse
import math
import time
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

import steepest

MODES, RADIUS, SIGMA = 8, 2.0, 0.05
ANGLES = torch.arange(MODES) * 2 * math.pi / MODES
CENTRES = RADIUS * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)
NOISE_SIZE, WIDTH, BATCH_SIZE = 8, 64, 256
G_LR, D_LR, BETAS, EMA_DECAY = 2e-3, 6e-3, (0.0, 0.99), 0.99


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torch", action="store_true", help="use torch's Adam and AveragedModel")
    parser.add_argument("--plot", type=Path, default="gan.png")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    return args


def sample_ring(count):
    return CENTRES[torch.randint(MODES, (count,))] + SIGMA * torch.randn(count, 2)


def mlp(inputs, outputs):
    layers = []
    for size in (inputs, WIDTH, WIDTH):
        layers += [nn.Linear(size, WIDTH), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


def use_torch_optim(gan, generator, discriminator):
    """Put torch's Adam into the recipe, and return a generator that follows the average of the weights."""
    gan.generator_optimizer = torch.optim.Adam(generator.parameters(), G_LR, BETAS)
    gan.discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), D_LR, BETAS)
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
    average.update_parameters(generator)  # start from the first weights, as ema_decay does
    gan.generator_optimizer.register_step_post_hook(lambda *_: average.update_parameters(generator))
    return average


class Quality(NamedTuple):
    modes: int  # those with at least a quarter of their fair share of samples within 3 sigma
    close: float  # the share of samples within 3 sigma of a centre; 98.9% for the ring itself
    spread: float  # the standard deviation of those samples about their centres; 0.049 for the ring itself


def measure(samples):
    distance, mode = torch.cdist(samples, CENTRES).min(dim=1)
    close = distance < 3 * SIGMA
    found = mode[close].bincount(minlength=MODES) >= len(samples) / MODES / 4
    return Quality(found.sum().item(), close.float().mean().item(), (distance[close].square().mean() / 2).sqrt().item())


def plot(samples, path):
    figure, panels = plt.subplots(1, 2, figsize=(6, 3.1), sharey=True, layout="constrained")
    for axes, title, points in zip(panels, ("real", "generated"), (sample_ring(len(samples)), samples), strict=True):
        axes.scatter(*points.T, s=2, alpha=0.3, linewidths=0)
        axes.set(title=title, xlim=(-2.5, 2.5), ylim=(-2.5, 2.5), aspect="equal")
    figure.savefig(path)
    plt.close(figure)


def main(argv=None):
    args = parse_arguments(argv)
    torch.manual_seed(args.seed)
    generator, discriminator = mlp(NOISE_SIZE, 2), mlp(2, 1)
    gan = steepest.recipes.GANOptimizer(
        generator,
        discriminator,
        G_LR,
        D_LR,
        BETAS,
        "logistic",
        penalty="r1",
        penalty_weight=0.1,
        ema_decay=EMA_DECAY,
        ema_warmup=False,
    )
    if args.torch:
        average = use_torch_optim(gan, generator, discriminator)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, steepest.schedules.warmup_linear(0, args.steps))
        for optimizer in (gan.generator_optimizer, gan.discriminator_optimizer)
    ]

    start = time.perf_counter()
    for step in (progress := trange(args.steps, unit="step")):
        stats = gan.step(sample_ring(BATCH_SIZE), torch.randn(BATCH_SIZE, NOISE_SIZE))
        for scheduler in schedulers:
            scheduler.step()
        if step % 100 == 0:
            progress.set_postfix(d_loss=f"{stats.d_loss:.3f}", g_loss=f"{stats.g_loss:.3f}", refresh=False)
    seconds = time.perf_counter() - start

    noise = torch.randn(10_000, NOISE_SIZE)
    if args.torch:
        samples = average(noise).detach()
    else:
        with gan.generator_optimizer.ema_weights():
            samples = generator(noise).detach()
    quality = measure(samples)
    print(
        f"{quality.modes} of {MODES} modes, {quality.close:.1%} of samples within 3 sigma, "
        f"spread {quality.spread:.3f} (sigma {SIGMA}), in {seconds:.0f} s"
    )
    plot(samples, args.plot)
    return quality


if __name__ == "__main__":
    main()
