"""Stacks batches into blocks, so that XLA can take many steps in one call."""

from typing import Any, NamedTuple

import tensorflow as tf

from controller.compat.tf_private import timestamp
from controller.types import Batch, BatchSpec, Nest

_MAX_BATCHES = 256
_MAX_BATCHES_READ = 64  # From an iterator.
_MAX_BYTES = 8 << 20
_READ_SECS = 0.2  # A stop waits for the block that is being read.


class Block(NamedTuple):
    """Consecutive batches of one size, padded so that one compiled program serves every length.

    Attributes:
      stacked: The batches, along a new first axis.
      length: How many of them are real. The rest are padding.
      odd: An Optional with the batch that came next, if that was of another size. It is None from
        a reader whose batches are all of one size.
    """

    stacked: Nest
    length: tf.Tensor
    odd: tf.experimental.Optional

    @property
    def batches(self) -> tf.Tensor:
        """How many batches were read for it."""
        return self.length + tf.cast(self.odd.has_value(), tf.int64)


def batch_in(stacked: Nest, index: tf.Tensor) -> Batch:
    return tf.nest.map_structure(lambda batches: batches[index], stacked)


def batches_that_fit(batch: Batch) -> int:
    """Returns how many batches like this one are gathered from memory at once."""
    size = sum(leaf.numpy().nbytes for leaf in tf.nest.flatten(batch))
    return int(min(max(_MAX_BYTES // max(size, 1), 1), _MAX_BATCHES))


def read_size(batch: Batch) -> int:
    """Returns how many batches like this one are read from an iterator at once."""
    return min(batches_that_fit(batch), _MAX_BATCHES_READ)


def may_vary(batch: Batch | BatchSpec) -> bool:
    """Returns whether any of its shapes is unknown while tracing."""
    return not all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(batch))


def read(
    iterator: Any, usual: Any, count: tf.Tensor, size: int, is_halted: Any, *, may_end: bool = False
) -> Block:
    """Reads up to `count` batches with the shapes of `usual`, into a block of `size`."""
    leaves, no_batch = tf.nest.flatten(usual), tf.experimental.Optional.empty(iterator.element_spec)

    def put(batch: Any, place: tf.Tensor, arrays: list[Any]) -> tuple[Any, ...]:
        pairs = list(zip(tf.nest.flatten(batch), leaves, strict=True))

        def kept() -> tuple[Any, ...]:
            shaped = (_shaped_like(like, leaf) for leaf, like in pairs)
            at = tf.cast(place, tf.int32)
            written = [array.write(at, leaf) for array, leaf in zip(arrays, shaped, strict=True)]
            return place + 1, written, no_batch, True

        if not may_vary(iterator.element_spec):
            return kept()
        is_usual = tf.reduce_all([tf.size(leaf) == tf.size(like) for leaf, like in pairs])
        as_odd = tf.experimental.Optional.from_value
        return tf.cond(is_usual, kept, lambda: (place, arrays, as_odd(batch), False))

    def read_one(place: tf.Tensor, arrays: list[Any], *_: Any) -> tuple[Any, ...]:
        if not may_end:
            return put(next(iterator), place, arrays)
        coming = iterator.get_next_as_optional()
        return tf.cond(
            coming.has_value(),
            lambda: put(coming.get_value(), place, arrays),
            lambda: (place, arrays, no_batch, False),
        )

    def reads_on(place: tf.Tensor, _: Any, __: Any, was_usual: tf.Tensor) -> tf.Tensor:
        # A pipeline that turns slow must not keep the batches that it has given from their steps.
        has_time = tf.logical_not(is_halted) & (timestamp() < deadline)
        return (place < count) & was_usual & ((place == 0) | has_time)

    deadline = timestamp() + _READ_SECS
    empty = [tf.TensorArray(leaf.dtype, size, element_shape=leaf.shape) for leaf in leaves]
    start = tf.constant(0, tf.int64), empty, no_batch, True
    length, arrays, odd, _ = tf.while_loop(reads_on, read_one, start, parallel_iterations=1)
    block = [
        tf.ensure_shape(array.stack(), [size, *leaf.shape])
        for array, leaf in zip(arrays, leaves, strict=True)
    ]
    return Block(tf.nest.pack_sequence_as(usual, block), length, odd)


def _shaped_like(like: tf.Tensor, leaf: tf.Tensor) -> tf.Tensor:
    """After a reshape, even in one branch, TensorFlow would take every batch to have that shape."""
    return leaf if leaf.shape.is_fully_defined() else tf.slice(leaf, [0] * like.ndim, like.shape)
