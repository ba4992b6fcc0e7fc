"""The models, data and optimizer that every contender gets."""

import functools
import gzip
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

DATA_DIR = Path("/usr/share/datasets/fashion-mnist")
LIBRARIES = {"keras": keras, "tf_keras": tf_keras}
BATCH, EVAL_BATCH, VALIDATION_SIZE, SHUFFLE_BUFFER = 64, 1000, 3000, 10_000
CADENCE = 1000  # Epicycle's default, for loops, checkpoints, summaries and evaluation.
RATE = 1e-3


@functools.cache
def arrays():
    """Read here with NumPy alone, so that a peer's start-up pays for none of our imports."""

    def read(name, header):
        with gzip.open(DATA_DIR / f"train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1).astype(np.float32) / 255
    labels = read("labels-idx1", 8).astype(np.int64)
    rows = {"train": slice(VALIDATION_SIZE, None), "validation": slice(VALIDATION_SIZE)}
    return {split: (images[each], labels[each]) for split, each in rows.items()}


def datasets():
    train, validation = (tf.data.Dataset.from_tensor_slices(each) for each in arrays().values())
    train = train.repeat().shuffle(SHUFFLE_BUFFER).batch(BATCH, drop_remainder=True)
    # With the autotuner on, `fit` idles at the end of an epoch until the tuner's next round.
    options = tf.data.Options()
    options.autotune.enabled = False
    return train.prefetch(8).with_options(options), validation.batch(EVAL_BATCH).cache()


def build_model(name, library):
    layers = LIBRARIES[library].layers
    stem = []
    for filters in (32, 64) if name == "cnn" else ():
        stem += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    dense = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10)]
    return LIBRARIES[library].Sequential([layers.Input((28, 28, 1)), *stem, *dense])


def build_optimizer(library):
    return (keras.optimizers if library == "keras" else tf_keras.optimizers.legacy).Adam(RATE)


def losses(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def accuracy(library):
    return LIBRARIES[library].metrics.SparseCategoricalAccuracy(name="accuracy")
