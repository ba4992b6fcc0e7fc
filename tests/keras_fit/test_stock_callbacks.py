"""TerminateOnNaN, BackupAndRestore and SwapEMAWeights, and calls with few epochs or none."""

import functools
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tf_keras

from tests.fitting import (
    Crash,
    CrashAfter,
    assert_as_in_keras,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    loss_of,
    network,
    outcome,
)
from tests.keras_fit.test_as_in_keras import (
    BATCH_METHODS,
    EPOCH_METHODS,
    HELD_OUT,
    X,
    Y,
    assert_same_calls,
    averaging,
    recorder,
)

pytestmark = pytest.mark.launches
BOTH = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
POISONED = np.where(np.arange(len(X))[:, None] == 9, np.nan, X)  # That is in the third batch.


def regression(k):
    model = network(k)
    model.compile("sgd", "mse")
    return model


@BOTH
def test_terminate_on_nan_ends_the_epoch_and_the_training(k):
    def calls_by(fit):
        watcher = recorder(k, EPOCH_METHODS + BATCH_METHODS)
        callbacks = [k.callbacks.TerminateOnNaN(), watcher]
        validation = X[:4], Y[:4, None]
        history = fit(
            regression(k), POISONED, Y[:, None], batch_size=4, epochs=3, shuffle=False,
            validation_data=validation, callbacks=callbacks,
        )  # fmt: skip
        assert np.isnan(history.history["loss"]).tolist() == [True]
        return watcher.calls

    assert_same_calls(calls_by(by_us), calls_by(by_keras), 1e-5)


def test_terminate_on_nan_raises_if_asked_and_no_checkpoint_saves_its_weights():
    watcher = recorder(keras, EPOCH_METHODS)
    callbacks = [keras.callbacks.TerminateOnNaN(raise_error=True), watcher]
    with pytest.raises(RuntimeError, match="NaN or Inf loss encountered at batch 2"):
        by_us(regression(keras), POISONED, Y[:, None], 4, shuffle=False, callbacks=callbacks)
    assert [call[0] for call in watcher.calls] == ["train_begin", "epoch_begin"]

    callbacks = [keras.callbacks.TerminateOnNaN(), keras.callbacks.ModelCheckpoint("last.keras")]
    by_us(regression(keras), POISONED, Y[:, None], callbacks=callbacks, model_dir="other")
    assert not os.path.exists("last.keras")


def test_a_call_that_ended_on_nan_is_trained_anew_after_an_edit():
    def program(fit, rate):
        forget_this_process()
        model = network(optimizer=keras.optimizers.SGD(rate), loss="mse")
        model.layers[-1].activation = keras.activations.linear
        callbacks = [keras.callbacks.TerminateOnNaN()]
        return model, fit(model, X, Y[:, None], 8, 9, shuffle=False, callbacks=callbacks)

    losses = program(by_us, 300.0)[1].history["loss"]
    assert np.isfinite(losses[0]) and not np.isfinite(losses[-1])
    lowered = functools.partial(program, rate=0.01)
    with pytest.raises(Crash):  # It has saved nothing, so the newest checkpoint is the old one.
        lowered(functools.partial(by_us, hooks=[CrashAfter(every_steps=1)]))
    expected = assert_as_in_keras(lowered)
    assert_same(outcome(lowered, by_us), expected)


def interrupting(k, epoch):
    def interrupt(number, logs):
        if number == epoch:
            raise Crash

    return k.callbacks.LambdaCallback(on_epoch_begin=interrupt)


@BOTH
def test_a_backup_that_keras_left_is_taken_up_and_deleted(k):
    def program(fit, *others):
        model = network(k)
        callbacks = [k.callbacks.BackupAndRestore("backup"), *others]
        return model, fit(model, X, Y, 8, 4, shuffle=False, callbacks=callbacks)

    def after_a_crash_in_keras(fit):
        with pytest.raises(Crash):
            program(by_keras, interrupting(k, 2))
        return program(fit)

    expected = assert_as_in_keras(after_a_crash_in_keras)
    assert expected[2] == [2, 3] and not list(Path("backup").glob("*"))
    forget_this_process()
    assert_same(outcome(program, by_us), expected)


def test_a_backup_that_a_kill_has_cut_short_is_not_read():
    def program(fit, **options):
        model = network()
        callbacks = [keras.callbacks.BackupAndRestore("backup", save_freq=1)]
        return model, fit(model, X, Y, 8, 2, shuffle=False, callbacks=callbacks, **options)

    expected = outcome(program, by_keras)
    for step in (2, 5):  # The first comes before the run's first checkpoint.
        with pytest.raises(Crash):
            program(by_us, hooks=CrashAfter(at_steps=[step]))
        Path("backup/latest.weights.h5").write_bytes(b"\x89HDF")
        forget_this_process()
    assert_same(outcome(program, by_us), expected, 1e-5)


def test_the_best_checkpoint_has_the_averages_that_were_scored():
    swap = keras.callbacks.SwapEMAWeights()
    history = by_us(averaging(keras), X, Y, 4, 3, validation_data=HELD_OUT, callbacks=[swap])
    best = history.run.load_model("best")
    assert loss_of(best, *HELD_OUT) == pytest.approx(min(history.history["val_loss"]), abs=1e-5)


def test_the_limits_of_keras_config(request):
    request.addfinalizer(lambda: keras.config.set_max_epochs(None))
    request.addfinalizer(lambda: keras.config.set_max_steps_per_epoch(None))
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(2)

    def program(fit):
        model = network()
        return model, fit(model, X, Y, 3, 9, shuffle=False, validation_data=HELD_OUT)

    assert assert_as_in_keras(program)[2] == [0, 1]


@pytest.mark.parametrize("arguments", [{"epochs": 0}, {"epochs": 2, "initial_epoch": 3}])
def test_a_call_with_no_epochs_only_begins_and_ends(arguments):
    watcher = recorder(keras, EPOCH_METHODS)
    assert by_us(network(), X, Y, callbacks=[watcher], **arguments).history == {}
    assert watcher.calls == [["train_begin", [], {}], ["train_end", [], {}]]
    assert not os.path.exists("run")


def test_a_callback_may_end_a_validation():
    class Impatient(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = batch == 1

    def program(fit):
        model = network()
        options = {"validation_data": HELD_OUT, "callbacks": [Impatient()]}
        return model, fit(model, X, Y, 4, 2, shuffle=False, **options)

    assert_as_in_keras(program)
