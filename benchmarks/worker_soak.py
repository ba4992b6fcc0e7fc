"""Signals and kills three workers from their first second on, and compares with an unbroken run.

As under Kubernetes, each worker that ends is started again by itself, whatever its peers are doing.
"""

import argparse
import collections
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import command, rows, worker_environments
from soak import GIN_FILE, require_same_outcome

SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1
HANG_SECS = 180
PHASES = {  # By the last of these that a worker's own log holds.
    "importing": "",
    "waiting for peers": "Waiting for all",
    "building": "replicas, as worker",
}


class Cluster:
    def __init__(self, model_dir, steps):
        bindings = f"Experiment.train_steps = {steps}", "Experiment.batch_size = 18"
        self._command, self._model_dir = command(GIN_FILE, model_dir, *bindings), model_dir
        self._environments = worker_environments(3)
        self._logs = [Path(f"{model_dir}-{index}.log") for index in range(3)]
        self.workers = list(map(self._start, range(3)))

    def _start(self, index):
        with self._logs[index].open("w") as log:
            environment = self._environments[index]
            return subprocess.Popen(self._command, env=environment, stdout=log, stderr=log)

    def keep_up_until(self, condition):
        deadline, step = time.monotonic() + HANG_SECS, self.step()
        while not condition():
            for index, worker in enumerate(self.workers):
                if worker.poll():
                    self._require_clean_end(index)
                    self.workers[index] = self._start(index)
            if self.step() > step:
                deadline, step = time.monotonic() + HANG_SECS, self.step()
            if time.monotonic() > deadline:
                self.fail("It hangs.")
            time.sleep(0.05)

    def _require_clean_end(self, index):
        allowed = {1, *(-number for number in SIGNALS), *(128 + number for number in SIGNALS)}
        code = self.workers[index].returncode
        if code not in allowed or "Traceback" in self._logs[index].read_text():
            self.fail(f"Worker {index} ended with {code}.")

    def stop(self, index, number):
        """Returns the seconds that the worker took to end."""
        victim, began = self.workers[index], time.monotonic()
        victim.send_signal(number)
        self.keep_up_until(lambda: self.workers[index] is not victim)
        return time.monotonic() - began

    def step(self):
        return max((row["step"] for row in rows(self._model_dir, "train")[-1:]), default=0)

    def phase_of(self, index):
        own = self._logs[index].read_text()
        phase = [name for name, words in PHASES.items() if words in own][-1]
        is_training = phase == "building" and "Training to step" in self._logs[0].read_text()
        return "training" if is_training else phase

    def finish(self):
        self.keep_up_until(lambda: all(worker.poll() == 0 for worker in self.workers))

    def fail(self, why):
        for worker in self.workers:
            worker.kill()
        sys.exit("\n\n".join([why, *(log.read_text() for log in self._logs)]))


def disturb(cluster, draws, step):
    """Stops a worker while the run trains near `step`, or at a moment of its own start."""
    index, number = draws.randrange(3), draws.choice(SIGNALS)
    wanted = draws.choice(order := [*PHASES, "training"])
    if wanted == "training":
        cluster.keep_up_until(lambda: cluster.step() >= step and cluster.phase_of(index) == wanted)
    else:
        cluster.keep_up_until(lambda: order.index(cluster.phase_of(index)) >= order.index(wanted))
    moment = time.monotonic() + draws.uniform(0, 1)
    cluster.keep_up_until(lambda: time.monotonic() > moment)
    return cluster.phase_of(index), number.name, cluster.stop(index, number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=50)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws, stops = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = f"{folder}/unbroken", f"{folder}/broken"
        cluster = Cluster(broken, options.steps)
        for step in sorted(draws.sample(range(1, options.steps // 3), options.stops)):
            stops.append(disturb(cluster, draws, step))
            print("While {}: {}, ended in {:.1f} s.".format(*stops[-1]), flush=True)
        cluster.finish()
        Cluster(unbroken, options.steps).finish()
        require_same_outcome(unbroken, broken)
    phases, names, secs = zip(*stops, strict=True)
    print(
        f"{len(stops)} stops {dict(collections.Counter(names))} {dict(collections.Counter(phases))}"
        f", the slowest in {max(secs):.1f} s: the run ended as the unbroken one did."
    )


if __name__ == "__main__":
    main()
