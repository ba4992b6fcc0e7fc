"""Runs with every random pipeline and step of the table end on the unbroken run's bits.

One run has many entries side by side, since a single wrong draw would show in its weights.
"""

import os
import signal
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.data.pipelines import Stream
from controller.data.sampling import Sampler
from controller.exact import step_draws
from tests import forked, toy
from tests.fitting import forget_this_process
from tests.helpers import assert_identical, history, tensors
from tests.random_programs import DRAWS, IMAGES, LABELS, PIPELINES
from tests.trainers import assert_resumes_exactly

pytestmark = pytest.mark.launches

# One such pipeline keeps the position of all beside it from being saved.
READ_AGAIN = [
    "a_generator_that_draws",
    "a_generator_that_makes_generators_and_keeps_them",
    "a_generator_that_shuffles_in_place",
    "a_generator_with_generators_of_its_own",
    "classes_that_are_repeated_and_sampled_in_a_function",
    "ragged_batches_on_a_device",
    "sets_that_are_sampled_until_both_end",
]
WITH_POSITIONS = [name for name in PIPELINES if name not in READ_AGAIN]


def side_by_side(names):
    def joined(*batches):
        means = [tf.reduce_mean(images, axis=(1, 2)) for images, _ in batches]
        return tf.ensure_shape(tf.concat(means, axis=1), [None, 3 * len(names)]), batches[0][1] / 9

    return tf.data.Dataset.zip(*(PIPELINES[name]() for name in names)).map(joined)


def with_draws(x):
    return sum(draw(x) for draw in DRAWS.values()) / len(DRAWS)


def train_by_fit(model_dir, signals):
    """A script with no seed, but for the initial weights. `signals` are by step."""

    class Signal(controller.Hook):
        def __call__(self, state):
            os.kill(os.getpid(), signals[state.step])

    forget_this_process()
    tf.random.set_seed(None)
    layers = [keras.layers.Dense(units, kernel_initializer="ones") for units in (2, 1)]
    noise = keras.layers.Lambda(with_draws, output_shape=(2,))
    model = keras.Sequential([keras.Input((3 * len(READ_AGAIN),)), layers[0], noise, layers[1]])
    model.compile(keras.optimizers.SGD(0.001), "mse")
    validation = side_by_side(READ_AGAIN[:1] * len(READ_AGAIN))
    hooks = [Signal(at_steps=list(signals))]
    options = {"epochs": 4, "validation_data": validation, "hooks": hooks, "seed": 3}
    controller.fit(model, side_by_side(READ_AGAIN), model_dir=model_dir, **options)


def test_fit_on_generators_after_two_stops_and_a_kill(capsys):
    train_by_fit("straight", {})
    for step in (4, 6):
        with pytest.raises(SystemExit):
            train_by_fit("run", {step: signal.SIGTERM})
    Path("script.py").write_text(f"import {__name__} as test\ntest.train_by_fit('run', {{11: 9}})")
    assert forked.Launch([], script="script.py").wait(240) == -signal.SIGKILL
    train_by_fit("run", {})
    assert "warning:" not in capsys.readouterr().err
    assert_identical(tensors(), tensors("straight"))
    assert history("validation") == history("validation", "straight")


@gin.configurable
class OnRandomPipelines(controller.Task):
    eval_splits = ()

    def build_inputs(self, split, context):
        return side_by_side(WITH_POSITIONS)

    def build_model(self):
        return keras.Sequential([keras.layers.Dense(1)])

    def build_losses(self, labels, outputs):
        return tf.square(with_draws(outputs)[:, 0] - labels)


def test_a_task_on_pipelines_after_two_stops_and_a_kill(launch, spawn):
    settings = [
        f"import {__name__}",
        "Experiment.task = @OnRandomPipelines()",
        "Experiment.train_steps = 12",
    ]
    settings += ["Experiment.batch_size = 4", "CheckpointHook.every_steps = 3"]
    straight = launch(*settings, model_dir="straight")
    assert not straight.err and "cannot be saved" not in straight.out
    launch(*settings, *toy.stop_at(4), expect=143)
    launch(*settings, *toy.stop_at(6), expect=143)
    assert spawn(*settings, *toy.stop_at(11, signal.SIGKILL.value)).wait(240) == -signal.SIGKILL
    launch(*settings)
    assert_identical(tensors(), tensors("straight"))


@gin.configurable
class MappedSource(toy.Toy):
    """Its map ignores the seed that it is given."""

    def build_inputs(self, split, context):
        def augment(features, label, seed):
            shift = tf.numpy_function(lambda: np.float32(np.random.rand()), [], tf.float32)
            return features + tf.random.normal([4]) + tf.reshape(shift, []), label

        return super().build_inputs(split, context).map(augment)

    def build_losses(self, labels, outputs):
        return super().build_losses(labels, outputs + tf.random.normal(tf.shape(outputs)))


