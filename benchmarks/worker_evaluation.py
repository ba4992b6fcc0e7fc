"""Times a CNN's evaluation on two workers with a core each, and on the chief's core alone."""

import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise

from common import command, rows, worker_environments

ROUNDS, EVALUATIONS = 3, 6
BINDINGS = (
    f"Experiment.train_steps = {EVALUATIONS}",
    "Solver.warmup_steps = 0",
    "EvalHook.every_steps = 1",
    "CheckpointHook.every_steps = 1",
    "CheckpointHook.max_to_keep = None",
)


def run_pinned(arguments, environments):
    workers = [
        subprocess.Popen(
            ["taskset", "-c", str(core), *arguments], env=each, stdout=subprocess.DEVNULL
        )
        for core, each in zip(sorted(os.sched_getaffinity(0)), environments, strict=False)
    ]
    if {worker.wait() for worker in workers} != {0}:
        sys.exit("A launch failed.")


def secs_between(scores):
    """With workers that holds a step and a save too, and for the chief alone a load."""
    return statistics.median(later["time"] - row["time"] for row, later in pairwise(scores))


ratios, gaps = [], []
for _ in range(ROUNDS):
    with tempfile.TemporaryDirectory() as run:
        launch = command("fashion_mnist.gin", run, *BINDINGS)
        run_pinned(launch, worker_environments(2))
        run_pinned([*launch, "--mode=eval", "--checkpoint=all"], [os.environ])
        together, alone = rows(run, "validation"), rows(f"{run}/evaluations/1", "validation")
    ratios.append(secs_between(together) / secs_between(alone))
    for ours, theirs in zip(together, alone, strict=True):
        gaps += [abs(ours["metrics"][name] - value) for name, value in theirs["metrics"].items()]
    print(f"Two workers {secs_between(together):.2f} s, the chief {secs_between(alone):.2f} s.")
print(f"Median ratio {statistics.median(ratios):.2f}. Scores differ by {max(gaps):.1e} at most.")
