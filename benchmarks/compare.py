"""Compares ten equally tuned optimizers by their held-out loss after the same number of steps, on the CPU.

python -m benchmarks.compare TEXT

Each finished run is saved to --results: stop at any time, and the same command goes on from there.
"""

from benchmarks import runs
from benchmarks.contenders import STARTS, next_setting
from benchmarks.runs import BASELINE, TUNING_SEED, Run


def tune(results, names, trials):
    """The best run of each, out of as many trials."""
    losses = {name: {} for name in names}
    for trial in range(trials):
        tried = [Run(name, next_setting(STARTS[name], losses[name]), results.setup.steps) for name in names]
        results.complete(tried, f"trial {trial + 1} of {trials}")
        for run in tried:
            losses[run.name][run.setting] = results.loss(run)
    return [Run(name, min(found, key=found.get), results.setup.steps) for name, found in losses.items()]


def table(results, best, times, seeds):
    heading = ["Optimizer", "Learning rate", "Momentum", "Weight decay", "Held-out loss by seed", "Mean", "ms a step"]
    rows = [
        [
            run.name,
            *(f"{value:g}" for value in run.setting),
            *runs.by_seed(results, run.on(seeds)),
            f"{1e3 * times[run.name]:.1f}",
        ]
        for run in best
    ]
    return runs.markdown(heading, rows)


def main(argv=None):
    parser = runs.parser_of(__doc__, "compare")
    ours = [name for name in STARTS if name != BASELINE]
    parser.add_argument("--optimizers", nargs="+", choices=ours, default=ours, metavar="NAME", help=", ".join(ours))
    runs.add_count(parser, "trials", 16, "settings that are tried for each optimizer, on one seed")
    args = parser.parse_args(argv)
    results, seeds = runs.results_of(parser, args), range(TUNING_SEED + 1, TUNING_SEED + 1 + args.seeds)

    baseline, *others = tune(results, [BASELINE, *dict.fromkeys(args.optimizers)], args.trials)
    results.complete([each for run in (baseline, *others) for each in run.on(seeds)], "other seeds")
    best = [baseline, *sorted(others, key=lambda run: results.loss(*run.on(seeds)))]
    times = runs.interleaved_step_times(results.setup, best)
    print(table(results, best, times, seeds))
    runs.plot(results, best, times, seeds, args.plot)


if __name__ == "__main__":
    main()
