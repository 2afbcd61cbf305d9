"""Compares the optimizers by the time in which they reach the held-out loss of torch's fused AdamW, on the CPU.

python benchmarks/compare.py TEXT

Each finished run is saved to --results: stop at any time, and the same command goes on from there.
"""

import argparse
import hashlib
import json
import math
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

import steepest
from steepest.cli import text
from steepest.cli.errors import InputError
from steepest.cli.transformer import Transformer
from steepest.schedules import warmup_linear

BASELINE = "torch AdamW"
FIRST_RATES = {  # where each sweep starts
    BASELINE: 0.016,
    "AdamW": 0.016,
    "Lion": 0.002,
    "AdEMAMix": 0.008,
    "ScheduleFreeAdamW": 0.016,
    "LAMB": 0.032,
    "Adafactor": 0.064,
    "SOAP": 0.016,
    "Muon": 0.016,
}
BETAS, MAX_GRAD_NORM, DEPTH = (0.9, 0.95), 1.0, 2
MAX_RATES = 8  # in one sweep
BUDGETS = 20  # a shortened run takes a whole number of twentieths of the steps
CURVE_POINTS, HELD_OUT_BATCHES, TIMED_STEPS = 8, 8, 60
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Setup:
    """What all runs share."""

    text: str
    steps: int
    width: int
    batch: int
    context: int


class Run(NamedTuple):
    name: str
    rate: float
    steps: int
    seed: int = 0


def make_optimizer(run, model, warmup):
    """No weight decay, since a run is too short to overfit. What is not set here is the optimizer's default."""
    if run.name == BASELINE:
        return torch.optim.AdamW(model.parameters(), run.rate, BETAS, weight_decay=0.0, fused=True)
    options = {
        "AdamW": {"betas": BETAS},
        # The default slow momentum spans 10,000 steps: here it spans the run.
        "AdEMAMix": {
            "betas": (*BETAS, 1 - 1 / max(run.steps, 20)),
            "alpha_warmup": run.steps,
            "beta3_warmup": run.steps,
        },
        "ScheduleFreeAdamW": {"betas": BETAS, "warmup_steps": warmup},
        "LAMB": {"betas": BETAS},
        "Muon": {"adjust_lr_fn": "match_rms_adamw", "adamw_lr": run.rate},  # one rate to sweep, as for the others
    }.get(run.name, {})
    return getattr(steepest, run.name)(model, run.rate, weight_decay=0.0, max_grad_norm=MAX_GRAD_NORM, **options)


class Training:
    """A model in training. The seed alone decides its first weights and its batches."""

    def __init__(self, setup, run):
        torch.set_num_threads(1)
        torch.manual_seed(run.seed)
        corpus = text.Corpus.of(setup.text)
        self.model = Transformer(len(corpus.alphabet), setup.context, setup.width, DEPTH)
        self.batches = text.batches(corpus.train, setup.batch, setup.context, CPU, run.seed)
        self.held_out = list(islice(text.batches(corpus.held_out, setup.batch, setup.context, CPU), HELD_OUT_BATCHES))
        warmup = run.steps // 10
        self.optimizer = make_optimizer(run, self.model, warmup)
        self.schedule_free = isinstance(self.optimizer, steepest.ScheduleFreeAdamW)  # it warms itself up
        factor = (lambda step: 1.0) if self.schedule_free else warmup_linear(warmup, run.steps)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)

    def step(self):
        """Train on one batch, and return the CPU seconds that it took."""
        start = time.process_time()
        self.model.zero_grad()
        self.model.loss(*next(self.batches)).backward()
        if not isinstance(self.optimizer, steepest.Optimizer):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.scheduler.step()
        return time.process_time() - start

    def held_out_loss(self):
        if self.schedule_free:
            self.optimizer.eval()
        loss = self.model.mean_loss(self.held_out)
        if self.schedule_free:
            self.optimizer.train()
        return loss if math.isfinite(loss) else math.inf


def train(setup, run):
    """The held-out loss at a few steps, the last among them, and the CPU seconds of all steps but the first."""
    training, curve, seconds = Training(setup, run), [], []
    points = CURVE_POINTS if run.steps == setup.steps else 1
    marks = {math.ceil(run.steps * point / points) for point in range(1, points + 1)}
    for step in range(1, run.steps + 1):
        seconds.append(training.step())
        if step in marks:
            curve.append([step, training.held_out_loss()])
    return {"curve": curve, "seconds": sum(seconds[1:])}


