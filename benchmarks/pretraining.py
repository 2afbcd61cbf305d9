"""Measures the time in which `pretraining_optimizer` reaches the held-out loss of torch's tuned AdamW, on the CPU.

python -m benchmarks.pretraining TEXT
python -m benchmarks.pretraining TEXT --width 256 --choosing-seeds 1    # tunes both learning rates again
python -m benchmarks.pretraining TEXT --search 45    # the effect of each setting, near the best ones so far

Each finished run is saved to --results: stop at any time, and the same command goes on from there.
"""

import math
from typing import NamedTuple

import numpy as np

from benchmarks import runs, tuning
from benchmarks.runs import BASELINE, Run
from steepest.recipes import pretraining_optimizer

RECIPE = "pretraining_optimizer"
TUNED_WIDTH, TUNED_LR = 64, 0.023
FIRST_CHOOSING_SEED, FIRST_REPORTED_SEED = 300, 2000
BUDGETS, FIRST_BUDGET = 40, 24  # the recipe takes a whole number of fortieths of AdamW's steps


class Recipe(NamedTuple):
    lr: float

    def build(self, name, model, steps):
        return pretraining_optimizer(model, self.lr, steps)


def scaled(run, factor, width):
    """With every learning rate times `factor`. AdamW's tables follow the width as the recipe's do."""
    if run.name == RECIPE:
        return run._replace(setting=Recipe(run.setting.lr * factor))
    rates = {name: getattr(run.setting, name) * factor for name in ("hidden", "embedding", "head", "vectors")}
    widened = math.sqrt(width / TUNED_WIDTH)
    rates |= {"embedding": rates["embedding"] * widened, "embedding_decay": run.setting.embedding_decay / widened}
    return run._replace(setting=run.setting._replace(**rates))


def tune_rates(results, starts, seeds):
    """Each one's best learning rates, in factors of 2, until both neighbours have been found worse."""
    width = results.setup.width
    powers = dict.fromkeys(starts, round(math.log2(TUNED_WIDTH / width)))
    while True:
        near = {run: {x: scaled(run, 2.0**x, width) for x in (at, at - 1, at + 1)} for run, at in powers.items()}
        results.complete([each for own in near.values() for run in own.values() for each in run.on(seeds)], "rates")
        best = {run: min(own, key=lambda x, own=own: results.loss(*own[x].on(seeds))) for run, own in near.items()}
        if best == powers:
            return [near[run][power] for run, power in best.items()]
        powers = best


def choose_steps(results, baseline, recipe, seeds):
    """The recipe with the fewest steps at which its mean loss on these seeds is at most the baseline's."""

    def at(budget):
        return recipe._replace(steps=math.ceil(baseline.steps * budget / BUDGETS))

    def is_enough(budget):
        results.complete([*baseline.on(seeds), *at(budget).on(seeds)], f"{at(budget).steps} steps")
        return results.loss(*at(budget).on(seeds)) <= results.loss(*baseline.on(seeds))

    low, high, stride = FIRST_BUDGET, FIRST_BUDGET, 1
    while high < BUDGETS and not is_enough(high):
        low, high, stride = high, min(high + stride, BUDGETS), 2 * stride
    while low > 0 and is_enough(low) and low < BUDGETS:
        low, high, stride = max(low - stride, 0), low, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return at(high)


def lengthened(results, baseline, recipe, seeds):
    """The chosen run, and if that falls short on these seeds, longer ones until one does not."""
    tried = [recipe]
    while True:
        results.complete([*baseline.on(seeds), *tried[-1].on(seeds)], f"{tried[-1].steps} steps on the reported seeds")
        if results.loss(*tried[-1].on(seeds)) <= results.loss(*baseline.on(seeds)) or tried[-1].steps >= baseline.steps:
            return tried
        tried.append(recipe._replace(steps=tried[-1].steps + math.ceil(baseline.steps / 10)))


def verdict(results, baseline, tried, times, seeds):
    """Between two lengths it interpolates, since picking the shortest run that was lucky would flatter the recipe."""
    target, last = results.loss(*baseline.on(seeds)), tried[-2:][::-1]
    losses = [results.loss(*run.on(seeds)) for run in last]
    if losses[0] > target:
        return "The recipe did not reach AdamW's loss."
    share = np.interp(target, losses, [run.steps for run in last]) * times[RECIPE] / (baseline.steps * times[BASELINE])
    return f"The recipe reached AdamW's loss in {share:.0%} of its time."


def search(results, count, seeds):
    """Tries as many settings of each, and returns a table of what each value adds to the loss."""
    rows = []
    for name, centre in tuning.BEST.items():
        steps = results.setup.steps if name == BASELINE else math.ceil(results.setup.steps * FIRST_BUDGET / BUDGETS)
        settings = tuning.around(centre, tuning.AXES[name], count, seed=0)
        tried = [Run(name, setting, steps, seeds[index % len(seeds)]) for index, setting in enumerate(settings)]
        results.complete(tried, name)
        excess = [
            (run.setting, results.loss(run) - results.loss(*(x for x in tried if x.seed == run.seed))) for run in tried
        ]
        found = tuning.effects(excess, tuning.AXES[name])
        rows += [[name, axis, str(value), f"{effect:+.3f}"] for (axis, value), effect in found.items()]
    return runs.markdown(["Optimizer", "Setting", "Value", "Adds to the loss"], rows)


def table(results, listed, times, seeds):
    rows = []
    for run in listed:
        seconds, lr = run.steps * times[run.name], run.setting[0]
        share = seconds / (listed[0].steps * times[BASELINE])
        losses = runs.by_seed(results, run.on(seeds))
        rows.append([run.name, f"{lr:g}", str(run.steps), *losses, f"{1e3 * times[run.name]:.1f}", f"{share:.0%}"])
    heading = ["Optimizer", "Learning rate", "Steps", "Held-out loss by seed", "Mean", "ms a step", "Time"]
    return runs.markdown(heading, rows)


def main(argv=None):
    parser = runs.parser_of(__doc__, "pretraining")
    runs.add_count(parser, "choosing-seeds", 6, "seeds that choose the learning rates and the steps")
    runs.add_count(parser, "search", 0, "settings to try for each optimizer, in place of the comparison", least=0)
    args = parser.parse_args(argv)
    results = runs.results_of(parser, args)
    choosing = range(FIRST_CHOOSING_SEED, FIRST_CHOOSING_SEED + args.choosing_seeds)
    reported = range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + args.seeds)
    if args.search:
        return print(search(results, args.search, choosing))

    baseline = Run(BASELINE, tuning.BEST[BASELINE], args.steps)
    recipe = Run(RECIPE, Recipe(TUNED_LR), math.ceil(args.steps * FIRST_BUDGET / BUDGETS))
    if args.width != TUNED_WIDTH:
        baseline, recipe = tune_rates(results, [baseline, recipe], choosing)
    tried = lengthened(results, baseline, choose_steps(results, baseline, recipe, choosing), reported)
    times = runs.interleaved_step_times(results.setup, [baseline, tried[0]])
    print(table(results, [baseline, *tried], times, reported), end="\n\n")
    print(verdict(results, baseline, tried, times, reported))
    return runs.plot(results, [baseline, tried[-1]], times, reported, args.plot)


if __name__ == "__main__":
    main()
