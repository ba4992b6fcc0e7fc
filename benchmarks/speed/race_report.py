"""Runs each race in a process of its own, and sets Epicycle against the best TensorFlow peer."""

import concurrent.futures
import multiprocessing

import numpy as np
from matplotlib.figure import Figure

from benchmarks.speed import other_frameworks, race
from benchmarks.speed.workloads import WORKLOADS


def run(names, rounds, plot_path):
    print("| Workload | Steps a second | Best peer | Training | Quartiles | Evaluation |")
    print("|---|---|---|---|---|---|")
    ratios, others = {}, []
    for name in names:
        title, (training, evaluation) = WORKLOADS[name].title, _measured(name, rounds)
        peer, ratios[title] = _against_the_best(training)
        low, middle, high = np.percentile(ratios[title], [25, 50, 75])
        print(
            f"| {title} | {np.median(training[race.OURS]):,.0f} | {peer} | {middle:.2f} | "
            f"{low:.2f} to {high:.2f} | {np.median(_against_the_best(evaluation)[1]):.2f} |",
            flush=True,
        )
        others += [
            f"{title}: {np.median(np.divide(training[race.OURS], rates)):.2f} times {other}"
            for other, rates in training.items()
            if other in other_frameworks.TITLES
        ]
    medians = [np.median(each) for each in ratios.values()]
    print(f"\nGeometric mean: {np.exp(np.log(medians).mean()):.2f}")
    print(f"Median: {np.median(medians):.2f}", *others, sep="\n")
    if plot_path:
        _plot(ratios, plot_path)


def _measured(name, rounds):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(race.measure, name, rounds).result()


def _against_the_best(rates):
    """A ratio is taken within each round, so that the machine's drift cancels."""
    peers = [title for title in rates if title not in (race.OURS, *other_frameworks.TITLES)]
    best = max(peers, key=lambda title: np.median(rates[title]))
    return best, np.divide(rates[race.OURS], rates[best])


def _plot(ratios, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for title, each in sorted(ratios.items(), key=lambda item: np.median(item[1])):
        axes.barh(title, np.median(each), color="tab:blue")
        axes.plot(each, [title] * len(each), "k|", markersize=5)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("Times the best peer's speed: the median, and each round")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
