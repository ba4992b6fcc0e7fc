"""Kills and stops a run at seeded random moments, and compares its end with an unbroken run's."""

import argparse
import collections
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, command, launch, launches_of, rows

GIN_FILE = ROOT / "benchmarks/soak.gin"
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP

# The runs to be killed are forked from a process that has done the slow imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["orbit", "sklearn.datasets", "controller.jobs.train"])
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def run_launch_py(arguments, log):
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # This script may be under nohup.
    sys.argv = arguments[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_until_killed(arguments, model_dir, step, delay, number):
    """With no `step`, the kill comes while the run is recovering from the last one."""
    log = Path(model_dir).with_suffix(".log")
    log.write_text("")
    run = FORKS.Process(target=run_launch_py, args=(arguments, log))
    run.start()

    def is_time():
        if step is None:
            return "Resuming" in log.read_text() or "Training" in log.read_text()
        has_begun = "Training" in log.read_text()
        return has_begun and any(row["step"] >= step for row in rows(model_dir, "train")[-1:])

    while run.is_alive() and not is_time():
        time.sleep(0.02)
    time.sleep(delay)
    os.kill(run.pid, number)
    run.join(60)
    expected = -number if number == signal.SIGKILL else 128 + number
    if run.exitcode != expected or "Traceback" in log.read_text():
        run.kill()
        sys.exit(f"After {number.name} the exit code was {run.exitcode}:\n{log.read_text()}")
    if number != signal.SIGKILL and "Training" in log.read_text():
        reached = launches_of(model_dir)[-1]["last_step"]
        if reached and not Path(model_dir, f"ckpt-{reached}.json").exists():
            sys.exit(f"{number.name} did not save step {reached}:\n{log.read_text()}")


def outcome(model_dir):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(model_dir))
    keys = [key for key in reader.get_variable_to_shape_map() if not key.startswith("input/")]
    found = {key: tf.io.serialize_tensor(reader.get_tensor(key)).numpy() for key in keys}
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


def require_same_outcome(unbroken, broken):
    expected, found = outcome(unbroken), outcome(broken)
    if differing := [key for key in {*expected, *found} if expected.get(key) != found.get(key)]:
        sys.exit(f"These differ from the unbroken run's: {sorted(differing)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws = random.Random(options.seed)
    length = f"Experiment.train_steps = {options.steps}"
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = f"{folder}/unbroken", f"{folder}/broken"
        launch(GIN_FILE, unbroken, length)
        sent = collections.Counter()
        for step in sorted(draws.sample(range(1, options.steps * 3 // 4), options.kills)):
            moment = None if draws.random() < 0.2 else step
            delay, number = draws.uniform(0, 0.06), draws.choice(SIGNALS)
            run_until_killed(command(GIN_FILE, broken, length), broken, moment, delay, number)
            sent[number.name] += 1
        launch(GIN_FILE, broken, length)
        require_same_outcome(unbroken, broken)
        torn = len(list(Path(broken).glob("damaged/*")))
    print(
        f"{options.kills} kills {dict(sent)} in {options.steps} steps, {torn} during a save: "
        "weights, optimizer state, curves and surviving checkpoints are identical."
    )


if __name__ == "__main__":
    main()
