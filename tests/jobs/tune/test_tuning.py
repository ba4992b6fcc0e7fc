"""`controller.tune` with real processes."""

import os
import runpy
import sys
from pathlib import Path

import gin
import pytest

from controller.config import imports

# As in a notebook, it defines its own configurables, has run TensorFlow, and has no main guard.
SCRIPT = """
import time

import gin
import keras
import numpy as np

import controller


@gin.configurable
def hungry_ballast(examples, bytes_each=gin.REQUIRED):
    ballast = np.ones(examples * bytes_each, np.uint8)
    time.sleep(0.05)


@gin.configurable
class HungryLine(controller.Task):
    def __init__(self, slope=gin.REQUIRED):
        self.slope = slope

    def build_model(self):
        hungry_ballast(8 // self.solver.rules.accumulation_steps)
        return keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])

    def build_inputs(self, split, context):
        x = np.random.default_rng(0).choice([-1.0, 1.0], size=(64, 1))
        return controller.data.from_arrays(x, self.slope * x)

    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2


open("hungry.gin", "w").write('''
Experiment.task = @HungryLine()
Experiment.train_steps = 10
Experiment.batch_size = 8
Solver.optimizer = 'sgd'
HungryLine.slope = 3
hungry_ballast.bytes_each = 100_000_000
''')
experiment = controller.load_experiment("hungry.gin")
tuning = controller.tune(experiment, max_memory_gb=1)
"""


@pytest.mark.launches
def test_a_script_tunes_its_own_task_and_outlives_a_trial_that_runs_out_of_memory(monkeypatch):
    Path("script.py").write_text(SCRIPT)
    imports.import_shared()  # What registers itself in the copy below is lost to later tests.
    monkeypatch.setattr(gin.config, "_REGISTRY", gin.config._REGISTRY.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    tuning = runpy.run_path("script.py", run_name="__main__")["tuning"]

    memory = tuning.report["memory"]
    assert (memory["microbatch"], memory["too_large"]) == (4, 8)
    assert 0.003 < tuning.learning_rate < 0.3  # SGD with momentum diverges on this line above 1.9.
    rate = f"Solver.base_learning_rate = {tuning.learning_rate}"
    assert tuning.bindings[:2] == [rate, "Solver.accumulation_steps = 2"]
    assert [bool(each["steps_per_sec"]) for each in tuning.report["speeds"]] == [True] * 4
    assert rate in str(tuning) and "***" in str(tuning) and "<polyline" in tuning._repr_html_()
    assert set(os.listdir()) - {"cache"} == {"hungry.gin", "script.py"}
