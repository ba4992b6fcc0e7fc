"""Which callbacks can change a run's result, and so count as an edit."""

import types

import keras
import numpy as np
import pandas as pd
import pytest

from controller.fingerprints import inputs, python_code
from controller.hooks import steering
from controller.hooks.keras_callbacks.adapter import KerasCallbacks

SETTINGS, OPTIONS, SEEN = {"scale": 1.0}, types.SimpleNamespace(noise=0.0), []
offset = 0.0
model = None


def batches():
    while True:
        yield np.ones((2, 4)) * SETTINGS["scale"] + OPTIONS.noise + offset, np.ones(2)


def set_item(epoch, logs):
    SETTINGS["scale"] = epoch


def set_attribute(epoch, logs):
    OPTIONS.noise += 0.1


def set_global(epoch, logs):
    global offset
    offset = epoch


def add_root(row):
    row["root"] = row["loss"] ** 0.5


def merge(epoch, logs):
    logs |= {"root": 1.0}


def add_by_a_made_name(epoch, logs=None):
    row = logs or {}
    row[f"val_{epoch}"] = 1.0


def add_to_a_default(epoch, logs=None):
    logs = logs or dict()  # noqa: C408
    logs["root"] = 1.0


def add_unless_none(epoch, logs=None):
    if logs is None:
        logs = {}
    logs["root"] = 1.0


def add_to_a_copy(epoch, logs):
    logs = dict(logs)
    logs["epoch"] = epoch
    SEEN.append(logs)


@pytest.mark.parametrize(
    ("function", "steers"),
    [
        (lambda epoch, logs: add_root(logs), True),
        (merge, True),
        (add_by_a_made_name, True),
        (add_unless_none, True),
        (add_to_a_default, True),
        (add_to_a_copy, False),
        (lambda epoch, logs: add_root({"loss": logs["loss"]}), False),
        (lambda epoch, logs: SEEN.append(pd.DataFrame([logs]).assign(epoch=epoch)), False),
        (lambda epoch, logs: model.bias.assign(0.5), True),
        (lambda epoch, logs: model.bias.assign(value=0.5), True),
        (lambda epoch, logs: setattr(model.optimizer, "learning_rate", 0.1), True),
        (lambda epoch, row: row.update(root=row["loss"] ** 0.5), True),
        (lambda epoch, logs: epoch < 3 and model.save_weights("best.weights.h5"), True),
        (lambda epoch, logs: model.save("best.keras"), True),
        (lambda epoch, logs: np.save("outputs.npy", model.predict(SEEN)), False),
        (set_item, True),
        (set_attribute, True),
        (set_global, True),
        (lambda epoch, logs: SEEN.append((logs["loss"], SETTINGS["scale"], offset)), False),
    ],
)
def test_a_callback_steers_if_it_changes_what_training_uses(function, steers):
    callbacks = KerasCallbacks([keras.callbacks.LambdaCallback(on_epoch_end=function)])
    found = steering.describe(types.SimpleNamespace(other_names=[], callbacks=callbacks))
    assert bool(found.digests_given(inputs.of_python(batches()).uses)) == steers


def test_a_numpy_generator_counts_by_a_seed_that_was_chosen():
    def digest(seed):
        draws = np.random.default_rng(seed)
        return python_code.read(lambda: draws.normal()).digest()

    assert digest(5) == digest(5) != digest(6)
    assert digest(None) == digest(None)
