"""A Task and hooks that the benchmarks load into real launches."""

import json
import os
import signal
import time
from pathlib import Path

import gin
import keras
import numpy as np

import controller

STATE_MIB = 512


@gin.configurable
class Large(controller.Task):
    """One dense layer of 256 MiB, and as much momentum. Every step writes all of it."""

    eval_splits = ()

    def build_model(self):
        return keras.Sequential([keras.layers.Dense(8192, use_bias=False)])

    def build_inputs(self, split, context):
        rows = np.random.default_rng(0).normal(size=(8, 8192))
        return controller.data.from_arrays(rows, rows)

    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2


@gin.configurable
class Deep(controller.Task):
    """Narrow dense layers, with two variables each."""

    def __init__(self, variables):
        self._depth = variables // 2

    def build_model(self):
        return Residuals(self._depth)

    def build_inputs(self, split, context):
        rows = np.random.default_rng(0).normal(size=(256, 8))
        return controller.data.from_arrays(rows, rows)

    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2


class Residuals(keras.Model):
    def __init__(self, depth):
        super().__init__()
        self.blocks = [keras.layers.Dense(8, "tanh") for _ in range(depth)]

    def call(self, x):
        for block in self.blocks:
            x += 0.01 * block(x)
        return x


@gin.configurable
class Probe(controller.Hook):
    """Notes the time, the memory in use, and the most in use since its last call, in MiB."""

    def on_start(self, state):
        self._notes = []

    def __call__(self, state):
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        self._notes.append(
            [time.time(), *(int(status[key].split()[0]) / 1024 for key in ("VmRSS", "VmHWM"))]
        )
        Path("/proc/self/clear_refs").write_text("5")

    def on_end(self, state):
        Path(state.model_dir, "probe.json").write_text(json.dumps(self._notes))


@gin.configurable
class Pause(controller.Hook):
    """Stops its own process, until the benchmark gives it another turn."""

    def __call__(self, state):
        os.kill(os.getpid(), signal.SIGSTOP)
