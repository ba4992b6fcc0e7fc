"""Arithmetic on gradients, dense or sparse."""

from typing import TypeAlias

import tensorflow as tf

from controller.types import Variable

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
GradsAndVars: TypeAlias = list[tuple[Gradient, Variable]]


def times(factor: tf.Tensor | float, pairs: GradsAndVars) -> GradsAndVars:
    """Returns the pairs with each gradient multiplied by `factor`."""
    return [(scaled(factor, gradient), variable) for gradient, variable in pairs]


def scaled(factor: tf.Tensor | float, gradient: Gradient) -> Gradient:
    """Returns the gradient multiplied by `factor`. A sparse gradient stays sparse."""
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def without_repeats(gradient: Gradient) -> Gradient:
    """Sums the rows of a sparse gradient that have the same index.

    Such a gradient has a row for each lookup, but its true norm is that of the summed rows.
    """
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, segment_ids = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(gradient.values, segment_ids, tf.size(rows))
    return tf.IndexedSlices(sums, rows, gradient.dense_shape)
