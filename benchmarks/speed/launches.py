"""The measures that need whole processes."""

import collections
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, command, launch, launches_of
from benchmarks.speed import ours

PROBED = ("import benchmarks.speed.probes", "Experiment.hooks = [@Probe()]")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": ROOT}

SAVE_EVERY, SAVES = 16, 3
STEPS_IN_TURN = 20
PREEMPTED_STEPS, PREEMPTED_SAVE_EVERY = 50_000, 250
# Each comes so many seconds after a step's checkpoint, so all five land on a machine of any speed.
SIGTERMS = {8_000: 0.1, 16_000: 0.2, 24_000: 0.3, 32_000: 0.4, 40_000: 0.5}


def probed(*bindings, gin_file="digits.gin"):
    """Columns of times, memory and peak memory, with a row for each of the probe's calls."""
    with tempfile.TemporaryDirectory() as folder:
        launch(gin_file, folder, *PROBED, *bindings)
        return _probe_notes(folder)


def _probe_notes(folder):
    return np.array(json.loads(Path(folder, "probe.json").read_text())).T


def large_save(repeats):
    found = {"background": [], "blocking": [], "extra MiB": []}
    for _ in range(repeats):
        for kind in ("background", "blocking"):
            times, _, peaks = probed(
                "Experiment.task = @Large()",
                "Experiment.batch_size = 2",
                f"Experiment.train_steps = {SAVE_EVERY * (SAVES + 1)}",
                "Solver.optimizer = 'sgd'",
                "Probe.every_steps = 1",
                f"CheckpointHook.every_steps = {SAVE_EVERY}",
                "CheckpointHook.max_to_keep = 1",
                f"CheckpointHook.background = {kind == 'background'}",
                gin_file=os.devnull,
            )
            # A row holds a save and the steps up to the next. The last of those run undisturbed.
            windows = np.diff(times[SAVE_EVERY - 1 :]).reshape(SAVES, SAVE_EVERY)
            found[kind] += list(windows.sum(axis=1) - SAVE_EVERY * np.median(windows[:, -5:]))
            if kind == "background":
                found["extra MiB"].append(peaks[SAVE_EVERY:].max() - peaks[4:SAVE_EVERY].max())
    return found


def start_up(repeats):
    found = collections.defaultdict(list)
    for _ in range(repeats):
        imports = _import_secs()
        found["the imports"].append(imports)
        with tempfile.TemporaryDirectory() as folder:
            for kind, step in (("first launch", 1), ("relaunch", 301)):
                began, length = time.time(), f"Experiment.train_steps = {step + 299}"
                launch("digits.gin", folder, *PROBED, length, f"Probe.at_steps = [{step}]")
                found[kind].append(_probe_notes(folder)[0][0] - began - imports)
    return found


def _import_secs():
    began = time.time()
    # With the collector off, as launch.py has it: that gain is not ours to count here.
    program = "import gc, time; gc.disable(); import tensorflow, orbit; print(time.time())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    return float(done.stdout) - began


def many_variables(repeats):
    found = collections.defaultdict(list)
    for _, count in itertools.product(range(repeats), (300, 3000)):
        with tempfile.TemporaryDirectory() as folder:
            imports, began = _import_secs(), time.time()
            bindings = ("Experiment.task = @Deep()", f"Deep.variables = {count}")
            bindings += ("Experiment.train_steps = 2", "Solver.optimizer = 'adam'")
            bindings += ("Experiment.jit_compile = False",)  # The smaller one would get XLA.
            launch(os.devnull, folder, *PROBED, *bindings, "Probe.at_steps = [1]")
            first_step = _probe_notes(folder)[0][0] - began - imports
            found[f"{count:,}: first step, beyond the imports"].append(first_step)
            found[f"{count:,}: first save"].append(launches_of(folder)[0]["seconds"]["saving"])
    return found


def long_run(turns):
    """A young process and an old one take turns, since the machine drifts while one grows old."""
    found, runs = {}, {}
    with contextlib.ExitStack() as cleanup:
        for age in (100, 10_000):
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            *pauses, end = range(age, age + (turns + 1) * STEPS_IN_TURN, STEPS_IN_TURN)
            process = subprocess.Popen(_saving_every_step(folder, pauses, end), **QUIET)
            cleanup.callback(process.kill)
            runs[age] = process, folder
            _wait_for_pause(process)
        for turn, (process, _) in itertools.product(range(1, turns + 1), runs.values()):
            process.send_signal(signal.SIGCONT)
            process.wait() if turn == turns else _wait_for_pause(process)
        for age, (_, folder) in runs.items():
            times, memory, _ = _probe_notes(folder)[:, age:].reshape(3, turns, STEPS_IN_TURN)
            found[f"ms after {age:,}"] = np.median(np.diff(times), axis=1) * 1000
            found[f"MiB after {age:,}"] = memory[:, -1]
    return found


def _saving_every_step(folder, pauses, end):
    return command(
        "digits.gin",
        folder,
        *PROBED,
        "Experiment.hooks = [@Probe(), @Pause()]",
        f"Pause.at_steps = {pauses}",
        f"Experiment.train_steps = {end}",
        *(f"{hook}.every_steps = 1" for hook in ("Probe", "CheckpointHook", "SummaryHook")),
        "EvalHook.every_steps = None",
        "EvalHook.at_steps = []",
    )


def _wait_for_pause(process):
    if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
        sys.exit(f"{process.args} ended before its turn did.")


def preempted(repeats):
    def epicycle(folder):
        saves = f"CheckpointHook.every_steps = {PREEMPTED_SAVE_EVERY}"
        length = f"Experiment.train_steps = {PREEMPTED_STEPS}"
        bindings = ("import benchmarks.speed.ours", *ours.bindings("fashion-mlp"), saves, length)
        return command(os.devnull, folder, *bindings)

    def orbit(folder):
        settings = map(str, (folder, PREEMPTED_STEPS, PREEMPTED_SAVE_EVERY))
        return [sys.executable, "-m", "benchmarks.speed.stock_orbit", *settings]

    found = collections.defaultdict(list)
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            found["Epicycle"].append(_finish(epicycle(folder), folder))
            launches = launches_of(folder)
            for activity in launches[0]["seconds"]:
                found[f"Epicycle: {activity}"].append(
                    sum(each["seconds"][activity] for each in launches)
                )
            taken = sum(each["last_step"] - each["first_step"] for each in launches)
            found["Epicycle's steps redone"].append(taken - PREEMPTED_STEPS)
        with tempfile.TemporaryDirectory() as folder:
            found["Orbit"].append(_finish(orbit(folder), folder))
            redone = sum(map(int, Path(folder, "unsaved").read_text().split()))
            found["Orbit's steps redone"].append(redone)
    return found


def _finish(arguments, folder):
    began = time.monotonic()
    for step, delay in SIGTERMS.items():
        with subprocess.Popen(arguments, **QUIET) as process:
            while _newest_step(folder) < step and process.poll() is None:
                time.sleep(0.02)
            time.sleep(delay)
            if process.poll() is not None:
                sys.exit(f"{arguments} ended with code {process.returncode} before its SIGTERM.")
            process.terminate()
    subprocess.run(arguments, check=True, **QUIET)
    return time.monotonic() - began


def _newest_step(folder):
    matches = (re.fullmatch(r"ckpt-(\d+)\.index", name) for name in os.listdir(folder))
    return max((int(match[1]) for match in matches if match), default=0)
