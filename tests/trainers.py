"""Quick ways to train in the tests of the engine, where a whole launch would be scaffolding."""

import contextlib
import dataclasses
import io
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import controller
from controller.compat import keras_compat
from controller.display.console import printing_messages
from tests.helpers import assert_identical, saved, tensors

UNSCORED = "Toy.eval_splits = ()"
PLAIN = "Toy.stochastic = False", UNSCORED
STATE = "model/", "optimizer/", "task/"


@dataclasses.dataclass
class Outcome:
    """What `train` gives.

    Attributes:
      initial, final: The variables' values, by their keys in a checkpoint.
      logs: What a summary of all the steps would hold.
      scores: Those of the validation split, if the Task has one.
      out, err: What a launch would have printed meanwhile.
    """

    model: Any
    initial: dict
    final: dict
    logs: dict
    scores: dict
    out: str
    err: str


def experiment_of(task, steps=30, solver=None, **settings):
    """Returns an Experiment with toy.gin's settings. `solver` holds the Solver's arguments."""
    solver = {"learning_policy": "constant", "base_learning_rate": 0.01, **(solver or {})}
    settings = {"batch_size": 8, "jit_compile": False, **settings}
    return controller.Experiment(
        task=task, train_steps=max(steps, 1), solver=controller.Solver(**solver), **settings
    )


def train(task, steps=30, solver=None, **settings):
    """Drives a trainer and its evaluator by hand, with no loop, no hooks and no files."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        stack.enter_context(printing_messages())
        stack.enter_context(keras_compat.generator_setting_preserved())
        experiment = experiment_of(task, steps, solver, **settings)
        trainer = experiment.build_trainer("unwritten")
        stack.callback(trainer.reader.close)
        evaluators = experiment.build_evaluators(trainer)
        initial = values_of(trainer)
        logs = trainer.train(tf.constant(steps)) if steps else {}
        scores = evaluators["validation"].evaluate(-1) if evaluators else {}
    final = values_of(trainer)
    return Outcome(trainer.model, initial, final, logs, scores, out.getvalue(), err.getvalue())


def values_of(trainer):
    variables = trainer.state.variables
    return {key: variables[key].numpy() for key in variables if key.startswith(STATE)}


def assert_resumes_exactly(launch, *bindings, step=13, then=()):
    """Trains, takes the run back to `step` as a kill would, and trains again.

    The unbroken run is left in "straight". Returns the results of the two launches.

    Args:
      then: More bindings, for the second launch.
    """
    bindings = (*bindings, f"CheckpointHook.at_steps = [{step}]")
    first = launch(*bindings)
    shutil.copytree("run", "straight")
    for later in saved()[saved().index(step) + 1 :]:
        for path in Path("run").glob(f"ckpt-{later}.*"):
            path.unlink()
    Path("run/best.json").unlink(missing_ok=True)
    second = launch(*bindings, *then)
    assert f"ckpt-{step}." in second.out
    assert_identical(tensors(), tensors("straight"))
    return first, second


def toy_logits(weights, features):
    """Computes `toy.network` in NumPy, from weights that have a checkpoint's keys."""
    w = {key.removeprefix("model/").removeprefix("blocks/"): each for key, each in weights.items()}
    hidden = np.tanh(features.astype(float) @ w["0/kernel"] + w["0/bias"])
    if "1/gamma" in w:
        hidden = (hidden - w["1/moving_mean"]) / np.sqrt(w["1/moving_variance"] + 1e-3)
        hidden = hidden * w["1/gamma"] + w["1/beta"]
    return hidden @ w["heads/class/kernel"] + w["heads/class/bias"]
