"""Times a relaunch that takes one step, from step 10 and from step 10^9."""

import statistics
import tempfile
from pathlib import Path

from common import launch, launches_of

GIN_FILE = Path(__file__).with_name("seeking.gin")

with tempfile.TemporaryDirectory() as root:
    secs = {10: [], 10**9: []}
    for step in secs:
        launch(
            GIN_FILE, f"{root}/{step}", f"Experiment.train_steps = {step}", f"jump.to = {step - 1}"
        )
    for extra in range(1, 4):
        for step, found in secs.items():
            launch(GIN_FILE, f"{root}/{step}", f"Experiment.train_steps = {step + extra}")
            last = launches_of(f"{root}/{step}")[-1]
            assert last["first_step"] == step + extra - 1
            found.append(sum(last["seconds"].values()))
for step, found in secs.items():
    spread = f"{min(found):.1f} to {max(found):.1f}"
    print(f"From step {step:,}: {statistics.median(found):.1f} s ({spread}).")