class Results:
    """The runs made so far, kept in a JSON file."""

    def __init__(self, setup, path, jobs):
        self.setup, self.path, self.jobs = setup, path, jobs
        label = asdict(setup) | {"text": hashlib.sha256(setup.text.encode()).hexdigest()}
        self.saved = json.loads(path.read_text()) if path.exists() else {"setup": label, "runs": {}}
        if self.saved.get("setup") != label:
            raise InputError(f"{path} holds results for another text or other sizes: choose another --results")

    def __getitem__(self, run):
        return self.saved["runs"].get(repr(run))

    def loss(self, *runs):
        return mean(self[run]["curve"][-1][1] for run in runs)

    def save(self):
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(self.saved))
        draft.replace(self.path)

    def complete(self, runs, stage):
        if missing := [run for run in runs if self[run] is None]:
            for run, result in tqdm(self._trained(missing), stage, len(missing), unit="run"):
                self.saved["runs"][repr(run)] = result
                self.save()

    def _trained(self, runs):
        if self.jobs == 1:
            yield from ((run, train(self.setup, run)) for run in runs)
            return
        with ProcessPoolExecutor(self.jobs) as pool:
            futures = {pool.submit(train, self.setup, run): run for run in runs}
            yield from ((futures[future], future.result()) for future in as_completed(futures))


def sweep(results, names):
    """Three rates a factor of 2 apart, and one more for as long as the best is at an edge. Returns the runs by rate."""
    sweeps = {name: [Run(name, FIRST_RATES[name] * k, results.setup.steps) for k in (0.5, 1, 2)] for name in names}
    while True:
        runs = [run for tried in sweeps.values() for run in tried]
        results.complete(runs, "rates")
        for tried in sweeps.values():
            best = min(tried, key=results.loss)
            if best in (tried[0], tried[-1]) and len(tried) < MAX_RATES:
                tried.append(best._replace(rate=best.rate * (0.5 if best == tried[0] else 2)))
                tried.sort()
        if sum(map(len, sweeps.values())) == len(runs):
            return sweeps


def on_seeds(run, seeds):
    return [run._replace(seed=seed) for seed in range(seeds)]


