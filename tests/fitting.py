"""Small Keras programs, to train by `Model.fit` and by `controller.fit`."""

import functools
import shutil

import keras
import numpy as np
import pytest
import tf_keras

import controller
from controller.keras_fit import script_calls

SIZE = 22  # In batches of 8 the last is short.


def table(size=SIZE, seed=0):
    draws = np.random.default_rng(seed)
    return draws.normal(size=(size, 4)), draws.integers(3, size=size)


def network(k=keras, dropout=0.0, activation=None, rate=0.02, **options):
    """Returns a compiled classifier. An `activation` gives it a hidden layer.

    It has no more than is asked for, since each layer and metric adds to the time of tracing.
    """
    keras.utils.set_random_seed(1)
    tf_keras.utils.set_random_seed(1)
    layers = [k.Input((4,))]
    if activation:
        layers.append(k.layers.Dense(5, activation, use_bias=False))
    if dropout:
        layers.append(k.layers.Dropout(dropout))
    model = k.Sequential([*layers, k.layers.Dense(3, "softmax")])
    usual = {"optimizer": k.optimizers.SGD(rate, 0.9), "loss": "sparse_categorical_crossentropy"}
    model.compile(**usual | options)
    return model


def loss_of(model, x, y):
    """Returns the loss of a `network`, as `evaluate` would but without tracing."""
    return float(np.mean(keras.losses.sparse_categorical_crossentropy(y, model(x))))


def by_keras(model, *data, **options):
    return model.fit(*data, verbose=0, **options)


def by_us(model, *data, model_dir="run", **options):
    return controller.fit(model, *data, model_dir=model_dir, **options)


def outcome(program, fit):
    """`program` takes the function to train by, and returns the model and a History."""
    model, history = program(fit)
    weights = [each for each in model.get_weights() if np.asarray(each).dtype.kind == "f"]
    return weights, history.history, history.epoch


def assert_same(found, expected, tolerance=0.0):
    assert found[1].keys() == expected[1].keys() and found[2] == expected[2]
    for name, values in expected[1].items():
        np.testing.assert_allclose(found[1][name], values, tolerance, tolerance, err_msg=name)
    for ours, theirs in zip(found[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance)


def assert_as_in_keras(program):
    expected = outcome(program, by_keras)
    assert_same(found := outcome(program, by_us), expected, 1e-5)
    return found


def forget_this_process():
    script_calls.by_directory.clear()


class Crash(Exception):
    pass


class CrashAfter(controller.Hook):
    def __call__(self, state):
        raise Crash


def assert_resumes(program, *crashes, saves=2, unbroken=None):
    """Each launch is a new call of `program`, which crashes after one of these steps."""
    unbroken = unbroken or outcome(program, functools.partial(by_us, model_dir="unbroken"))
    shutil.rmtree("run", ignore_errors=True)

    def hooks(*steps):
        return [controller.CheckpointHook(every_steps=saves), CrashAfter(at_steps=steps)]

    for step in crashes:
        with pytest.raises(Crash):
            program(functools.partial(by_us, hooks=hooks(step)))
        forget_this_process()
    assert_same(outcome(program, functools.partial(by_us, hooks=hooks())), unbroken)
    return unbroken
