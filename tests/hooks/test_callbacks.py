"""Keras callbacks do what they do in `Model.fit`, also across restarts and in an Experiment."""

import collections
import functools
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import controller
from tests.fitting import (
    Crash,
    CrashAfter,
    assert_as_in_keras,
    assert_resumes,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    network,
    outcome,
)
from tests.keras_fit.test_fit import BOTH, HELD_OUT, X, Y

pytestmark = pytest.mark.launches


def with_callbacks(k, make, epochs=3, **compiled):
    def program(fit):
        model = network(k, **compiled)
        options = {"validation_data": HELD_OUT, "shuffle": False, "callbacks": make()}
        return model, fit(model, X, Y, 8, epochs, **options)

    return program


def scalars_in(folder):
    return {
        (value.tag, event.step): float(tf.make_ndarray(value.tensor))
        for path in sorted(Path(folder).glob("events.*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "scalars"
    }


@BOTH
def test_the_stock_callbacks_keep_their_state(k, capsys):
    def stock(folder):
        Path(folder).mkdir(exist_ok=True)
        return [
            k.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.95),
            k.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1),
            k.callbacks.EarlyStopping(patience=6, restore_best_weights=True),
            k.callbacks.ModelCheckpoint(
                folder + "/{epoch}.weights.h5", save_best_only=True, save_weights_only=True
            ),
            k.callbacks.CSVLogger(f"{folder}/log.csv"),
            k.callbacks.TensorBoard(f"{folder}/board"),
            k.callbacks.TerminateOnNaN(),
        ]

    def program(folder):
        return with_callbacks(
            k, functools.partial(stock, folder), 20, rate=0.2, metrics=["accuracy"]
        )

    expected = outcome(program("keras"), by_keras)
    assert 6 < len(expected[2]) < 20
    assert_same(
        unbroken := outcome(program("ours"), functools.partial(by_us, model_dir="a")),
        expected,
        1e-5,
    )
    assert controller.Run("a").status == "stopped early"
    assert_resumes(program("broken"), 7 if k is keras else 11, 19, unbroken=unbroken)
    for folder in ("ours", "broken"):
        assert sorted(p.name for p in Path(folder).iterdir()) == sorted(
            p.name for p in Path("keras").iterdir()
        )
        pd.testing.assert_frame_equal(
            pd.read_csv(f"{folder}/log.csv"), pd.read_csv("keras/log.csv"), atol=1e-5
        )
        for split in ("train", "validation"):
            found = scalars_in(f"{folder}/board/{split}")
            assert found and found == pytest.approx(scalars_in(f"keras/board/{split}"), abs=1e-5)
    out, err = capsys.readouterr()
    assert "warning:" not in err and "batch methods" not in out


def test_the_best_weights_are_kept_beside_the_tensors_and_not_in_the_manifest():
    stop = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    with_callbacks(keras, lambda: [stop])(by_us)
    assert "hooks/0" in json.dumps(
        json.loads(Path("run/ckpt-9.json").read_text())["state"]["hooks"]
    )
    assert dict(tf.train.list_variables("run/ckpt-9"))["hooks/0"] == [4, 3]


@BOTH
def test_every_method_is_called_in_the_same_order_with_the_same_logs(k, capsys):
    theirs, ours = [], []

    def recording(calls):
        def note(name):
            def method(self, *arguments, logs=None):
                logs = next((each for each in arguments if isinstance(each, dict)), logs) or {}
                number = [each for each in arguments if isinstance(each, int)]
                calls.append((name, *number, {key: round(float(x), 4) for key, x in logs.items()}))

            return method

        kinds = ("train", "test", "epoch", "train_batch", "test_batch")
        names = [f"on_{kind}_{end}" for kind in kinds for end in ("begin", "end")]
        return [type("Recorder", (k.callbacks.Callback,), {name: note(name) for name in names})()]

    with_callbacks(k, lambda: recording(theirs), 2, metrics=["accuracy"])(by_keras)
    with_callbacks(k, lambda: recording(ours), 2, metrics=["accuracy"])(by_us)
    assert ours == theirs
    assert "batch methods of Recorder, which slows" in capsys.readouterr().out


