"""A call of `controller.fit` that goes on: in the same process, or with more epochs."""

import contextlib

import keras
import pytest
import tf_keras

import controller
from controller.errors import ConfigError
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
from tests.keras_fit.test_as_in_keras import Terminate, arrays, endless, pipeline, py_dataset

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


def up_to_the_end(k):
    return {"x": ((x.copy(), y) for x, y in finite(6)), "steps_per_epoch": 3}


def too_few_arrays(k):
    return {**arrays(k), "steps_per_epoch": 8}


@pytest.mark.parametrize(
    ("k", "data", "stops"),
    [
        (keras, up_to_the_end, []),
        (tf_keras, up_to_the_end, []),
        (tf_keras, too_few_arrays, []),
        (tf_keras, too_few_arrays, [9]),
    ],
    ids=["generator", "generator in tf_keras", "arrays", "arrays in an unfinished call"],
)
def test_more_epochs_on_data_that_runs_out_give_what_keras_gives(k, data, stops):
    def program(fit, epochs=4, **settings):
        model = network(k)
        return model, fit(model, **data(k), epochs=epochs, shuffle=False, **settings)

    with contextlib.suppress(SystemExit):
        program(by_us, epochs=2, hooks=Terminate(at_steps=stops))
    expected = outcome(program, by_keras)
    for _ in range(2):
        forget_this_process()
        assert_same(outcome(program, by_us), expected, 1e-5)


def test_executions_that_lengthen_an_epoch_are_a_change():
    by_us(network(), **endless(keras), steps_per_epoch=3)
    forget_this_process()
    with pytest.raises(ConfigError, match="steps_per_epoch"):
        by_us(network(steps_per_execution=2), **endless(keras), steps_per_epoch=3)


def test_another_try_does_not_have_a_py_dataset_end_its_epochs_again():
    unbroken = network()
    by_us(unbroken, **py_dataset(keras), epochs=3, model_dir="unbroken")
    model = network()
    data = py_dataset(keras)
    with pytest.raises(SystemExit):
        by_us(model, **data, epochs=3, hooks=Terminate(at_steps=[7]))
    by_us(model, **data, epochs=3)
    assert (model.get_weights()[0] == unbroken.get_weights()[0]).all()


def test_a_sequence_whose_length_changes_is_refused():
    class Growing(tf_keras.utils.Sequence):
        length = 2

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            return X[:4], Y[:4]

        def on_epoch_end(self):
            self.length += 1

    with pytest.raises(ConfigError, match="length has changed to 3"):
        by_us(network(tf_keras), Growing(), epochs=2)


@pytest.mark.parametrize("iterate", [iter, lambda dataset: dataset.as_numpy_iterator()])
def test_an_iterator_over_other_data_is_a_change(iterate):
    def launch(x):
        forget_this_process()
        batches = iterate(pipeline(tf_keras, x, Y)["x"])
        return by_us(network(tf_keras), batches, steps_per_epoch=3).history

    assert launch(X) == launch(X)
    with pytest.raises(ConfigError, match="data has changed"):
        launch(X + 1)
