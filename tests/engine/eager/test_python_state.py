"""What an eager step keeps in Python is undone after a trial, and saved or else warned of."""

import functools
import json
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.engine.eager import generator_states
from controller.exact import python_draws
from tests import fitting, toy
from tests.fitting import by_us, network, table

X, Y = table()
OPTIONS = {"batch_size": 8, "epochs": 2, "shuffle": False, "validation_data": table(10, seed=1)}
crossentropy = keras.losses.sparse_categorical_crossentropy
calls = 0
late = None


def assert_exact(program, crash=5):
    """Checks an unbroken run against Keras's, and then a rerun and a resumed run against that."""
    unbroken = fitting.assert_as_in_keras(program)
    fitting.forget_this_process()
    fitting.assert_same(fitting.outcome(program, by_us), unbroken)
    fitting.forget_this_process()
    fitting.assert_resumes(program, crash, unbroken=unbroken)


def test_numbers_are_kept_wherever_a_loss_has_them(capsys):
    def program(fit):
        global calls
        calls = 0
        in_closure = np.float32(1)
        in_dict = {"calls": 0}

        class Warming(keras.losses.Loss):
            count = 0
            mean = None

            def call(self, labels, outputs):
                global calls
                nonlocal in_closure
                self.count += 1
                calls += 1
                in_closure *= np.float32(0.9)
                in_dict["calls"] += 1
                losses = crossentropy(labels, outputs)
                mean = tf.stop_gradient(tf.reduce_mean(losses))
                self.mean = mean if self.mean is None else (self.mean + mean) / 2
                return (
                    losses * in_closure / self.mean * (self.count + calls) / (in_dict["calls"] + 9)
                )

        model = network(loss=Warming(), run_eagerly=True)
        return model, fit(model, X, Y, **OPTIONS)

    assert_exact(program)
    assert "no checkpoint holds" not in capsys.readouterr().err


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_number_that_a_callback_changes_is_kept_and_is_no_edit(k):
    class Weighted(k.Sequential):
        def call(self, features, training=None, mask=None):
            return super().call(features * self.scale)

    class Raising(k.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.scale *= 1.5

        def on_epoch_end(self, epoch, logs=None):
            self.model.scale += 0.1

    def program(fit, scale=1.0):
        plain = network(k)
        model = Weighted([k.Input((4,)), *plain.layers])
        model.scale = scale
        model.compile(plain.optimizer, plain.loss, run_eagerly=True)
        fit(model, X, Y, callbacks=[Raising()], **OPTIONS | {"epochs": 1})
        return model, fit(model, X, Y, callbacks=[Raising()], **OPTIONS)

    assert_exact(program)
    fitting.forget_this_process()
    with pytest.raises(controller.ConfigError, match=r"changed|not the one"):
        program(by_us, scale=2.0)


def test_a_global_variable_that_only_later_steps_use_is_kept():
    def loss(labels, outputs):
        global calls
        calls += 1
        if calls > 1:
            late.assign_add(0.5)
            return crossentropy(labels, outputs) * late
        return crossentropy(labels, outputs)

    def program(fit):
        global calls, late
        calls = 0
        late = tf.Variable(1.0)
        model = network(loss=loss, run_eagerly=True)
        return model, fit(model, X, Y, **OPTIONS)

    assert_exact(program)


def test_lists_and_generators_are_as_in_keras_and_lists_that_are_read_are_warned_of(capsys):
    def program(fit):
        recent = []
        sizes = []
        draws = np.random.default_rng(0)

        def loss(labels, outputs):
            recent.append(draws.uniform())
            return crossentropy(labels, outputs) * np.mean(recent)

        def recording(labels, outputs):
            sizes.append(len(labels))
            return 0.0

        model = network(loss=loss, metrics=[recording], run_eagerly=True)
        history = fit(model, X, Y, **OPTIONS)
        assert sizes == [8, 8, 6, 8, 2] * 2
        return model, history

    fitting.assert_as_in_keras(program)
    (warning,) = [
        line for line in capsys.readouterr().err.splitlines() if "no checkpoint holds" in line
    ]
    assert "draws" not in warning and "recent" in warning and "sizes" not in warning


def test_generators_are_kept_also_if_the_first_step_makes_them(capsys):
    def program(fit):
        modern = np.random.default_rng(0)
        in_dict = {"legacy": np.random.RandomState(1)}

        class Noisy(keras.losses.Loss):
            late = None

            def call(self, labels, outputs):
                self.late = self.late or random.Random(2)
                scale = modern.random() + in_dict["legacy"].normal() + self.late.gauss()
                return crossentropy(labels, outputs) * scale

        model = network(loss=Noisy(), run_eagerly=True)
        return model, fit(model, X, Y, **OPTIONS)

    assert_exact(program)
    assert "no checkpoint holds" not in capsys.readouterr().err


def test_a_generator_that_the_data_uses_up_is_not_saved():
    shared = np.random.default_rng(0)
    assert generator_states.is_saved(shared)
    python_draws.Code(lambda: shared.random(), keeps_seeds=True)
    assert not generator_states.is_saved(shared)


def test_a_run_scores_predicts_and_exports_with_a_checkpoints_counters():
    class Fading(keras.layers.Layer):
        steps = 0

        def call(self, features, training=False):
            if training:
                self.steps += 1
            return features * (1 + self.steps / 5)

    def trained(epochs, fit):
        plain = network()
        model = keras.Sequential([keras.Input((4,)), Fading(), *plain.layers])
        model.compile(plain.optimizer, plain.loss, run_eagerly=True)
        return model, fit(model, X, Y, **OPTIONS | {"epochs": epochs})

    model, history = trained(2, by_us)
    run = history.run
    x, _ = OPTIONS["validation_data"]
    after_one_epoch, _ = trained(1, fitting.by_keras)
    for checkpoint, expected in ((3, after_one_epoch(x)), (None, model(x))):
        assert_close = functools.partial(np.testing.assert_allclose, desired=expected, atol=1e-5)
        assert_close(run.predict(x, checkpoint))
        lines = Path(run.predict("validation", checkpoint)).read_text().splitlines()
        assert_close([json.loads(line)["outputs"] for line in lines])
        exported = tf.saved_model.load(run.export(checkpoint))
        assert_close(exported.serve(x.astype("float32")))
        assert model.layers[0].steps == 6
    assert run.evaluate(3)["validation/loss"] == pytest.approx(history.history["val_loss"][0])


class Warming(toy.Toy):
    calls = 0

    def __init__(self):
        super().__init__()
        self.draws = np.random.default_rng(0)

    def build_losses(self, labels, outputs):
        self.calls += 1
        return super().build_losses(labels, outputs) * self.calls * self.draws.random()


def test_evaluating_a_task_leaves_its_counters_and_generators_alone():
    def weights(directory, every_steps):
        hooks = [controller.EvalHook(every_steps=every_steps)]
        task = Warming()
        experiment = controller.Experiment(
            task=task, train_steps=4, batch_size=8, hooks=hooks, eager=True
        )
        return controller.train(experiment, directory).load_model("latest").get_weights()

    for often, seldom in zip(weights("often", 1), weights("seldom", 4), strict=True):
        np.testing.assert_array_equal(often, seldom)
