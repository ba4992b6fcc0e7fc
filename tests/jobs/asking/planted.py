"""A small classifier in which the tests of `inspect` and `diff` plant faults and differences."""

import json

import gin
import numpy as np
import tensorflow as tf

import controller
from tests import toy

SIZE, BATCH, EDITED_ROW = 256, 16, 137


def examples():
    features = np.random.RandomState(0).normal(size=(SIZE, 8)).astype(np.float32)
    return features, (features[:, 0] + features[:, 1] > 0).astype(np.int64)


@gin.configurable
class Questioned(controller.Task):
    """An MLP. `edits` gives some of its hidden layers other arguments, by their index."""

    eval_splits = ()

    def __init__(
        self,
        library="keras",
        depth=2,
        width=16,
        activation="relu",
        deviation=None,
        edits=None,
        insert=None,
        dropout_seed=None,
        input_scale=1.0,
        edited_row=None,
        loss_scale=1.0,
    ):
        self.k = toy.LIBRARIES[library]
        self.depth, self.width, self.activation = depth, width, activation
        self.deviation, self.edits, self.insert = deviation, edits or {}, insert
        self.dropout_seed, self.input_scale = dropout_seed, input_scale
        self.edited_row, self.loss_scale = edited_row, loss_scale

    def build_model(self):
        k = self.k
        layers = []
        for index in range(self.depth):
            options = {"activation": self.activation, **self.edits.get(index, {})}
            if self.deviation:
                options["kernel_initializer"] = k.initializers.RandomNormal(
                    0, self.deviation, index + 1
                )
            if "bias" in options:
                options["bias_initializer"] = k.initializers.Constant(options.pop("bias"))
            layers.append(k.layers.Dense(self.width, **options))
        if self.insert:
            function = {"stop": tf.stop_gradient, "log": tf.math.log}[self.insert]
            layers.insert(1, k.layers.Lambda(function, output_shape=(self.width,)))
        if self.dropout_seed:
            layers.append(k.layers.Dropout(0.2, seed=self.dropout_seed))
        return k.Sequential([k.Input((8,)), *layers, k.layers.Dense(2, name="head")])

    def build_inputs(self, split, context):
        features, labels = examples()
        if self.edited_row is not None:
            labels[self.edited_row] ^= 1
        return controller.data.from_arrays(features * np.float32(self.input_scale), labels)

    def build_losses(self, labels, outputs):
        return self.loss_scale * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)


def questioned(*bindings, **options):
    """Returns the bindings of a run of 20 steps."""
    return (
        f"import {__name__}",
        "Experiment.task = @Questioned()",
        "Experiment.train_steps = 20",
        f"Experiment.batch_size = {BATCH}",
        "SummaryHook.every_steps = 10",
        "Solver.optimizer = 'sgd'",
        *(f"Questioned.{name} = {value!r}" for name, value in options.items()),
        *bindings,
    )


def report(launch, mode, **flags):
    return json.loads(launch(mode=mode, json=True, gin_file=None, **flags).out)
