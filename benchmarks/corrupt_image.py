"""Replaces one of Fashion-MNIST's 60,000 images with unscaled noise, and has blame look for it."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import controller
from tasks.datasets.fashion_mnist import FashionMnist


class Fashion(controller.Task):
    eval_splits = ()

    def __init__(self, corrupt):
        images, self._labels = FashionMnist().load("train")
        self._images = np.reshape(images, [-1, 28, 28, 1]).astype(np.float32) / 255
        self._images[corrupt] = np.random.RandomState(0).uniform(0, 255, [28, 28, 1])

    def build_model(self):
        layers = keras.layers
        features = [layers.Conv2D(16, 3, strides=2, activation="relu"), layers.Flatten()]
        return keras.Sequential([*features, layers.Dense(64, "relu"), layers.Dense(10)])

    def build_inputs(self, split, context):
        return controller.data.from_arrays(self._images, self._labels.astype(np.int64))

    def build_losses(self, labels, outputs):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)


found = []
for corrupt in np.random.RandomState(0).randint(60_000, size=10):
    experiment = controller.Experiment(task=Fashion(corrupt), train_steps="2 epochs", batch_size=64)
    with tempfile.TemporaryDirectory() as folder:
        first, second, *_ = controller.train(experiment, folder).blame()["examples"]
    found.append(first["name"] == f"example {corrupt}")
    print(f"Planted {corrupt}. First: {first}. The second's loss: {second['loss']:.3g}.")
print(f"It was ranked first in {sum(found)} of {len(found)} runs.")