def shorten(results, finalists, baseline, seeds):
    """Bisect for the fewest steps, with the schedule fitted to them, that reach the baseline's mean final loss.

    Returns that run of each finalist, or its full run if none does.
    """

    def cut(run, budget):
        return run._replace(steps=math.ceil(run.steps * budget / BUDGETS))

    results.complete(on_seeds(baseline, seeds), "baseline")
    target = results.loss(*on_seeds(baseline, seeds))
    bounds = dict.fromkeys(finalists, (0, BUDGETS))
    while middles := {run: (low + high) // 2 for run, (low, high) in bounds.items() if high - low > 1}:
        trials = {run: on_seeds(cut(run, middle), seeds) for run, middle in middles.items()}
        results.complete([each for trial in trials.values() for each in trial], "shorter runs")
        for run, middle in middles.items():
            low, high = bounds[run]
            bounds[run] = (low, middle) if results.loss(*trials[run]) <= target else (middle, high)
    shortest = [cut(run, high) for run, (_, high) in bounds.items()]
    results.complete([each for run in shortest for each in on_seeds(run, seeds)], "full runs")
    return shortest


def swept_step_times(results, sweeps):
    """Seconds a step: the median over each optimizer's runs in the sweep."""
    return {name: median(results[run]["seconds"] / (run.steps - 1) for run in runs) for name, runs in sweeps.items()}


def interleaved_step_times(setup, runs):
    """Seconds a step, with the optimizers taking turns, so that whatever else the machine does slows all alike."""
    trainings = {run.name: Training(setup, run) for run in runs}
    seconds = {name: [] for name in trainings}
    for _ in tqdm(range(min(1 + TIMED_STEPS, setup.steps)), "timing", unit="step"):
        for name, training in trainings.items():
            seconds[name].append(training.step())
    return {name: mean(steps[1:]) for name, steps in seconds.items()}  # the first compiles


def markdown(heading, rows):
    lines = [heading, ["---", *["---:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def sweep_table(results, sweeps, best, times):
    rows = [
        [
            run.name,
            f"{sweeps[run.name][0].rate:g} to {sweeps[run.name][-1].rate:g}",
            f"{run.rate:g}",
            f"{results.loss(run):.3f}",
            f"{1e3 * times[run.name]:.1f}",
            f"{run.steps * times[run.name]:.1f}",
        ]
        for run in best
    ]
    return markdown(["Optimizer", "Rates", "Best", "Held-out loss", "ms a step", "Seconds"], rows)


def race_table(results, baseline, shortest, times, seeds):
    target, allowed = results.loss(*on_seeds(baseline, seeds)), baseline.steps * times[BASELINE]
    rows = []
    for run in [baseline, *shortest]:
        runs, seconds = on_seeds(run, seeds), run.steps * times[run.name]
        losses = ", ".join(f"{results.loss(each):.3f}" for each in runs)
        share = f"{seconds / allowed:.0%}" if results.loss(*runs) <= target else "not reached"
        rows.append([run.name, str(run.steps), losses, f"{results.loss(*runs):.3f}", f"{seconds:.1f}", share])
    return markdown(["Optimizer", "Steps", "Held-out loss by seed", "Mean", "Seconds", "Share of AdamW's time"], rows)


def plot(results, best, shortest, times, seeds, path):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    colors = {run.name: f"C{rank}" for rank, run in enumerate(best[1:])} | {BASELINE: "black"}
    for axes, scale in (by_steps, dict.fromkeys(times, 1)), (by_seconds, times):
        for run in best:
            steps, losses = zip(*results[run]["curve"], strict=True)
            style = {"linestyle": "--", "zorder": 3} if run.name == BASELINE else {}
            axes.plot([step * scale[run.name] for step in steps], losses, c=colors[run.name], label=run.name, **style)
        axes.axhline(results.loss(*on_seeds(best[0], seeds)), c="black", lw=0.6, label="target, mean of seeds")
        for run in shortest:
            loss = results.loss(*on_seeds(run, seeds))
            axes.plot(run.steps * scale[run.name], loss, "*", c=colors[run.name], ms=11, zorder=4)
    by_seconds.plot([], [], "*", c="black", ms=9, label="shortened run, mean of seeds")
    by_steps.set(xlabel="steps", ylabel="held-out loss, nats a character")
    by_seconds.set(xlabel="seconds of training")
    by_seconds.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=85)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    counts = {  # the default, the least, and the meaning
        "steps": (200, 2, "steps in a full run"),
        "width": (64, 4, "the model's width, a multiple of 4"),
        "batch": (64, 1, "windows in a batch"),
        "context": (32, 1, "characters in a window"),
        "seeds": (3, 1, "seeds for the baseline and the finalists"),
        "finalists": (3, 0, "how many of the sweep's best get shortened runs"),
        "jobs": (2, 1, "runs at a time, each on one thread"),
    }
    for name, (default, _, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})")
    ours = list(FIRST_RATES)[1:]
    parser.add_argument("--optimizers", nargs="+", choices=ours, default=ours, metavar="NAME", help=", ".join(ours))
    parser.add_argument("--results", type=Path, default="compare.json", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default="compare.png", help="default: %(default)s")
    parser.add_argument("--retime", action="store_true", help="time the steps anew, the optimizers taking turns")
    args = parser.parse_args(argv)
    for name, (_, least, _) in counts.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be {least} or more")
    if args.width % 4:
        parser.error("--width must be a multiple of 4, the number of heads")
    for path in args.results, args.plot:
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    try:
        setup = Setup(text.read(args.text), args.steps, args.width, args.batch, args.context)
        if len(setup.text) // 10 <= setup.context:
            raise InputError("--context must be shorter than the held-out tenth of the text")
        results = Results(setup, args.results, args.jobs)
    except InputError as error:
        parser.error(str(error))
    except json.JSONDecodeError:
        parser.error(f"{args.results} is not JSON: choose another --results")

    sweeps = sweep(results, [BASELINE, *args.optimizers])
    baseline, *others = (min(tried, key=results.loss) for tried in sweeps.values())
    others.sort(key=results.loss)
    best = [baseline, *others]
    shortest = shorten(results, others[: args.finalists], baseline, args.seeds)
    times = interleaved_step_times(setup, best) if args.retime else swept_step_times(results, sweeps)
    print(
        sweep_table(results, sweeps, best, times),
        race_table(results, baseline, shortest, times, args.seeds),
        sep="\n\n",
    )
    plot(results, best, shortest, times, args.seeds, args.plot)


if __name__ == "__main__":
    main()
