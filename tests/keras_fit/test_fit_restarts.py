"""A script with `controller.fit` is run again: after a crash or a kill, finished, or changed."""

import contextlib
import functools
import random
import shutil
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from tests import forked
from tests.fitting import (
    Crash,
    CrashAfter,
    assert_as_in_keras,
    assert_resumes,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    loss_of,
    network,
    outcome,
)
from tests.helpers import contents, wait_until
from tests.keras_fit.test_fit import BOTH, HELD_OUT, X, Y, batches, sequence

pytestmark = pytest.mark.launches


def drawing():
    while True:
        chosen = np.random.permutation(len(X))[:8]
        yield X[chosen], Y[chosen]


DATA = {
    "arrays": lambda k: {"x": X, "y": Y, "batch_size": 8, "validation_data": HELD_OUT},
    "pipeline": lambda k: {"x": batches().unbatch().shuffle(9).batch(8).prefetch(2)},
    "py_dataset": lambda k: {"x": sequence(k)},
    "generator": lambda k: {"x": drawing(), "steps_per_epoch": 3, "validation_data": HELD_OUT},
}


@pytest.mark.parametrize(
    ("name", "k", "crashes"),
    [
        # The first call ends at step 6, and the second has saved nothing by step 7.
        ("arrays", tf_keras, (5, 7, 11)),
        ("pipeline", keras, (5, 11)),
        ("py_dataset", keras, (11,)),
        ("generator", keras, (11,)),
    ],
    ids=list(DATA),
)
def test_two_shuffled_calls_with_dropout_end_on_the_unbroken_bits(name, k, crashes, capsys):
    def program(fit):
        tf_keras.backend.experimental.disable_tf_random_generator()  # As a script has it.
        model = network(k, dropout=0.3)
        data = DATA[name](k)
        fit(model, **data, epochs=2)
        return model, fit(model, **data, epochs=4, initial_epoch=2)

    assert assert_resumes(program, *crashes)[2] == [2, 3]
    assert "warning" not in capsys.readouterr().err


@BOTH
def test_two_phases_of_fine_tuning(k):
    def program(fit):
        model = network(k, activation="tanh")
        model.layers[0].trainable = False
        model.compile(k.optimizers.SGD(0.5, 0.9), model.loss)
        stop = k.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        options = {"epochs": 6, "validation_data": HELD_OUT, "shuffle": False}
        first = fit(model, X, Y, 8, callbacks=[stop], **options)
        assert stop.stopped_epoch == first.epoch[-1] < 5
        model.layers[0].trainable = True
        model.compile(k.optimizers.SGD(0.01, 0.5), model.loss, metrics=["accuracy"])
        return model, fit(model, X, Y, 5, initial_epoch=len(first.epoch), **options)

    unbroken = assert_as_in_keras(program)
    last = controller.Run("run").step
    just_after_the_first = last - 5 * len(unbroken[2]) + 1
    crashes = (3, just_after_the_first) if k is keras else (last - 2,)
    assert_resumes(program, *crashes, unbroken=unbroken)


def three_epochs(fit, epochs=3, activation="tanh"):
    model = network(activation=activation)
    return model, fit(model, X, Y, 8, epochs, validation_data=HELD_OUT)


@pytest.fixture(scope="module")
def first_launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    return folder, outcome(three_epochs, functools.partial(by_us, model_dir=folder))


@pytest.fixture
def finished(first_launch):
    """Puts a copy of the run of `three_epochs` in run/, and returns its outcome."""
    folder, result = first_launch
    shutil.copytree(folder, "run")
    return result


def test_a_finished_run_is_loaded_and_left_as_it_is(finished, launch, capsys):
    before = contents()
    assert_same(outcome(three_epochs, functools.partial(by_us, verbose=0)), finished)
    assert "already finished, after 3 epochs" in capsys.readouterr().out
    assert contents() == before
    assert "Complete at step 9 of 9" in launch(mode="status", gin_file=None).out


def test_more_epochs_give_the_run_that_was_planned_that_long(finished):
    longer = functools.partial(three_epochs, epochs=5)
    assert_same(outcome(longer, by_us), outcome(longer, functools.partial(by_us, model_dir="b")))
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="epochs was 5, and is 4"):
        three_epochs(by_us, 4)


def test_another_script_goes_on_with_an_optimizer_of_its_own():
    def program(fit, is_one_process):
        model = network()
        fit(model, X, Y, 8, 2, shuffle=False)
        if not is_one_process:
            forget_this_process()
            model = network()
        model.compile(keras.optimizers.RMSprop(0.01), model.loss)
        return model, fit(model, X, Y, 8, 4, initial_epoch=2, shuffle=False)

    expected = outcome(functools.partial(program, is_one_process=True), by_keras)
    assert_same(outcome(functools.partial(program, is_one_process=False), by_us), expected, 1e-5)


