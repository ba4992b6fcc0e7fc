"""A variable that begins to train late is updated as a new Keras optimizer would update it."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from tests import trainers
from tests.helpers import tensors

pytestmark = pytest.mark.launches

RATE, THAW, STEPS = 0.01, 40, 43
SLOPE = np.array([[1.0], [-3.0]], "float32")
OPTIMIZERS = {
    "keras-adam": (keras, "adam", keras.optimizers.Adam),
    "tf_keras-adam": (tf_keras, "adam", tf_keras.optimizers.legacy.Adam),
    **{
        f"{kind.__module__}": (library, lambda learning_rate, kind=kind: kind(RATE), kind)
        for library, module, names in (
            (keras, keras.optimizers, ("Adamax", "Nadam", "Lamb")),
            (tf_keras, tf_keras.optimizers, ("Adam", "Nadam")),
            (tf_keras, tf_keras.optimizers.legacy, ("Adamax", "Nadam")),
        )
        for kind in (getattr(module, name) for name in names)
    },
}


class Linear(controller.Task):
    """The loss is linear in each kernel, so the gradient of the first is always SLOPE."""

    eval_splits = ()

    def __init__(self, library, is_trainable=True):
        self._library, self._is_trainable = library, is_trainable

    def build_model(self):
        k, options = self._library, {"use_bias": False, "kernel_initializer": "ones"}
        inputs = k.Input((2,))
        late = k.layers.Dense(1, name="late", trainable=self._is_trainable, **options)
        return k.Model(inputs, k.layers.Add()([late(inputs), k.layers.Dense(1, **options)(inputs)]))

    def build_inputs(self, split, context):
        return controller.data.from_arrays(np.tile(SLOPE.T, (4, 1)), np.zeros(4))

    def build_losses(self, labels, outputs):
        return outputs


def late_kernel(model):
    return model.get_layer("late").get_weights()[0]


def launch(task, steps, **solver):
    return controller.train(trainers.experiment_of(task, steps, solver, batch_size=4), "run")


def thawed(library, strategy="auto", **solver):
    """Returns the late kernel, a few steps after `unfreeze_at`."""
    solver |= {"freeze": ["late"], "unfreeze_at": THAW}
    return late_kernel(trainers.train(Linear(library), STEPS, solver, strategy=strategy).model)


@functools.cache
def by_a_new_optimizer(library, kind, count=STEPS - THAW):
    variable = keras.Variable if library is keras else tf.Variable
    kernel, optimizer = variable(np.ones((2, 1), "float32")), kind(learning_rate=RATE)

    @tf.function
    def step():
        optimizer.apply_gradients([(tf.constant(SLOPE), kernel)])

    for _ in range(count):
        step()
    return kernel.numpy()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_variable_that_unfreeze_at_thaws(name):
    library, choice, kind = OPTIMIZERS[name]
    found = thawed(library, optimizer=choice)
    if kind is tf_keras.optimizers.Nadam:  # By itself it gives infinity once it is traced twice.
        library, kind = keras, keras.optimizers.Nadam
    np.testing.assert_allclose(found, by_a_new_optimizer(library, kind), atol=1e-5)


@pytest.mark.parametrize(("library", "frozen_by"), [(keras, "the Task"), (tf_keras, "the Solver")])
def test_a_variable_that_thaws_between_launches(library, frozen_by):
    is_by_solver = frozen_by == "the Solver"
    launch(Linear(library, is_trainable=is_by_solver), THAW, freeze=["late"] * is_by_solver)
    launch(Linear(library), THAW + 1)
    for _ in range(2):  # The second finds it finished and unchanged.
        run = launch(Linear(library), STEPS)
    found = late_kernel(run.load_model())
    np.testing.assert_allclose(found, by_a_new_optimizer(keras, keras.optimizers.Adam), atol=1e-5)
    assert tensors()["optimizer/iterations"] == STEPS


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_on_replicas_with_accumulation(library):
    two = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())
    found = thawed(library, two, accumulation_steps=2)
    np.testing.assert_allclose(found, by_a_new_optimizer(keras, keras.optimizers.Adam), atol=1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_under_fit(library):
    model = Linear(library).build_model()
    model.compile(library.optimizers.Adam(RATE), lambda labels, outputs: outputs)
    solver = controller.Solver(freeze=["late"], unfreeze_at=THAW)
    data = np.tile(SLOPE.T, (STEPS, 1)), np.zeros((STEPS, 1))
    controller.fit(model, *data, batch_size=1, model_dir="run", solver=solver)
    found = late_kernel(model)
    np.testing.assert_allclose(found, by_a_new_optimizer(keras, keras.optimizers.Adam), atol=1e-5)
