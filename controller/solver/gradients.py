"""Arithmetic on gradients, dense or sparse."""

from typing import Any

import tensorflow as tf

Pairs = list[tuple[Any, Any]]  # Gradients, and their variables.


def times(factor: Any, pairs: Pairs) -> Pairs:
    return [(scaled(factor, gradient), variable) for gradient, variable in pairs]


def scaled(factor: Any, gradient: Any) -> Any:
    """Keeps a sparse gradient sparse."""
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def without_repeats(gradient: Any) -> Any:
    """A sparse gradient has a row for each lookup. Its norm is that of their sums."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(sums, rows, gradient.dense_shape)
