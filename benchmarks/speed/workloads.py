"""The model, data and optimizer that every contender in a race gets."""

import dataclasses
import functools
import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from benchmarks.speed import models

DATA_DIR = Path("/usr/share/datasets/fashion-mnist")
TRAIN_SIZE, VALIDATION_SIZE, SHUFFLE_BUFFER = 9_600, 4_800, 10_000
RATE, SIDE = 1e-3, 28
_JPEGS = {"train": 1_920, "validation": 480}


@dataclasses.dataclass(frozen=True)
class Workload:
    """`steps` take about a second. `feed` is how Epicycle gets the data: peers get tf.data."""

    title: str
    build: Callable
    data: Callable
    steps: int
    library: object = keras
    feed: str = "arrays"
    augment: Callable | None = None
    optimizer: str = "Adam"
    batch_size: int = 48

    def model(self):
        return self.build(self.library)

    def new_optimizer(self):
        # tf_keras's legacy optimizers have fused kernels, and are its quicker ones.
        module = keras.optimizers if self.library is keras else tf_keras.optimizers.legacy
        return getattr(module, self.optimizer)(RATE)

    def accuracy(self):
        return self.library.metrics.SparseCategoricalAccuracy(name="accuracy")

    def dataset(self, split):
        examples, is_training = (
            tf.data.Dataset.from_tensor_slices(self.data()[split]),
            split == "train",
        )
        if self.feed == "files":  # Epicycle too decodes a folder of this size only once.
            examples = examples.map(_decoded, num_parallel_calls=tf.data.AUTOTUNE).cache()
        if is_training:
            examples = examples.repeat().shuffle(SHUFFLE_BUFFER)
        if self.feed == "uncached files":
            examples = examples.map(_decoded, num_parallel_calls=tf.data.AUTOTUNE)
        if self.augment:
            examples = examples.enumerate().map(self._prepared, num_parallel_calls=tf.data.AUTOTUNE)
        batches = examples.batch(self.batch_size, drop_remainder=is_training)
        if not (is_training or self.augment):
            batches = batches.cache()
        # With the autotuner on, `fit` idles at the end of an epoch until the tuner's next round.
        options = tf.data.Options()
        options.autotune.enabled = False
        return batches.prefetch(8).with_options(options)

    def _prepared(self, number, example):
        return self.augment(*example, tf.stack([0, number]))


def _decoded(path, label):
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    return tf.image.resize(image, [SIDE, SIDE], "area") / 255, label


def losses(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def crop_and_flip(image, label, seed):
    image = tf.image.stateless_random_crop(image, [24, 24, 3], seed)
    image = tf.image.stateless_random_flip_left_right(image, seed + 1)
    return tf.cast(image, tf.float32) / 255, label


@functools.cache
def fashion_mnist():
    """Read here with NumPy alone, so that a peer's start-up pays for none of our imports."""

    def read(name, header):
        with gzip.open(DATA_DIR / f"train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1).astype(np.float32) / 255
    return _splits(images, read("labels-idx1", 8).astype(np.int64))


def made_up(shape, below=None, dtype=np.int32):
    """Normal numbers, or integers `below` a bound, with unrelated labels."""

    @functools.cache
    def data():
        draws, size = np.random.default_rng(0), (TRAIN_SIZE + VALIDATION_SIZE, *shape)
        rows = draws.integers(below, size=size, dtype=dtype) if below else draws.normal(size=size)
        labels = draws.integers(models.CLASSES, size=len(rows))
        return _splits(rows if below else rows.astype(np.float32), labels)

    return data


@functools.cache
def jpeg_folder():
    """Holds <split>/<class>/<n>.jpg: smooth colour fields of 96 x 96."""
    folder, draws = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for split, count in _JPEGS.items():
        for number in range(count):
            image = tf.cast(tf.image.resize(draws.uniform(0, 255, (12, 12, 3)), [96, 96]), tf.uint8)
            path = f"{folder.name}/{split}/{number % models.CLASSES}/{number}.jpg"
            tf.io.write_file(path, tf.io.encode_jpeg(image))
    return folder


def jpeg_files():
    paths = {split: sorted(Path(jpeg_folder().name, split).glob("*/*")) for split in _JPEGS}
    return {
        split: ([str(path) for path in each], np.int64([int(path.parent.name) for path in each]))
        for split, each in paths.items()
    }


def _splits(features, labels):
    rows = {"train": slice(VALIDATION_SIZE, None), "validation": slice(VALIDATION_SIZE)}
    return {split: (features[each], labels[each]) for split, each in rows.items()}


_VECTORS, _TEXT = made_up([64]), made_up([models.TOKENS], models.VOCABULARY)
_OF_FASHION = {"data": fashion_mnist, "library": tf_keras, "batch_size": 64}
WORKLOADS = {
    "residual": Workload("20 narrow residual blocks", models.residual, _VECTORS, 200),
    "mlp": Workload("Three-layer MLP, from arrays", models.mlp, _VECTORS, 2000),
    "mlp-tf.data": Workload(
        "Three-layer MLP, from tf.data", models.mlp, _VECTORS, 2000, feed="tf.data"
    ),
    "fashion-mlp": Workload(
        "784-128-10 MLP, tf_keras", models.small_mlp, steps=1500, **_OF_FASHION
    ),
    "tables": Workload(
        "Eight embedding tables, Adagrad",
        models.tables,
        made_up([models.TABLES], models.TABLE_ROWS),
        1000,
        optimizer="Adagrad",
    ),
    "transformer": Workload("Two-layer transformer", models.transformer, _TEXT, 60),
    "gru": Workload("GRU", models.gru, made_up([models.TOKENS, 16]), 200),
    "lstm": Workload("Embedding and LSTM, tf_keras", models.text_lstm, _TEXT, 200, tf_keras),
    "fashion-cnn": Workload("Two convolutions, tf_keras", models.cnn, steps=80, **_OF_FASHION),
    "augmented": Workload(
        "Small CNN, crop and flip in a map",
        models.small_cnn,
        made_up([SIDE, SIDE, 3], 256, np.uint8),
        250,
        augment=crop_and_flip,
    ),
    "jpeg": Workload(
        "Small CNN, from JPEG files",
        models.small_cnn,
        jpeg_files,
        250,
        feed="files",
        augment=crop_and_flip,
    ),
    "jpeg-uncached": Workload(
        "Small CNN, from JPEG files decoded each time",
        models.small_cnn,
        jpeg_files,
        100,
        feed="uncached files",
        augment=crop_and_flip,
    ),
}