@pytest.mark.parametrize(
    "settings",
    [
        ("Experiment.num_virtual_cpus = 2", "Solver.accumulation_steps = 2"),
        ("Experiment.jit_compile = True", "Toy.library = 'tf_keras'"),
    ],
)
def test_a_sources_map_and_a_step_that_draw_resume_exactly(launch, settings):
    results = assert_resumes_exactly(
        launch, *toy.BARE, "Experiment.task = @MappedSource()", *settings
    )
    assert not any(result.err for result in results)
    assert history("validation") == history("validation", "straight")


def test_a_sources_map_has_other_draws_for_each_example_and_epoch():
    source = controller.data.from_arrays(IMAGES * 0, LABELS)
    noisy = source.map(lambda image, label, seed: (image + tf.random.uniform([]), label))
    stream = Stream(noisy, Sampler().order(noisy), batch_size=12, seed=0)
    assert np.unique(stream.read(0, 2)[0]).size == 24


@pytest.mark.parametrize("name", DRAWS)
def test_a_step_has_other_draws_on_each_replica_and_in_each_step(name):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        generator = tf.random.Generator.from_seed(1)

    def on_replica():
        with step_draws.drawing_from(generator):
            return DRAWS[name](tf.reshape(tf.range(1.0, 7.0), [3, 2]))

    step = tf.function(lambda: strategy.run(on_replica).values, autograph=False)
    found = np.concatenate([step(), step()])
    assert len(np.unique(found, axis=0)) == 4
    generator.reset_from_seed(1)
    np.testing.assert_array_equal(step(), found[:2])


def test_a_tf_function_draws_from_the_generator_of_the_step_that_calls_it():
    sample = tf.function(lambda: tf.random.normal([]), autograph=False)
    sample()

    def step(generator):
        with step_draws.drawing_from(generator):
            return sample()

    training, evaluation = (tf.random.Generator.from_seed(1) for _ in range(2))
    traced = tf.function(step, autograph=False)
    assert traced(training) == traced(evaluation)
    sample()
    np.testing.assert_array_equal(training.state, evaluation.state)


def test_two_ops_of_a_step_with_one_seed_draw_alike():
    generator = tf.random.Generator.from_seed(1)

    @tf.function(autograph=False)
    def step():
        with step_draws.drawing_from(generator):
            return [tf.random.uniform([], seed=seed) for seed in (5, 5, 6)]

    first, second, third = step()
    assert first == second != third and step()[0] != first


def test_a_saved_model_in_a_step_draws_from_its_generator_and_keeps_its_gradients():
    module = tf.Module()
    module.weight = tf.Variable(2.0)
    scale = tf.function(lambda x: x * module.weight, autograph=False)
    module.apply = tf.function(
        lambda x: {"y": scale(x) * tf.random.normal([])}, [tf.TensorSpec([])], autograph=False
    )
    tf.saved_model.save(module, "saved")
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        loaded = tf.saved_model.load("saved")
        generator = tf.random.Generator.from_seed(1)

    def on_replica():
        with step_draws.drawing_from(generator), tf.GradientTape() as tape:
            output = loaded.apply(tf.constant(3.0))["y"]
        return tf.stack([output, tape.gradient(output, loaded.weight)])

    step = tf.function(lambda: strategy.run(on_replica).values, autograph=False)
    found = np.concatenate([step(), step()])
    assert np.unique(found).size == 8
    np.testing.assert_allclose(found[:, 0], 2 * found[:, 1], rtol=1e-6)
    generator.reset_from_seed(1)
    np.testing.assert_array_equal(step(), found[:2])


def unseeded_noise(held):
    return (
        np.float32(held.random() + np.random.default_rng().random()) + tf.random.normal([]).numpy()
    )


class NoisyBatches(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.held = np.random.default_rng()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return IMAGES[:4, 0, 0] + unseeded_noise(self.held), LABELS[self.order[:4]]

    order = np.arange(12)

    def on_epoch_end(self):
        self.order = self.held.permutation(12)


def noisy_batches(held):
    while True:
        yield IMAGES[:4, 0, 0] + unseeded_noise(held), LABELS[:4]


@pytest.mark.parametrize(
    "make", [lambda: NoisyBatches(workers=2), lambda: noisy_batches(np.random.RandomState())]
)
def test_fit_on_python_data_with_generators_of_its_own_after_two_stops(make, capsys):
    def train(model_dir, *stops):
        class Stop(controller.Hook):
            def __call__(self, state):
                os.kill(os.getpid(), signal.SIGTERM)

        forget_this_process()
        model = keras.Sequential(
            [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile("sgd", "mse")
        hooks = [Stop(at_steps=list(stops))]
        controller.fit(
            model, make(), epochs=3, steps_per_epoch=3, hooks=hooks, model_dir=model_dir, seed=3
        )

    train("straight")
    for step in (4, 6):
        with pytest.raises(SystemExit):
            train("run", step)
    train("run")
    assert "warning:" not in capsys.readouterr().err
    assert_identical(tensors(), tensors("straight"))