@BOTH
def test_a_callback_that_acts_on_each_batch_and_saves_its_own_state(k, capsys):
    class OneCycle(k.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.count = 0
            self.model.optimizer.learning_rate.assign(0.1)

        def on_epoch_begin(self, epoch, logs=None):
            self.began = epoch

        def on_train_batch_end(self, batch, logs=None):
            self.count += 1
            rate = self.model.optimizer.learning_rate
            rate.assign(rate * (0.9 if self.count > 3 + self.began else 1.1))
            self.model.stop_training = self.count == 8

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def callbacks():
        saver = k.callbacks.ModelCheckpoint("w.weights.h5", save_weights_only=True, save_freq=2)
        return [OneCycle(), saver, k.callbacks.TensorBoard("board", update_freq=2)]

    program = with_callbacks(k, callbacks, 5)
    crashes = (3, 7) if k is keras else (5,)
    assert_resumes(program, *crashes, unbroken=assert_as_in_keras(program))
    assert controller.Run("run").step == 8
    assert "warning:" not in capsys.readouterr().err


def test_a_users_callback_keeps_its_numbers_and_weights_unasked(capsys):
    made = []

    class Cooling(keras.callbacks.Callback):
        def __init__(self, losses):
            super().__init__()
            self.losses, self.count = losses, 0

        def on_train_begin(self, logs=None):
            self.first_rate = float(self.model.optimizer.learning_rate)

        def on_epoch_end(self, epoch, logs=None):
            self.count += 1
            self.losses["loss"].append(logs["loss"])
            self.model.optimizer.learning_rate.assign(self.first_rate / (1 + self.count))
            if epoch == 1:
                self.kept = self.model.get_weights()

        def on_train_end(self, logs=None):
            self.model.set_weights(list(map(np.add, self.kept, self.model.get_weights())))

    def callbacks():
        made.append(collections.defaultdict(list))
        return [Cooling(made[-1])]

    program = with_callbacks(keras, callbacks, 4)
    assert_resumes(program, 9, unbroken=assert_as_in_keras(program))
    assert made[-1]["loss"] == pytest.approx(made[0]["loss"], abs=1e-5)
    assert "warning:" not in capsys.readouterr().err


def test_a_callback_that_steers_by_what_is_not_saved_does_not_resume():
    class Mining(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.hardest = X[epoch] + getattr(self, "hardest", 0)
            self.model.stop_training = bool(self.hardest.sum() > 99)

    with_callbacks(keras, lambda: [Mining()], 2)(by_us)
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="the hardest of Mining, which steers"):
        with_callbacks(keras, lambda: [Mining()], 3)(by_us)


@BOTH
def test_freezing_in_a_callback_is_ignored_where_keras_ignores_it_and_else_refused(k):
    class Freezing(k.callbacks.Callback):
        def __init__(self, epoch, retraces=False):
            super().__init__()
            self.at, self.retraces = epoch, retraces

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == self.at:
                self.model.layers[0].trainable = False
                if self.retraces:
                    self.model.make_train_function(force=True)

    assert_as_in_keras(with_callbacks(k, lambda: [Freezing(1)], 2, activation="tanh"))
    for name, callback in {"early": Freezing(0), "retraced": Freezing(1, True)}.items():
        with pytest.raises(controller.ConfigError, match="a call of fit for each phase"):
            with_callbacks(k, [callback].copy, 2, activation="tanh")(
                functools.partial(by_us, model_dir=name)
            )


@BOTH
def test_terminate_on_nan_returns_where_a_run_would_fail(k):
    def explode(epoch, rate):
        return float("inf") if epoch == 2 else float(rate)

    def callbacks(*more):
        keep = k.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        return [k.callbacks.LearningRateScheduler(explode), keep, *more]

    model, history = with_callbacks(k, lambda: callbacks(k.callbacks.TerminateOnNaN()), 5)(by_us)
    assert history.epoch == [0, 1, 2]
    assert np.isnan(history.history["loss"]).tolist() == [False, False, True]
    assert np.isfinite(model.get_weights()[0]).all()
    with pytest.raises(controller.RunError, match="diverged"):
        with_callbacks(k, callbacks, 5)(by_us)


class Table(controller.Task):
    def __init__(self, k):
        self._k = k

    def build_model(self):
        model = network(self._k)
        return self._k.Model(model.inputs[0], model.outputs[0])  # Not compiled.

    def build_inputs(self, split, context):
        x, y = (X, Y) if context.training else HELD_OUT
        return tf.data.Dataset.from_tensor_slices((x.astype("float32"), y)).batch(8)

    def build_losses(self, labels, outputs):
        return keras.losses.sparse_categorical_crossentropy(labels, outputs)


@BOTH
def test_callbacks_among_an_experiments_hooks(k):
    def callbacks(name):
        return [
            k.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            k.callbacks.EarlyStopping(patience=4),
            k.callbacks.CSVLogger(f"{name}.csv"),
        ]

    def train(*crashes):
        hooks = [
            *callbacks("ours"),
            controller.CheckpointHook(every_steps=3),
            CrashAfter(at_steps=crashes),
        ]
        solver = controller.Solver(
            optimizer="sgd", learning_policy="constant", base_learning_rate=0.5
        )
        experiment = controller.Experiment(
            task=Table(k), train_steps="30 epochs", hooks=hooks, solver=solver, jit_compile=False
        )
        return controller.train(experiment, "run")

    reference = network(k, rate=0.5)
    by_keras(
        reference,
        X,
        Y,
        8,
        30,
        validation_data=HELD_OUT,
        shuffle=False,
        callbacks=callbacks("keras"),
    )
    with pytest.raises(Crash):
        train(7 if k is keras else 10)
    assert train().status == "stopped early"
    expected = pd.read_csv("keras.csv")
    assert expected.filter(regex="^l(r|earning_rate)$").iloc[:, 0].nunique() > 2
    pd.testing.assert_frame_equal(pd.read_csv("ours.csv"), expected, atol=1e-5)
