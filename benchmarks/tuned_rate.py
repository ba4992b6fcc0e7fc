"""Compares the learning rate that `tune` suggests with the best of a grid of seven.

A run's score is its best on the validation split, by the experiment's own `best_metric`. Seed 0
picks the grid's best rate. That rate and the suggested one are then trained with three seeds each.
The suggestion is within noise unless its mean is worse by over two standard errors of the
difference. Name gin files as arguments to run only those.
"""

import logging
import math
import statistics
import sys
import tempfile

import controller

EXPERIMENTS = ("digits.gin", "tabular.gin", "few_shot_baseline.gin")
GRID = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
SEEDS = (0, 1, 2)


def score(gin_file, rate, seed):
    """Trains a whole run, and returns its best validation score."""
    bindings = [f"Solver.base_learning_rate = {rate}", f"Experiment.seed = {seed}"]
    bindings.append("EvalHook.at_steps = []")  # The untrained model's score must not count.
    experiment = controller.load_experiment(gin_file, bindings)
    split, _, metric = experiment.objective.metric.partition("/")
    with tempfile.TemporaryDirectory() as folder:
        scores = controller.train(experiment, folder).history(split)[metric]
    best = scores.max() if experiment.objective.mode == "max" else scores.min()
    print(f"{gin_file}, rate {rate:g}, seed {seed}: {best:.4f}", flush=True)
    return float(best)


def compare(gin_file):
    """Returns the experiment's row of the table."""
    experiment = controller.load_experiment(gin_file)
    sign = 1 if experiment.objective.mode == "max" else -1
    suggested = controller.tune(experiment).learning_rate
    on_grid = {rate: score(gin_file, rate, SEEDS[0]) for rate in GRID}
    best_rate = max(GRID, key=lambda rate: sign * on_grid[rate])
    of_best = [on_grid[best_rate], *(score(gin_file, best_rate, seed) for seed in SEEDS[1:])]
    of_suggested = [score(gin_file, suggested, seed) for seed in SEEDS]

    shortfall = sign * (statistics.mean(of_best) - statistics.mean(of_suggested))
    variance = statistics.variance(of_best) + statistics.variance(of_suggested)
    noise = 2 * math.sqrt(variance / len(SEEDS))
    cells = [gin_file, experiment.objective.metric]
    for rate, scores in ((suggested, of_suggested), (best_rate, of_best)):
        cells += [f"{rate:g}", f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}"]
    cells += [f"{shortfall:.4f}", f"{noise:.4f}", "yes" if shortfall <= noise else "no"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    logging.getLogger("epicycle").addHandler(logging.NullHandler())
    for name in sys.argv[1:] or EXPERIMENTS:
        print(compare(name), flush=True)
