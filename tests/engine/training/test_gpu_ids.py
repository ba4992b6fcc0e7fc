"""Ids and labels that are out of range, where no kernel raises. No GPU is used.

An op in a `jit_scope` stays in the step's graph and refuses nothing, just as on a GPU.
"""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.errors import ConfigError
from tests import toy
from tests.engine.training.test_accelerators import TWO, as_if_on_a_gpu

TASK = "Experiment.task = @Unchecked()"
PLAIN_GRAPH = "Experiment.jit_compile = False"
XLA = "Experiment.jit_compile = 'auto'"


class UncheckedEmbedding(keras.layers.Layer):
    def build(self, _):
        self.table = self.add_weight(shape=(5, 2))

    def call(self, ids):
        table = tf.convert_to_tensor(self.table) + 0
        if tf.executing_eagerly():
            return tf.gather(table, ids)
        with tf.xla.experimental.jit_scope():
            return tf.gather(tf.stop_gradient(table), ids) + table[0]


@gin.configurable
class Unchecked(toy.Toy):
    def __init__(self, bad_in=None, bad_id=0, bad_label=0):
        super().__init__(eval_splits=() if bad_in == "train" else ("validation",))
        self.bad_in, self.bad_id, self.bad_label = bad_in, bad_id, bad_label

    def build_model(self):
        return keras.Sequential([keras.Input((), dtype="int64"), UncheckedEmbedding()])

    def build_inputs(self, split, context):
        ids, labels = np.arange(200) % 5, np.arange(200) % 2
        if split == self.bad_in:
            ids[37], labels[37] = self.bad_id, self.bad_label
        return controller.data.from_arrays(ids, labels)

    def build_losses(self, labels, outputs):
        with tf.xla.experimental.jit_scope():
            return super().build_losses(labels, outputs)


@pytest.fixture
def on_gpu(launch):
    return as_if_on_a_gpu(launch)


def test_the_stand_in_refuses_nothing_by_itself(launch):
    launch(TASK, "Unchecked.bad_in = 'train'", "Unchecked.bad_id = 9")


@pytest.mark.parametrize(
    "bindings", [[PLAIN_GRAPH], [XLA], [XLA, TWO, "Solver.accumulation_steps = 2"]]
)
def test_a_bad_id_in_training_is_named(on_gpu, bindings):
    result = on_gpu(TASK, "Unchecked.bad_in = 'train'", "Unchecked.bad_id = 9", *bindings, expect=2)
    assert "The id 9 in example 37 " in result.err and "has 5 rows" in result.err


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_bad_label_is_named(on_gpu, split):
    result = on_gpu(TASK, f"Unchecked.bad_in = {split!r}", "Unchecked.bad_label = -1", expect=2)
    assert "The label -1 of example 37 " in result.err and "has 2 outputs" in result.err


def test_a_bad_id_is_neither_scored_nor_predicted_for(on_gpu):
    on_gpu(TASK)
    bad = (TASK, "Unchecked.bad_in = 'test'", "Unchecked.bad_id = 5")
    for mode in ("eval", "predict"):
        assert "The id 5 in example 37 " in on_gpu(*bad, mode=mode, split="test", expect=2).err
    bad = (TASK, "Unchecked.bad_in = 'test'", "Unchecked.bad_label = 2")
    assert "The label 2 of example 37 " in on_gpu(*bad, mode="predict", split="test", expect=2).err


def test_a_bad_id_is_named_where_fit_puts_the_step_in_a_condition():
    """It does so for a model with several outputs, whose batches vary in size."""
    inputs = keras.Input((), dtype="int64")
    rows = UncheckedEmbedding()(inputs)
    model = keras.Model(inputs, [rows, 2 * rows])
    model.compile("sgd", loss=["mse", "mse"], jit_compile=False)
    ids = np.array([0, 1, 2, 3, 4, 9, 0])
    targets = np.ones((len(ids), 2), np.float32)
    batches = tf.data.Dataset.from_tensor_slices((ids, (targets, targets))).batch(4)
    with pytest.raises(ConfigError, match="The id 9 in row 1 "):
        as_if_on_a_gpu(controller.fit)(model, batches, model_dir="run", verbose=0)
