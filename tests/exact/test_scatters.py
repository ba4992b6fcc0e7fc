"""A step that looks up thousands of rows, most of them many times, has the same bits each time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.exact import scatters
from tests.helpers import assert_identical
from tests.trainers import train


class Words(controller.Task):
    eval_splits = ()

    def __init__(self, library, make_optimizer):
        self.library, self.make_optimizer = library, make_optimizer

    def build_model(self):
        layers = self.library.layers
        stack = [layers.Embedding(50, 256), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return self.library.Sequential([self.library.Input((2048,), dtype="int32"), *stack])

    def build_inputs(self, split, context):
        draws = np.random.default_rng(0)
        ids = draws.integers(50, size=(16, 2048), dtype=np.int32)
        return controller.data.from_arrays(ids, draws.normal(size=(16, 1)).astype("float32"))

    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2

    def build_optimizer(self, model):
        return self.make_optimizer(0.1)


@pytest.mark.parametrize(
    ("library", "make_optimizer"),
    [
        (keras, keras.optimizers.SGD),
        (keras, keras.optimizers.Adagrad),
        (tf_keras, tf_keras.optimizers.legacy.SGD),
    ],
)
def test_two_runs_end_on_the_same_bits(library, make_optimizer):
    first, second = (train(Words(library, make_optimizer), steps=4).final for _ in range(2))
    assert_identical(first, second)


@pytest.mark.parametrize(
    ("method", "reference"), [("scatter_add", np.add), ("scatter_sub", np.subtract)]
)
def test_the_rows_are_taken_in_numpys_order(method, reference):
    draws = np.random.default_rng(0)
    rows = draws.integers(20, size=8192)
    values = draws.normal(size=(8192, 64)).astype("float32")
    variable, expected = tf.Variable(tf.zeros([20, 64])), np.zeros([20, 64], "float32")
    with scatters.in_order():
        getattr(variable, method)(tf.IndexedSlices(values, rows))
    reference.at(expected, rows, values)
    np.testing.assert_array_equal(variable, expected)
