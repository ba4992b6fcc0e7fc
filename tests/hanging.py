"""Tasks whose input hangs. It does so while there is a file named `hang`."""

import itertools
import os
import signal
import time
from pathlib import Path

import gin
import keras
import numpy as np
import tensorflow as tf

import controller
from controller.loop import watchdog
from controller.policy import stillness
from controller.support import abandoning
from tests import toy
from tests.helpers import wait_until

SHORT_WAITS = [
    (abandoning, "PATIENCE_SECS", 1.0),
    (watchdog, "_OVERDUE_SECS", 1.5),
    (watchdog, "_GRACE_SECS", 3.0),
    (stillness, "_LEAST_STALL_SECS", 2.0),
]


def shorten_waits():
    for module, name, secs in SHORT_WAITS:
        setattr(module, name, secs)


def on_one_thread():
    shorten_waits()
    tf.config.threading.set_inter_op_parallelism_threads(1)


def hang():
    switch = Path("hang").absolute()
    if switch.exists():
        Path("hanging").touch()
    while switch.exists():
        time.sleep(0.2)


@gin.configurable
class Hanging(toy.Toy):
    """Hangs once a launch has read `after` examples of `split`."""

    def __init__(self, kind, split="train", after=150, read_secs=0):
        super().__init__()
        self._read_secs = read_secs
        self._kind, self._split, self._after, self._count = kind, split, after, itertools.count()

    def _read(self, rows):
        time.sleep(self._read_secs)
        for _ in range(len(rows) if rows.ndim > 1 else 1):
            if next(self._count) >= self._after:
                hang()
        return rows

    def _through_python(self, features, labels, *seed):
        read = tf.numpy_function(self._read, [features], tf.float32, stateful=False)
        return tf.ensure_shape(read, features.shape), labels

    def build_inputs(self, split, context):
        source = super().build_inputs(split, context)
        if split != self._split:
            return source
        if self._kind == "source":
            return source.map(self._through_python)
        features, labels = toy.examples(48, 0)
        if self._kind == "py_dataset":
            return _Batches(features, labels, self._read)
        dataset = tf.data.Dataset.from_tensor_slices((features, labels)).shuffle(20)
        if self._kind == "plain":
            return dataset.map(self._through_python).batch(context.batch_size)
        dataset = dataset.map(self._through_python, num_parallel_calls=4)
        return dataset.batch(context.batch_size).prefetch(2)


class _Batches(keras.utils.PyDataset):
    def __init__(self, features, labels, read):
        super().__init__()
        self._features, self._labels, self._read = features, labels, read

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = slice(8 * index, 8 * index + 8)
        return self._read(self._features[rows]), self._labels[rows]


@gin.configurable
class HangsInTheStep(toy.Toy):
    def train_step(self, inputs, model, optimizer):
        logs = super().train_step(inputs, model, optimizer)
        tf.numpy_function(lambda step: hang() if step > 12 else None, [optimizer.iterations], [])
        return logs


@gin.configurable
class ReadAheadHangs(toy.Toy):
    """A stop or an error comes between two batches of an evaluation, with more of them ready."""

    def __init__(self, fails=False, caches=False):
        super().__init__()
        self._fails, self._caches = fails, caches

    def build_inputs(self, split, context):
        if context.training:
            return super().build_inputs(split, context)

        def batches():
            is_the_trial = not Path("hang").exists()  # Its read ahead may outlast it.
            yield from [toy.examples(8, 0)] * 40
            if not is_the_trial:
                hang()

        spec = tuple(map(tf.TensorSpec.from_tensor, map(tf.constant, toy.examples(8, 0))))
        dataset = tf.data.Dataset.from_generator(batches, output_signature=spec).prefetch(50)
        return dataset.cache() if self._caches else dataset

    def aggregate_logs(self, state, step_logs):
        if Path("hang").exists():
            wait_until(has_hung)
            if self._fails:
                raise ZeroDivisionError
            os.kill(os.getpid(), signal.SIGTERM)

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        Path("hang").touch()  # The trial at launch is over.
        return {}


@gin.configurable
class HangsAtABadStep(toy.Toy):
    """Step 4 is not finite, and from then on every read hangs."""

    def build_inputs(self, split, context):
        source = super().build_inputs(split, context)
        return source.map(self._read) if context.training else source

    def _read(self, features, labels, *seed):
        with tf.control_dependencies([tf.numpy_function(lambda: hang() or 0, [], tf.int64)]):
            return tf.identity(features), labels

    def train_step(self, inputs, model, optimizer):
        def scale(step):
            if step != 3:
                return np.float32(1)
            Path("hang").touch()
            return np.float32("nan")

        factor = tf.numpy_function(scale, [optimizer.iterations], tf.float32)
        return super().train_step((inputs[0] * tf.reshape(factor, []), inputs[1]), model, optimizer)


@gin.configurable
class HangsInAHook(controller.Hook):
    def __call__(self, state):
        hang()


def has_hung():
    return Path("hanging").exists()
