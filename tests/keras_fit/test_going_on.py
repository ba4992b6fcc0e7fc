"""A call of `controller.fit` that goes on: in the same process, or with more epochs."""

import keras
import pytest
import tf_keras

import controller
from tests.fitting import (
    Crash,
    CrashAfter,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    network,
    outcome,
    table,
)
from tests.keras_fit.test_as_in_keras import Terminate, arrays, endless, py_dataset

pytestmark = pytest.mark.launches

X, Y = table(32)


def finite(batches):
    """Yields that many batches, for which it fills one array again and again."""
    x = X[:4].copy()
    for start in range(0, 4 * batches, 4):
        x[:] = X[start : start + 4]
        yield x, Y[start : start + 4]


def test_another_try_goes_on_with_a_generators_next_batch(caplog):
    unbroken = network()
    by_us(unbroken, finite(8), model_dir="unbroken")
    model = network()
    batches = finite(8)
    with pytest.raises(SystemExit):
        by_us(model, batches, hooks=Terminate(at_steps=[4]))
    by_us(model, batches)
    assert (model.get_weights()[0] == unbroken.get_weights()[0]).all()
    assert "another batch" not in caplog.text


def test_another_try_repeats_no_batch_in_the_place_of_those_that_are_gone():
    model = network()
    batches = finite(8)
    hooks = [controller.CheckpointHook(at_steps=[3]), CrashAfter(at_steps=[5])]
    with pytest.raises(Crash):
        by_us(model, batches, hooks=hooks)
    by_us(model, batches)
    assert model.optimizer.iterations == 6  # The fourth and the fifth are gone.