def test_another_batch_size_begins_the_epoch_again(capsys):
    with pytest.raises(Crash):
        by_us(
            network(),
            X,
            Y,
            8,
            3,
            hooks=[controller.CheckpointHook(every_steps=4), CrashAfter(at_steps=[5])],
        )
    forget_this_process()
    assert by_us(network(), X, Y, 11, 3).epoch == [0, 1, 2]
    assert "An epoch had 3 steps, and now has 2. Epoch 2 begins here" in capsys.readouterr().err
    assert controller.Run("run").history().index.tolist() == [3, 6, 8]


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_run_of_another_model_is_refused_and_both_are_left_alone(is_finished, finished):
    if not is_finished:
        shutil.rmtree("run/fits")
    before = contents()
    shallower = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    shallower.compile("sgd", "sparse_categorical_crossentropy")
    for model in (network(activation="relu"), shallower):
        weights = model.get_weights()
        forget_this_process()
        with pytest.raises(controller.ConfigError, match="another model_dir"):
            by_us(model, X, Y, 8, 3, validation_data=HELD_OUT)
        np.testing.assert_equal(model.get_weights(), weights)
    assert contents() == before


def test_the_run_of_a_task_is_refused(trained):
    trained()
    with pytest.raises(controller.ConfigError, match="a run that fit did not make"):
        three_epochs(by_us)


def test_the_best_checkpoint_is_kept_and_can_be_loaded():
    model = network(rate=0.3)
    keep = controller.CheckpointHook(max_to_keep=1)
    history = by_us(model, X, Y, 8, 6, validation_data=HELD_OUT, hooks=[keep])
    best = int(np.argmin(history.history["val_loss"]))
    assert history.run.checkpoints == [3 * best + 3, 18]
    found = loss_of(history.run.load_model("best"), *HELD_OUT)
    assert found == pytest.approx(history.history["val_loss"][best], abs=1e-6)


def test_the_script_does_not_go_on_when_time_is_up():
    with pytest.raises(SystemExit) as stop:
        by_us(network(), X, Y, 1, 10_000, max_run_secs=0.01)
    assert stop.value.code == 75 and controller.Run("run").status == "interrupted"


def test_moving_averages_are_what_the_model_is_left_with():
    model, solver = network(rate=0.2), controller.Solver(ema_decay=0.9)
    history = by_us(model, X, Y, 8, 3, validation_data=HELD_OUT, solver=solver)
    found = loss_of(model, *HELD_OUT)
    assert found == pytest.approx(history.history["val_loss"][-1], abs=1e-6)
    plain = by_us(network(rate=0.2), X, Y, 8, 3, validation_data=HELD_OUT, model_dir="b")
    assert found != pytest.approx(plain.history["val_loss"][-1], abs=1e-4)


@BOTH
def test_a_keras_task_trains_on_replicas(k):
    def make_model():
        return network(k, metrics=["accuracy"])

    devices = ["/cpu:0", "/cpu:1"]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    task = controller.KerasTask(make_model, (X, Y), HELD_OUT, shuffle=False)
    hooks = [history := k.callbacks.History()]
    settings = {"task": task, "train_steps": "2 epochs", "batch_size": 8, "hooks": hooks}
    controller.train(controller.Experiment(strategy, **settings), "run")
    expected = by_keras(make_model(), X, Y, 8, 2, validation_data=HELD_OUT, shuffle=False).history
    for name, values in expected.items():
        assert history.history[name] == pytest.approx(values, abs=1e-5), name


SCRIPT = """
import sys, time, keras, numpy as np, controller
from tests.fitting import network, table
model = network(dropout=0.2, optimizer=keras.optimizers.Adam(0.02))
name = sys.argv[1]
callbacks = [
    keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.7),
    keras.callbacks.EarlyStopping(patience=100, restore_best_weights=True),
    keras.callbacks.CSVLogger(name + ".csv"),
    keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: time.sleep(0.02)),
]
controller.fit(model, *table(400), 4, 40, 1, callbacks, 0.2, model_dir=name)
np.savez(name, *model.get_weights())
"""


def test_a_script_that_is_killed_at_random_ends_on_the_unbroken_bits():
    Path("script.py").write_text(SCRIPT)
    draws = random.Random(0)
    assert forked.Launch(["unbroken"], script="script.py").wait(240) == 0
    for number in (signal.SIGTERM, signal.SIGKILL):
        process = forked.Launch(["broken"], script="script.py")
        wait_until(lambda process=process: process.output().count("Epoch ") > 2 or process.poll())
        time.sleep(draws.uniform(0, 0.1))
        process.send_signal(number)
        assert process.wait(60) == (143 if number == signal.SIGTERM else -9), process.output()
    assert forked.Launch(["broken"], script="script.py").wait(240) == 0
    np.testing.assert_equal(dict(np.load("broken.npz")), dict(np.load("unbroken.npz")))
    assert Path("broken.csv").read_bytes() == Path("unbroken.csv").read_bytes()


