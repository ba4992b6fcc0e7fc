"""Each step's loss, kept where the steps run, for one op a step."""

import numpy as np
import tensorflow as tf

CAPACITY = 4096  # So no loop may be longer.


class RecentLosses:
    def __init__(self, step: tf.Variable) -> None:
        self._step = step
        self._ring = tf.Variable(tf.zeros(CAPACITY, tf.float64), trainable=False)

    def note(self, loss: tf.Tensor) -> None:
        """While tracing, once the step has been counted."""
        self._ring.scatter_update(tf.IndexedSlices(loss, self._step % CAPACITY))

    def read(self) -> tf.Tensor:
        return self._ring.read_value()


def between(ring: tf.Tensor, first: int, last: int) -> np.ndarray:
    """Of the steps after `first`, up to `last`. `ring` is what `read` gave."""
    return ring.numpy()[np.arange(first + 1, last + 1) % CAPACITY]
