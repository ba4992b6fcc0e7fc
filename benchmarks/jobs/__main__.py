"""Times four-epoch jobs of Epicycle, Keras and stock Orbit, and prints Markdown tables.

Each job is a fresh process. The contenders take turns, and each ratio is taken within a round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.common import ROOT
from benchmarks.jobs.models import JOBS

EPOCHS = 4
OURS = ("fit", "Task")
RESTART = "fit, restarted"

Measures = dict[str, float]
Round = dict[str, Measures]  # By contender.


def run_job(
    job: str, contender: str, folder: str, *, epochs_done: int = 0, timeout: float | None = None
) -> Measures:
    """Trains in a fresh process, for all the epochs or for one more than are done."""
    epochs = epochs_done + 1 if epochs_done else EPOCHS
    report = Path(folder, "report.json")
    command = [sys.executable, "-m", "benchmarks.jobs.one_job", job, contender]
    command += [f"{folder}/run", str(report), f"--epochs={epochs}", f"--epochs_done={epochs_done}"]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    began = time.monotonic()
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        sys.exit(f"{contender} failed on {job}:\n{done.stderr}")
    return json.loads(report.read_text()) | {"process": time.monotonic() - began}


def quicker_keras(job: str, plain: Measures) -> str:
    """Returns the contender that is Keras at its better XLA setting."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            compiled = run_job(job, "Keras, XLA", folder, timeout=plain["process"])
        except subprocess.TimeoutExpired:
            return "Keras"
    return "Keras, XLA" if compiled["whole"] < plain["whole"] else "Keras"


def run_round(job: str, contenders: Sequence[str]) -> Round:
    found = {}
    for contender in contenders:
        with tempfile.TemporaryDirectory() as folder:
            found[contender] = run_job(job, contender, folder)
            if contender == "fit":
                found[RESTART] = run_job(job, contender, folder, epochs_done=EPOCHS)
    return found


def measure(job: str, count: int) -> list[Round]:
    """Returns some rounds, in which "Keras" stands for whichever setting the first found better."""
    rounds = []
    keras = "Keras"
    for number in range(count):
        contenders = ["Orbit", "fit", keras, "Task"]
        found = run_round(job, contenders[::-1] if number % 2 else contenders)
        if number == 0 and (keras := quicker_keras(job, found["Keras"])) != "Keras":
            found |= run_round(job, [keras])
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
