"""Measures how much memory grows between the 20th evaluation and the 500th."""

import sys
import tempfile

import gin
import psutil

import controller
from controller.cli import main


@gin.configurable
class MemoryProbe(controller.Hook):
    def on_evaluation(self, state):
        if state.step in (20, 500):
            RESIDENT.append(psutil.Process().memory_info().rss / 2**20)


RESIDENT = []

if __name__ == "__main__":
    bindings = [
        "Experiment.train_steps = 500",
        "Experiment.eval_batch_size = 64",
        "Experiment.hooks = [@MemoryProbe()]",
        "EvalHook.every_steps = 1",
        *sys.argv[1:],
    ]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--gin_file=digits.gin", f"--model_dir={folder}"]
        main.run([*flags, *(f"--gin_bindings={each}" for each in bindings)])
    early, late = RESIDENT
    print(f"From evaluation 20 to 500: {early:.1f} to {late:.1f} MiB, or {late - early:+.1f}.")
    sys.exit(late - early >= 10)
