"""Races Epicycle against stock Orbit and Keras, times launches, and prints Markdown tables."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np

from benchmarks.speed import launches, race_report, workloads

# Each has a title, a measurement and its repeats.
LAUNCHES = {
    "start": ("Seconds to the first step on digits, beyond the imports", launches.start_up, 5),
    "variables": ("Seconds, by the count of variables", launches.many_variables, 3),
    "save": ("A 512 MiB save, seconds lost", launches.large_save, 2),
    "long": ("A step with a save and a summary", launches.long_run, 15),
    "preempted": ("Seconds to finish, with five SIGTERMs", launches.preempted, 3),
}


def report(title, samples):
    print(f"\n| {title} | Median | Range |\n|---|---|---|")
    for name, values in samples.items():
        low, middle, high = (f"{each:,.4g}" for each in np.percentile(values, [0, 50, 100]))
        print(f"| {name} | {middle} | {low} to {high} |", flush=True)


def main():
    every_part = [*workloads.WORKLOADS, *LAUNCHES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(every_part)}; by default all")
    parser.add_argument("--rounds", type=int, default=7, help="of each race")
    parser.add_argument("--plot", help="where to draw the races, as a PNG")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(every_part):
        parser.error(f"there is no part {unknown.pop()!r}")
    if not workloads.DATA_DIR.is_dir():
        parser.error(f"there is no {workloads.DATA_DIR}: install Debian's dataset-fashion-mnist")
    parts = options.parts or every_part
    if names := [part for part in parts if part in workloads.WORKLOADS]:
        race_report.run(names, options.rounds, options.plot)
    for title, measure, repeats in (LAUNCHES[part] for part in parts if part in LAUNCHES):
        report(title, measure(repeats))


if __name__ == "__main__":
    main()
