"""Kills a run in a bucket at seeded random moments, and compares its end with an unbroken run's.

Each launch has an empty disk, and now and then the store is stopped in the middle of one.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from common import command, launch
from seaweed import BUCKET, Seaweed
from soak import FORKS, GIN_FILE, require_same_outcome, run_launch_py

RUN = f"s3://{BUCKET}/broken"
LEASE_SECS = 5.0  # Each launch waits for the last one's to lapse.
KILLS_PER_OUTAGE = 10
STEPS_PER_KILL = 150  # More than a launch takes at its slow pace, so that the run does not end.


def run_on_an_empty_disk(arguments, log, disk):
    from controller.support.storage import lease

    lease.LEASE_SECS = LEASE_SECS
    os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = disk
    run_launch_py(arguments, log)


def run_until_killed(arguments, folder, meanwhile):
    """Launches, calls `meanwhile` once training has begun, and kills. Returns what was printed."""
    log = Path(folder, "log")
    log.write_text("")
    disk = tempfile.mkdtemp(dir=folder)
    run = FORKS.Process(target=run_on_an_empty_disk, args=(arguments, log, disk))
    run.start()
    while run.is_alive() and "Training" not in log.read_text():
        time.sleep(0.02)
    meanwhile()
    run.kill()
    run.join()
    shutil.rmtree(disk)
    output = log.read_text()
    warnings = re.findall("^warning: (?!Cannot upload|A periodic write).*", output, re.MULTILINE)
    if run.exitcode != -signal.SIGKILL or "Traceback" in output or warnings:
        sys.exit(f"The exit code was {run.exitcode}:\n{output}")
    return output


def committed_steps(store):
    matches = (re.fullmatch(r"broken/ckpt-(\d+)\.json", key) for key in store.keys("broken/"))
    return [int(match[1]) for match in matches if match]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws = random.Random(options.seed)
    length = f"Experiment.train_steps = {options.kills * STEPS_PER_KILL + 1000}"
    paced = command(GIN_FILE, RUN, length, "Experiment.hooks = [@SlowPace()]")
    with tempfile.TemporaryDirectory() as folder, Seaweed(f"{folder}/store") as store:

        def wait():
            time.sleep(draws.uniform(0.9, 2.6))

        def stop_the_store():
            wait()
            store.stop()
            store.start()
            wait()

        newest = torn = outages = 0
        for kill in range(1, options.kills + 1):
            has_outage = kill % KILLS_PER_OUTAGE == 3
            output = run_until_killed(paced, folder, stop_the_store if has_outage else wait)
            resumed = re.search(r"Resuming from .*ckpt-(\d+)", output)
            if (int(resumed[1]) if resumed else 0) < newest:
                sys.exit(f"Step {newest} was committed, and is lost:\n{output}")
            newest = max(committed_steps(store), default=0)
            torn += any(key.endswith((".uploading", ".deleting")) for key in store.keys("broken/"))
            outages += has_outage
            print(f"Kill {kill} left step {newest}.", flush=True)
        launch(GIN_FILE, RUN, length)
        launch(GIN_FILE, f"{folder}/unbroken", length)
        require_same_outcome(f"{folder}/unbroken", store.download("broken", f"{folder}/broken"))
    print(
        f"{options.kills} kills up to step {newest}, {torn} during an upload, and {outages} "
        "outages: weights, optimizer state, curves and surviving checkpoints are identical."
    )


if __name__ == "__main__":
    main()
