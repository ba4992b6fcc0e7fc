"""Kills a run at seeded random moments, and compares its end with an unbroken run's."""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, command, launch, rows

GIN_FILE = ROOT / "benchmarks/soak.gin"


def run_until_killed(arguments, model_dir, step, delay):
    """With no `step`, the kill comes while the run is recovering from the last one."""
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout:
            if line.startswith(("Resuming", "Training") if step is None else "Training"):
                break
        while step and run.poll() is None:
            if any(row["step"] >= step for row in rows(model_dir, "train")[-1:]):
                break
            time.sleep(0.005)
        time.sleep(delay)
        run.kill()
        if run.wait() != -signal.SIGKILL:
            sys.exit(f"The run ended by itself, with code {run.returncode}:\n{run.stdout.read()}")


def outcome(model_dir):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(model_dir))
    keys = [key for key in reader.get_variable_to_shape_map() if not key.startswith("input/")]
    found = {key: reader.get_tensor(key).tobytes() for key in keys}
    for split in ("train", "validation"):
        found[f"{split} rows"] = [
            (row["step"], {k: v for k, v in row["metrics"].items() if "per_second" not in k})
            for row in rows(model_dir, split)
        ]
        found[f"{split} events"] = [
            (event.step, value.simple_value)
            for path in sorted(Path(model_dir, split).glob("events.out.*"))
            for event in tf.compat.v1.train.summary_iterator(str(path))
            for value in event.summary.value
            if value.tag == "loss"
        ]
    found["checkpoints"] = sorted(path.name for path in Path(model_dir).glob("ckpt-*"))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws = random.Random(options.seed)
    length = f"Experiment.train_steps = {options.steps}"
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = f"{folder}/unbroken", f"{folder}/broken"
        launch(GIN_FILE, unbroken, length)
        for step in sorted(draws.sample(range(1, options.steps * 3 // 4), options.kills)):
            moment = None if draws.random() < 0.2 else step
            run_until_killed(
                command(GIN_FILE, broken, length), broken, moment, draws.uniform(0, 0.06)
            )
        launch(GIN_FILE, broken, length)
        expected, found = outcome(unbroken), outcome(broken)
        torn = len(list(Path(broken).glob("damaged/*")))
    if differing := [key for key in {*expected, *found} if expected.get(key) != found.get(key)]:
        sys.exit(f"After {options.kills} kills these differ: {sorted(differing)}")
    print(
        f"{options.kills} kills in {options.steps} steps, {torn} of them during a save: "
        "weights, optimizer state, curves and surviving checkpoints are identical."
    )


if __name__ == "__main__":
    main()
