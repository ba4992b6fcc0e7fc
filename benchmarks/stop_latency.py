"""Measures how long the digits run takes to save and exit after SIGTERM."""

import subprocess
import tempfile
import time
from pathlib import Path

from common import command, launches_of

HOOKS = ("Checkpoint", "Summary", "Eval")
ONE_LONG_LOOP = [f"{hook}Hook.every_steps = 100_000" for hook in HOOKS]
ONE_LONG_LOOP += ["Experiment.train_steps = 1e6", "Controller.steps_per_loop = 100_000"]

for _ in range(3):
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.Popen(
            command("digits.gin", folder, *ONE_LONG_LOOP), stdout=subprocess.PIPE
        )
        next(line for line in run.stdout if b"Training to step" in line)
        time.sleep(2)
        began = time.monotonic()
        run.terminate()
        run.communicate()
        secs = time.monotonic() - began
        reached = launches_of(folder)[0]["last_step"]
        saved = [path.stem for path in Path(folder).glob("ckpt-*.json")]
        print(f"Exit code {run.returncode} after {secs:.2f} s, at step {reached}; saved {saved}.")
