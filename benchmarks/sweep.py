"""Sets a pruned sweep on digits beside a shell loop, and beside itself when killed ten times."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT, command, launch, rows

GIN_FILE = ROOT / "benchmarks/sweep.gin"
KILLS, TRIALS, COMPARED = 10, 20, 200


def sweeping(folder):
    return subprocess.Popen([*command(GIN_FILE, folder), "--mode=sweep"], stdout=subprocess.DEVNULL)


def compared(folder):
    output = subprocess.check_output([*command(GIN_FILE, folder), "--mode=compare", "--json"])
    return json.loads(output)["runs"]


def outcome(folder):
    return {
        run["name"]: (
            run["settings"],
            [row["metrics"] for row in rows(run["model_dir"], "validation")],
        )
        for run in compared(folder)
    }


def report(title, began, folder):
    secs, runs = time.monotonic() - began, compared(folder)
    pruned = sum(run["state"] == "pruned" for run in runs)
    print(f"{title}: {secs:.0f} s, best {runs[0]['best_score']:.4f}, {pruned} pruned.", flush=True)


with tempfile.TemporaryDirectory() as root:
    began = time.monotonic()
    if sweeping(f"{root}/sweep").wait():
        sys.exit("The sweep failed.")
    report("The sweep", began, f"{root}/sweep")

    began = time.monotonic()
    for name, (settings, _) in outcome(f"{root}/sweep").items():
        launch(GIN_FILE, f"{root}/loop/{name}", *(f"{k} = {v}" for k, v in settings.items()))
    report("A loop over the same settings", began, f"{root}/loop")

    draws = random.Random(0)
    for number in sorted(draws.sample(range(TRIALS - 2), KILLS)):
        process = sweeping(f"{root}/killed")
        while (
            process.poll() is None and not Path(root, f"killed/trial-{number:03}/run.json").exists()
        ):
            time.sleep(0.02)
        time.sleep(draws.uniform(0, 1.5))
        process.kill()
        if process.wait() >= 0:
            sys.exit("The sweep ended before its kill.")
    if sweeping(f"{root}/killed").wait() or outcome(f"{root}/killed") != outcome(f"{root}/sweep"):
        sys.exit("The sweep that was killed differs.")
    print(f"After {KILLS} kills it has the same trials and scores.")

    for number in range(COMPARED):
        shutil.copytree(f"{root}/loop/trial-{number % TRIALS:03}", f"{root}/many/{number}")
    began = time.monotonic()
    print(f"Comparing {len(compared(f'{root}/many'))} runs: {time.monotonic() - began:.2f} s.")