def test_a_model_that_is_loaded_between_two_calls_keeps_its_weights():
    def program(fit):
        best = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
        options = {"validation_data": HELD_OUT, "shuffle": False}
        first = fit(network(rate=0.3), X, Y, 8, 4, callbacks=[best], **options)
        assert np.argmin(first.history["val_loss"]) < 3
        model = keras.models.load_model("best.keras")
        model.compile(keras.optimizers.SGD(1e-3), model.loss)
        return model, fit(model, X, Y, 8, 5, initial_epoch=4, **options)

    assert_as_in_keras(program)


def test_a_cell_that_is_interrupted_and_run_again_with_the_same_objects():
    def program(fit, interrupted_in):
        def interrupt(epoch, logs):
            if epoch in interrupted_in:
                interrupted_in.remove(epoch)
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.2)

        model, data = network(), DATA["pipeline"](keras)["x"]
        halve = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9)
        callbacks = [halve, keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        for _ in range(1 + len(interrupted_in)):
            with contextlib.suppress(KeyboardInterrupt):
                fit(model, data, epochs=4, callbacks=callbacks)
                history = fit(model, data, epochs=7, callbacks=callbacks)
        return model, history

    expected = outcome(lambda fit: program(fit, []), functools.partial(by_us, model_dir="a"))
    assert_same(outcome(lambda fit: program(fit, [2, 5]), by_us), expected)


@BOTH
def test_the_scripts_random_draws_go_on_as_after_model_fit(k):
    class Late(k.Model):
        def build(self, shape):
            self.dense = k.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    def program(fit):
        k.utils.set_random_seed(0)
        for number in range(2):
            (model := Late()).compile("sgd", "mse")
            train = fit if fit is by_keras else functools.partial(fit, model_dir=f"run{number}")
            history = train(model, X, X[:, :1], shuffle=False)
        return model, history

    assert_as_in_keras(program)


def test_what_callbacks_draw_and_assign_and_shuffled_validation_resume_exactly(capsys):
    def program(fit):
        beta = tf.Variable(1.0, trainable=False)
        model = network(loss=lambda y, p: beta * keras.losses.sparse_categorical_crossentropy(y, p))
        callback = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: beta.assign(beta / 2),
            on_epoch_end=lambda *_: model.optimizer.learning_rate.assign(np.random.uniform(0, 0.1)),
        )
        held_out = batches().unbatch().shuffle(22).batch(4)
        options = {"validation_data": held_out, "validation_steps": 2, "callbacks": [callback]}
        return model, fit(model, X, Y, 8, 4, **options)

    assert_resumes(program, 5, 7)
    assert "warning" not in capsys.readouterr().err


def test_each_call_gives_a_py_dataset_other_draws():
    draws = []

    class Drawing(type(sequence(keras))):
        def on_epoch_end(self):
            draws.append(np.random.rand())

    model, data = network(), Drawing()
    for epoch in range(2):
        by_us(model, data, epochs=epoch + 1, initial_epoch=epoch)
    assert len(set(draws)) == len(draws) == 4  # Keras 3 also calls it as each call begins.


def test_an_iterator_that_is_a_sequence_too_is_taken_as_one():
    def program(fit):
        keras.utils.set_random_seed(0)
        layers = tf_keras.layers.Flatten(), tf_keras.layers.Dense(1, kernel_initializer="ones")
        (model := tf_keras.Sequential(layers)).compile("sgd", "mse")
        images = tf_keras.preprocessing.image.ImageDataGenerator()
        flow = images.flow(X.reshape(-1, 2, 2, 1), X[:, :1], 8, shuffle=False)
        return model, fit(model, flow, epochs=2, shuffle=False)

    assert_as_in_keras(program)


def test_what_validation_draws_from_keras_global_seed_is_as_in_keras_and_resumes():
    def program(fit):
        keras.utils.set_random_seed(0)
        noise = keras.layers.Lambda(lambda x: x + keras.random.normal(tf.shape(x)), (4,))
        model = keras.Sequential([keras.Input((4,)), noise, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, fit(model, X, X[:, :1], 8, 3, validation_split=0.2, shuffle=False)

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))


def test_a_model_made_in_the_scope_of_one_replica():
    def program(fit):
        with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
            model = network(tf_keras)
        return model, fit(model, X, Y, 8, 2, validation_data=HELD_OUT, shuffle=False)

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))


def test_a_look_at_the_first_batch_does_not_cut_a_cache_short():
    def slowly(x, y):
        return tf.ensure_shape(
            tf.numpy_function(lambda x: time.sleep(0.02) or x, [x], x.dtype), x.shape
        ), y

    def cached():
        rows = batches().unbatch().batch(2).apply(tf.data.experimental.assert_cardinality(11))
        return rows.map(slowly).prefetch(1).cache().prefetch(10)

    training, validation = cached(), cached()
    history = by_us(model := network(), training, validation_data=validation)
    assert len(list(training)) == len(list(validation)) == 11
    assert history.history["val_loss"][0] == pytest.approx(loss_of(model, X, Y), abs=1e-5)
