"""Keeps a sparse update in order, as when SGD or Adagrad adds to the rows of an embedding.

On a CPU, TensorFlow shares a long scatter among threads. They add the repeats of a row in whatever
order they come to them, so the last bits would differ from one run to the next.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from controller.compat import tf_private

_MIN_ROWS_SHARED = 1024  # TensorFlow keeps a shorter scatter on one thread.
# These take the rows one after another.
_IN_ORDER = {
    "ResourceScatterAdd": tf.raw_ops.ResourceScatterNdAdd,
    "ResourceScatterSub": tf.raw_ops.ResourceScatterNdSub,
}


def in_order() -> contextlib.AbstractContextManager[object]:
    """Returns a context within which a scatter adds its rows in the order that they are given."""
    return tf_private.wrapping_scatters(_IN_ORDER, _wrap)


def _wrap(op_type: str, make_op: Callable[..., tf.Operation]) -> Callable[..., tf.Operation]:
    def scatter(
        resource: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor, name: str | None = None
    ) -> tf.Operation:
        indices = tf.convert_to_tensor(indices)
        count = indices.shape.num_elements()
        is_short = count is not None and count < _MIN_ROWS_SHARED
        is_one_number = tf.convert_to_tensor(updates).shape.rank == 0  # Then no order matters.
        if is_short or is_one_number:
            return make_op(resource=resource, indices=indices, updates=updates, name=name)
        rows = tf.expand_dims(indices, -1)
        return _IN_ORDER[op_type](ref=resource, indices=rows, updates=updates, name=name)

    return scatter
