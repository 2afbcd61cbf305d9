"""Training runs of a small transformer, which are saved as they finish: what the comparisons of optimizers share."""

import argparse
import hashlib
import json
import math
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

import steepest
from steepest.cli import text
from steepest.cli.errors import InputError
from steepest.cli.transformer import Transformer

BASELINE = "torch AdamW"
DEPTH, MAX_GRAD_NORM = 2, 1.0
TUNING_SEED = 0
CURVE_POINTS, HELD_OUT_BATCHES, TIMED_STEPS = 8, 32, 200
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
    setting: tuple  # its `build(name, model, steps)` returns the optimizer and the scheduler
    steps: int
    seed: int = TUNING_SEED

    def on(self, seeds):
        return [self._replace(seed=seed) for seed in seeds]


class Training:
    """A model in training. The seed alone decides its first weights and its batches."""

    def __init__(self, setup, run):
        torch.set_num_threads(1)
        torch.manual_seed(run.seed)
        corpus = text.Corpus.of(setup.text)
        self.model = Transformer(len(corpus.alphabet), setup.context, setup.width, DEPTH)
        self.batches = text.batches(corpus.train, setup.batch, setup.context, CPU, run.seed)
        self.held_out = list(islice(text.batches(corpus.held_out, setup.batch, setup.context, CPU), HELD_OUT_BATCHES))
        self.optimizer, self.scheduler = run.setting.build(run.name, self.model, run.steps)
        self.is_ours = isinstance(self.optimizer, steepest.Optimizer)
        self.ema_decay = self.optimizer.param_groups[0].get("ema_decay")
        self.average = None
        if self.ema_decay and not self.is_ours:
            self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(self.ema_decay))

    def step(self):
        """Train on one batch, and return the CPU seconds that it took."""
        start = time.process_time()
        self.model.zero_grad()
        self.model.loss(*next(self.batches)).backward()
        if not self.is_ours:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.scheduler.step()
        if self.average:
            self.average.update_parameters(self.model)
        return time.process_time() - start

    def held_out_loss(self):
        if is_schedule_free := isinstance(self.optimizer, steepest.ScheduleFreeAdamW):
            self.optimizer.eval()
        with self.optimizer.ema_weights() if self.ema_decay and self.is_ours else nullcontext():
            loss = (self.average.module if self.average else self.model).mean_loss(self.held_out)
        if is_schedule_free:
            self.optimizer.train()
        return loss if math.isfinite(loss) else math.inf


def train(setup, run):
    """The held-out loss after the last step, and for the plot after a few others."""
    training, curve = Training(setup, run), []
    points = 1 if run.seed == TUNING_SEED else CURVE_POINTS
    marks = {math.ceil(run.steps * point / points) for point in range(1, points + 1)}
    for step in range(1, run.steps + 1):
        training.step()
        if step in marks:
            curve.append([step, training.held_out_loss()])
    return curve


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
        return mean(self[run][-1][1] for run in runs)

    def save(self):
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(self.saved))
        draft.replace(self.path)

    def complete(self, runs, stage):
        if missing := [run for run in dict.fromkeys(runs) if self[run] is None]:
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


def by_seed(results, runs):
    return [", ".join(f"{results.loss(run):.3f}" for run in runs), f"{results.loss(*runs):.3f}"]


def plot(results, runs, times, seeds, path):
    """The first run is the baseline."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for axes, scale in (by_steps, dict.fromkeys(times, 1)), (by_seconds, times):
        for run in runs:
            steps, losses = torch.tensor([results[each] for each in run.on(seeds)]).mean(0).T
            style = {"color": "black", "linestyle": "--", "zorder": 3} if run is runs[0] else {}
            axes.plot(steps * scale[run.name], losses, label=run.name, **style)
        axes.axhline(results.loss(*runs[0].on(seeds)), c="black", lw=0.6)
    by_steps.set(xlabel="steps", ylabel="held-out loss, nats a character")
    by_seconds.set(xlabel="seconds of training")
    by_seconds.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=85)


def add_count(parser, name, default, meaning, least=1):
    def count(word):
        if int(word) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(word)

    parser.add_argument(f"--{name}", type=count, default=default, help=f"{meaning} (default: {default})")


def parser_of(description, name):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose last tenth is held out")
    add_count(parser, "steps", 1000, "steps in a full run", least=2)
    add_count(parser, "width", 64, "the model's width, a multiple of 4", least=4)
    add_count(parser, "batch", 64, "windows in a batch")
    add_count(parser, "context", 32, "characters in a window")
    add_count(parser, "seeds", 3, "seeds for the results, which choose nothing")
    add_count(parser, "jobs", 2, "runs at a time, each on one thread")
    parser.add_argument("--results", type=Path, default=f"{name}.json", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=f"{name}.png", help="default: %(default)s")
    return parser


def results_of(parser, args):
    """The saved results for these arguments, which are checked."""
    if args.width % 4:
        parser.error("--width must be a multiple of 4, the number of heads")
    for path in args.results, args.plot:
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    try:
        setup = Setup(text.read(args.text), args.steps, args.width, args.batch, args.context)
        if len(setup.text) // 10 <= setup.context:
            raise InputError("--context must be shorter than the held-out tenth of the text")
        return Results(setup, args.results, args.jobs)
    except InputError as error:
        parser.error(str(error))
    except json.JSONDecodeError:
        parser.error(f"{args.results} is not JSON: choose another --results")
