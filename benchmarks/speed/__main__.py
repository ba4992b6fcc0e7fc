"""Runs Epicycle beside stock Orbit, Keras `fit` and a bare loop, and prints Markdown tables."""

import argparse
import os
import statistics

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from matplotlib.figure import Figure

from benchmarks.speed import launches, probes, throughput


def best_of(medians, prefix):
    return max(rate for name, rate in medians.items() if name.startswith(prefix))


def judge_mlp(medians):
    for library in ("keras", "tf_keras"):
        ours = medians[f"Epicycle, {library}"]
        for peer, target in (
            (f"Orbit, {library}", 1.8),
            ("fit", 2),
            (f"Bare loop, {library}", 0.97),
        ):
            yield f"Epicycle, {library} / {peer}", ours / best_of(medians, peer), target, None


def judge_cnn(medians):
    best_peer = max(best_of(medians, "Orbit"), best_of(medians, "fit"))
    yield "Epicycle / the best peer", medians["Epicycle, keras"] / best_peer, 1, None


def judge_save(medians):
    yield "Time lost, background / blocking", medians["background"] / medians["blocking"], None, 0.4
    yield (
        "Peak memory, in copies of the state",
        1 + medians["extra MiB"] / probes.STATE_MIB,
        None,
        2.2,
    )


def judge_start(medians):
    yield "Seconds beyond the imports", medians["first step"] - medians["imports"], None, 3


def judge_long_run(medians):
    for unit in ("ms", "MiB"):  # "The same" allows 10% for noise.
        yield (
            f"{unit}, after 10,000 / after 100",
            medians[f"{unit} after 10,000"] / medians[f"{unit} after 100"],
            None,
            1.1,
        )


def judge_preempted(medians):
    yield "Epicycle / Orbit", medians["Epicycle"] / medians["Orbit"], None, 0.6


# Each has a title, a measurement, its repeats, and what yields (ratio, value, at least, at most).
PARTS = {
    "mlp": ("MLP, steps a second", lambda n: throughput.measure("mlp", n), 11, judge_mlp),
    "cnn": ("CNN, steps a second", lambda n: throughput.measure("cnn", n), 7, judge_cnn),
    "save": ("A 512 MiB save, seconds lost", launches.large_save, 2, judge_save),
    "start": ("Seconds from launch", launches.start_up, 5, judge_start),
    "long": ("A step with a save and a summary", launches.long_run, 1, judge_long_run),
    "preempted": ("Seconds to finish, with five SIGTERMs", launches.preempted, 3, judge_preempted),
}


def report(title, samples, judge):
    medians = {name: statistics.median(values) for name, values in samples.items()}
    print(f"\n| {title} | Median | Range |\n|---|---|---|")
    for name, values in samples.items():
        print(f"| {name} | {medians[name]:,.4g} | {min(values):,.4g} to {max(values):,.4g} |")
    for name, value, at_least, at_most in judge(medians):
        is_met = value >= at_least if at_least else value <= at_most
        verdict = f"{'met' if is_met else 'MISSED'}: the target is {at_least or at_most}"
        print(f"| **{name}** | {value:.2f} | {verdict} |", flush=True)


def plot(samples, path):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, rates in reversed(samples.items()):
        colour = "tab:blue" if name.startswith("Epicycle") else "lightgrey"
        axes.barh(name, statistics.median(rates), color=colour)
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
for part in options.parts or PARTS:
    title, measure, repeats, judge = PARTS[part]
    samples = measure(repeats)
    report(title, samples, judge)
    if part == "mlp" and options.plot:
        plot(samples, options.plot)
