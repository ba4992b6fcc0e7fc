"""Which kernels a run gets, and that with them it matches Keras and resumes exactly."""

import functools

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.checkpoints.store import CheckpointStore
from controller.compat import functions_private, graphs
from controller.engine.kernels import choice, tuning
from controller.engine.kernels.choice import Kernels
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.training.python_loop import PythonLoop
from tests import fitting, toy
from tests.helpers import assert_close, assert_identical, tensors
from tests.trainers import assert_resumes_exactly, experiment_of, train


def pictures(count):
    draws = np.random.default_rng(count)
    return draws.normal(size=(count, 8, 8, 3)).astype("float32"), draws.integers(2, size=count)


def convolutions(library, width=4):
    """Has each kind of convolution that oneDNN runs, but for those in three dimensions."""
    layers = library.layers
    return library.Sequential(
        [
            library.Input((8, 8, 3)),
            layers.Conv2D(4, 3, padding="same", dilation_rate=2, use_bias=False),
            layers.BatchNormalization(),
            layers.DepthwiseConv2D(3, strides=2, depth_multiplier=2, activation="tanh"),
            layers.Conv2DTranspose(4, 2, strides=2, activation="tanh"),
            layers.Flatten(),
            layers.Dense(width, "tanh"),
            layers.Dense(2),
        ]
    )


@gin.configurable
class Convolutional(toy.Toy):
    def build_model(self):
        return convolutions(self.library)

    def build_inputs(self, split, context):
        arrays = pictures(self.sizes[context.training])
        if self.feed == "source":
            return controller.data.from_arrays(*arrays)
        return tf.data.Dataset.from_tensor_slices(arrays).shuffle(20).batch(context.batch_size)


@pytest.fixture
def heavy(monkeypatch):
    """Makes a test's small step count as one of real size."""
    monkeypatch.setattr(tuning, "_HEAVY_WORK", 0)


def kernels_of(run="run"):
    return TrainerRecord.of(CheckpointStore(run).newest_intact()).kernels


@pytest.mark.parametrize("library", toy.LIBRARIES.values())
def test_fit_follows_keras_and_gives_a_large_model_the_fast_kernels(library, heavy):
    found = []
    for fit in (library.Model.fit, functools.partial(controller.fit, model_dir="run")):
        library.utils.set_random_seed(0)
        model = convolutions(library, width=256)
        loss = library.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(library.optimizers.SGD(0.01, momentum=0.9), loss)
        options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
        history = fit(model, *pictures(20), validation_data=pictures(9), **options).history
        found.append(dict(enumerate(model.get_weights())) | history)
    assert_close(*found)
    assert kernels_of() == choice.quickest()


@pytest.mark.parametrize(("setting", "is_stock"), [("auto", True), (True, False)])
def test_fit_leaves_a_small_model_to_keras_unless_asked(setting, is_stock):
    model = convolutions(keras)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    controller.fit(model, *pictures(8), model_dir="run", verbose=0, fast_kernels=setting)
    assert (kernels_of() == Kernels.STOCK) == is_stock


def test_a_task_ends_where_it_would_with_the_stock_kernels():
    fast, stock = (train(Convolutional(), 10, fast_kernels=each) for each in ("auto", False))
    assert_close(fast.final, stock.final, tolerance=1e-4)
    assert fast.scores == pytest.approx(stock.scores, rel=1e-4)


@pytest.mark.parametrize("feed", ["source", "dataset"])
def test_a_heavy_step_resumes_exactly(launch, heavy, feed):
    bindings = ("Experiment.task = @Convolutional()", f"Convolutional.feed = {feed!r}")
    assert_resumes_exactly(launch, *bindings, "Solver.ema_decay = 0.9")


def test_a_heavy_step_is_called_from_python(heavy):
    trainer = experiment_of(Convolutional()).build_trainer("unwritten")
    trainer.prepare()
    assert isinstance(trainer._loop(is_frozen=False), PythonLoop)


@pytest.mark.parametrize("began_with", [True, False])
def test_a_run_keeps_the_kernels_that_it_began_with(launch, began_with):
    common = ("Experiment.task = @Convolutional()", "CheckpointHook.every_steps = 15")
    launch(*common, f"Experiment.fast_kernels = {began_with}", model_dir="straight")
    launch(*common, f"Experiment.fast_kernels = {began_with}", "Experiment.train_steps = 15")
    resumed = launch(*common, f"Experiment.fast_kernels = {not began_with}")
    assert "kernels, and keeps them" in resumed.out
    assert_identical(tensors(), tensors("straight"))


def test_a_finished_fit_is_known_again_although_it_kept_the_stock_kernels():
    def script(epochs, **settings):
        fitting.forget_this_process()
        keras.utils.set_random_seed(0)
        model = convolutions(keras, width=256)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        options = {"epochs": epochs, "model_dir": "run", "verbose": 0}
        return controller.fit(model, *pictures(8), **options, **settings).history

    script(epochs=1, fast_kernels=False)
    extended = script(epochs=2)
    assert script(epochs=2) == extended
    assert kernels_of() == Kernels.STOCK


def test_a_resumed_run_is_scored_with_the_kernels_that_it_began_with(launch, monkeypatch):
    def tuned(function, kernels, **options):
        used.add(kernels)
        return function

    used = set()
    launch("Experiment.fast_kernels = False", "Experiment.train_steps = 15")
    monkeypatch.setattr(tuning, "tuned", tuned)
    launch("Experiment.fast_kernels = True")
    assert used == {Kernels.STOCK}


def test_a_resumed_run_warns_if_tensorflows_onednn_was_switched(launch, monkeypatch):
    was_on = functions_private.is_onednn_on()
    launch("Experiment.train_steps = 15")
    monkeypatch.setattr(functions_private, "is_onednn_on", lambda: not was_on)
    resumed = launch()
    assert f"set TF_ENABLE_ONEDNN_OPTS={was_on:d}" in resumed.out + resumed.err


def test_the_users_word_against_onednn_is_heard(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert choice.quickest() is Kernels.FUSED


def test_a_bad_setting_is_refused(launch):
    assert "Experiment.fast_kernels" in launch("Experiment.fast_kernels = 'yes'", expect=2).err


def test_a_stock_step_is_traced_once_though_it_makes_slots_and_metrics():
    class Counted(keras.layers.Dense):
        def call(self, inputs, training=False):
            calls.append(training)
            return super().call(inputs)

    calls = []
    model = keras.Sequential([keras.Input((4,)), Counted(2)])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    calls.clear()
    data = toy.examples(20, seed=0)
    controller.fit(model, *data, epochs=2, validation_data=data, model_dir="run", verbose=0)
    assert calls == [True, False, False]  # For training, for the probe, and for evaluation.


def test_the_work_of_a_convolution_counts_its_gradients():
    def step(images, kernel):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            outputs = tf.nn.conv2d(images, kernel, 2, "SAME")
        return tape.gradient(outputs, [images, kernel])

    specs = tf.TensorSpec([None, 8, 8, 3]), tf.TensorSpec([3, 3, 3, 5])
    traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    assert graphs.multiplications_in(traced, batch_size=2) == (3 * (2 * 4 * 4) * (3 * 3 * 3 * 5), 0)
