"""Runs Epicycle beside stock Orbit, Keras `fit` and a bare loop, and prints Markdown tables."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
from matplotlib.figure import Figure

from benchmarks.speed import launches, probes, throughput, workload


def best_of(samples, *prefixes):
    named = (rates for name, rates in samples.items() if name.startswith(prefixes))
    return max(named, key=np.median)


# Where contenders take turns, a ratio is taken within each round, so the machine's drift cancels.
def judge_mlp(samples):
    for library in workload.LIBRARIES:
        ours = samples[f"Epicycle, {library}"]
        targets = {f"Orbit, {library}": 1.8, "fit": 2, f"Bare loop, {library}": 0.97}
        for peer, target in targets.items():
            yield f"Epicycle, {library} / {peer}", ours / best_of(samples, peer), target, None


def judge_cnn(samples):
    for library in workload.LIBRARIES:
        ratios = samples[f"Epicycle, {library}"] / best_of(samples, "Orbit", "fit")
        yield f"Epicycle, {library} / the best peer", ratios, 1, None


def judge_boundary(samples):
    yield "Training's share", samples["training"] / sum(samples.values()), 0.97, None


def judge_save(samples):
    lost = np.median(samples["background"]) / np.median(samples["blocking"])
    yield "Time lost, background / blocking", lost, None, 0.4
    copies = 1 + samples["extra MiB"] / probes.STATE_MIB
    yield "Peak memory, in copies of the state", copies, None, 2.2


def judge_start(samples):
    yield "Seconds beyond the imports", samples["first step"] - samples["imports"], None, 3


def judge_long_run(samples):
    for unit in ("ms", "MiB"):  # "The same" allows 10% for noise.
        ratios = samples[f"{unit} after 10,000"] / samples[f"{unit} after 100"]
        yield f"{unit}, after 10,000 / after 100", ratios, None, 1.1


def judge_preempted(samples):
    yield "Epicycle / Orbit", samples["Epicycle"] / samples["Orbit"], None, 0.6


# Each has a title, a measurement, its repeats, and what yields (ratio, values, at least, at most).
PARTS = {
    "mlp": ("MLP, steps a second", lambda n: throughput.measure("mlp", n), 15, judge_mlp),
    "cnn": ("CNN, steps a second", lambda n: throughput.measure("cnn", n), 9, judge_cnn),
    "boundary": ("Milliseconds in 1,000 MLP steps", throughput.timesheet, 9, judge_boundary),
    "save": ("A 512 MiB save, seconds lost", launches.large_save, 2, judge_save),
    "start": ("Seconds from launch", launches.start_up, 5, judge_start),
    "long": ("A step with a save and a summary", launches.long_run, 15, judge_long_run),
    "preempted": ("Seconds to finish, with five SIGTERMs", launches.preempted, 3, judge_preempted),
}


def report(title, samples, judge):
    print(f"\n| {title} | Median | Quartiles | Range, or verdict |\n|---|---|---|---|")
    for name, values in samples.items():
        print(f"| {name} | {middle(values, ',.4g')} | {min(values):,.4g} to {max(values):,.4g} |")
    for name, values, at_least, at_most in judge(samples):
        is_met = np.median(values) >= at_least if at_least else np.median(values) <= at_most
        verdict = f"{'met' if is_met else 'MISSED'}: the target is {at_least or at_most}"
        print(f"| **{name}** | {middle(values, '.3f')} | {verdict} |", flush=True)


def middle(values, style):
    """The cells for the median and the quartiles."""
    low, median, high = (format(each, style) for each in np.percentile(values, [25, 50, 75]))
    return f"{median} | {low} to {high}" if np.size(values) > 1 else f"{median} |"


def plot(samples, path):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, rates in reversed(samples.items()):
        colour = "tab:blue" if name.startswith("Epicycle") else "lightgrey"
        axes.barh(name, np.median(rates), color=colour)
        axes.plot(rates, [name] * len(rates), "k|", markersize=5)
    axes.set_xlabel("MLP steps a second: the median, and each repeat")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--plot", help="where to draw the MLP's rates, as a PNG")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()!r}")
if not workload.DATA_DIR.is_dir():
    parser.error(f"there is no {workload.DATA_DIR}: install Debian's dataset-fashion-mnist")
for part in options.parts or PARTS:
    title, measure, repeats, judge = PARTS[part]
    samples = {name: np.array(values) for name, values in measure(repeats).items()}
    report(title, samples, judge)
    if part == "mlp" and options.plot:
        plot(samples, options.plot)
