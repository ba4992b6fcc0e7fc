"""Trains one job in this process, and writes what it measured to a file of JSON.

The clock starts once TensorFlow and Keras are imported, and the model and the data are made.
"""

import argparse
import itertools
import json
import resource
import signal
import statistics
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.jobs.contenders import CONTENDERS, Training
from benchmarks.jobs.models import JOBS

_SECS_BETWEEN_LOOKS = 0.01


class StepTimes:
    """Notes when each step ends, from another thread, since a callback could slow the steps down.

    Args:
      kill_at: A step after which it kills the process, as a preemption would.

    Attributes:
      by_step: The seconds from its making until it first saw each count of steps.
    """

    def __init__(self, optimizer: Any, kill_at: int | None) -> None:
        self.by_step: dict[int, float] = {}
        self._optimizer = optimizer
        self._kill_at = kill_at
        self._began = time.perf_counter()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> float:
        """Returns the seconds since its making."""
        secs = time.perf_counter() - self._began
        self._has_ended.set()
        self._thread.join()
        return secs

    def first_after(self, step: int) -> float:
        return min(secs for count, secs in self.by_step.items() if count > step)

    def steady_secs(self, steps_per_epoch: int) -> float:
        """Returns the time of a step within an epoch, as the median over the later epochs."""
        steps = sorted(step for step in self.by_step if step > steps_per_epoch)
        epochs = itertools.groupby(steps, key=lambda step: (step - 1) // steps_per_epoch)
        means = []
        for _, in_epoch in epochs:
            first, *_, last = in_epoch
            means.append((self.by_step[last] - self.by_step[first]) / (last - first))
        return statistics.median(means)

    def _watch(self) -> None:
        while not self._has_ended.wait(_SECS_BETWEEN_LOOKS):
            step = int(self._optimizer.iterations.numpy())
            self.by_step.setdefault(step, time.perf_counter() - self._began)
            if self._kill_at and step >= self._kill_at:
                signal.raise_signal(signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("report", type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--epochs_done", type=int, default=0, help="by an earlier launch")
    parser.add_argument("--kill_at", type=int, help="a step")
    options = parser.parse_args()

    job = JOBS[options.job]
    job.keras.utils.set_random_seed(0)
    training = Training(
        job=job,
        model=job.build(job.keras),
        optimizer=job.new_optimizer(),
        data=job.data(),
        epochs=options.epochs,
        folder=options.folder,
    )
    times = StepTimes(training.optimizer, options.kill_at)
    CONTENDERS[options.contender](training)
    measured = {
        "whole": times.stop(),
        "first": times.first_after(options.epochs_done * job.steps_per_epoch),
        "steady": times.steady_secs(job.steps_per_epoch),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    options.report.write_text(json.dumps(measured))


if __name__ == "__main__":
    main()
