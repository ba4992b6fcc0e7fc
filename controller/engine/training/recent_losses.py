"""Keeps each step's loss where the steps run, at the cost of one op a step."""

import numpy as np
import tensorflow as tf

from controller.cluster import determinism

CAPACITY = 4096  # No loop may take more steps, or it would overwrite its own losses.


class RecentLosses:
    """A ring buffer of the last `CAPACITY` losses, indexed by step."""

    def __init__(self, step: tf.Variable) -> None:
        self._step = step
        self._ring = tf.Variable(tf.zeros(CAPACITY, tf.float64), trainable=False)

    def note(self, loss: tf.Tensor) -> None:
        """Stores a step's loss. Call it while tracing, once the step has been counted."""
        slot = self._step % CAPACITY
        if determinism.scatters_on_host():
            is_slot = tf.equal(tf.range(CAPACITY, dtype=tf.int64), slot)
            self._ring.assign(tf.where(is_slot, loss, self._ring))
        else:
            self._ring.scatter_update(tf.IndexedSlices(loss, slot))

    def read(self) -> tf.Tensor:
        """Returns the whole ring, from which `between` picks."""
        return self._ring.read_value()


def between(ring: tf.Tensor, first: int, last: int) -> np.ndarray:
    """Returns the losses of the steps after `first`, up to `last`."""
    return ring.numpy()[np.arange(first + 1, last + 1) % CAPACITY]
