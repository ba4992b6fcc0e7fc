"""Digits with every kind of state: dropout, batch norm, Adam and a shuffled tf.data pipeline."""

import time

import gin
import keras
import tensorflow as tf

import controller
from tasks.datasets.digits import load_digits


@gin.configurable
class SoakTask(controller.Task):
    def build_model(self):
        layers = keras.layers
        hidden = [layers.Dense(512, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
        return keras.Sequential([layers.Flatten(), *hidden, layers.Dense(10)])

    def build_inputs(self, split, context):
        digits = tf.data.Dataset.from_tensor_slices(load_digits())
        own = digits.skip(100).shard(context.num_shards, context.shard_index)
        part = own.shuffle(200) if context.training else digits.take(100)
        return part.batch(context.batch_size).prefetch(2)

    def build_losses(self, labels, outputs):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)

    def build_metrics(self, training):
        return [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]


@gin.configurable
class SlowPace(controller.Hook):
    """Makes the steps slow, as a large model's are, so that uploads fall among them."""

    def on_summary(self, state):
        time.sleep(0.1)
