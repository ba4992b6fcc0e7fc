"""Times four-epoch jobs of Epicycle, Keras and stock Orbit, and prints Markdown tables.

Each job is a fresh process. The contenders take turns, and each ratio is taken within a round.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import ROOT
from benchmarks.jobs.models import JOBS

EPOCHS = 4
OURS = ("fit", "Task")
RESTART = "fit, restarted"

Measures = dict[str, float]
Round = dict[str, Measures]  # By contender.


def launch(
    job: str, contender: str, folder: str, *flags: str, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "benchmarks.jobs.one_job", job, contender]
    command += [f"{folder}/run", f"{folder}/report.json", *flags]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )


def measures_of(done: subprocess.CompletedProcess[str], folder: str) -> Measures:
    if done.returncode:
        sys.exit(f"{done.args} failed:\n{done.stderr}")
    return json.loads(Path(folder, "report.json").read_text())


def whole_job(job: str, contender: str, timeout: float | None = None) -> Measures:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        done = launch(job, contender, folder, f"--epochs={EPOCHS}", timeout=timeout)
        return measures_of(done, folder) | {"process": time.monotonic() - began}


def restart(job: str) -> Measures:
    """Kills a call of `controller.fit` early in its second epoch, and measures the next launch."""
    kill_at = JOBS[job].steps_per_epoch + 2
    with tempfile.TemporaryDirectory() as folder:
        killed = launch(job, "fit", folder, "--epochs=2", f"--kill_at={kill_at}")
        if killed.returncode != -signal.SIGKILL:
            sys.exit(f"{killed.args} ended by itself:\n{killed.stderr}")
        return measures_of(launch(job, "fit", folder, "--epochs=2", "--epochs_done=1"), folder)


def quicker_keras(job: str, plain: Measures) -> str:
    """Returns the contender that is Keras at its better XLA setting."""
    try:
        compiled = whole_job(job, "Keras, XLA", timeout=plain["process"])
    except subprocess.TimeoutExpired:
        return "Keras"
    return "Keras, XLA" if compiled["whole"] < plain["whole"] else "Keras"


def measure(job: str, count: int) -> list[Round]:
    """Returns some rounds, in which "Keras" stands for whichever setting the first found better."""
    rounds = []
    keras = "Keras"
    for number in range(count):
        contenders = ["Orbit", "Task", keras, "fit"]
        if number % 2:
            contenders.reverse()
        found = {contender: whole_job(job, contender) for contender in contenders}
        found[RESTART] = restart(job)
        if number == 0 and (keras := quicker_keras(job, found["Keras"])) != "Keras":
            found[keras] = whole_job(job, keras)
        rounds.append(found | {"Keras": found[keras]})
        print(json.dumps({job: found}), file=sys.stderr, flush=True)
    return rounds


def ratio(name: str, above: str, below: str) -> Callable[[Round], float]:
    return lambda found: found[above][name] / found[below][name]


def steady_speed(ours: str) -> Callable[[Round], float]:
    """Returns what gives a contender's steps a second, over those of the quicker peer."""

    def speed(found: Round) -> float:
        return min(found["Keras"]["steady"], found["Orbit"]["steady"]) / found[ours]["steady"]

    return speed


def columns_for(ours: str) -> dict[str, Callable[[Round], float]]:
    columns = {
        "Keras's job, seconds": lambda found: found["Keras"]["whole"],
        "Speed of the job": ratio("whole", "Keras", ours),
        "The same, against Orbit": ratio("whole", "Orbit", ours),
        "Speed of steady steps": steady_speed(ours),
        "Time to the first step": ratio("first", ours, "Keras"),
        "Peak memory": ratio("memory", ours, "Keras"),
    }
    if ours == "fit":
        columns["Restart, against a first launch"] = ratio("first", RESTART, ours)
    return columns


def print_table(ours: str, rounds_by_job: dict[str, list[Round]]) -> None:
    """Prints the median over the rounds for each job, and the geometric mean of those."""
    columns = columns_for(ours)
    rows = {
        JOBS[job].title: [statistics.median(map(column, rounds)) for column in columns.values()]
        for job, rounds in rounds_by_job.items()
    }
    rows["Geometric mean"] = list(map(statistics.geometric_mean, zip(*rows.values(), strict=True)))
    print(f"\n| {ours} | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for title, (secs, *ratios) in rows.items():
        print(f"| {title} | {secs:.1f} | {' | '.join(f'{each:.2f}' for each in ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    rounds_by_job = {job: measure(job, options.rounds) for job in options.jobs or JOBS}
    for ours in OURS:
        print_table(ours, rounds_by_job)


if __name__ == "__main__":
    main()
