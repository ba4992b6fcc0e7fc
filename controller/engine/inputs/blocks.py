"""Stacks batches into blocks, so that XLA can take many steps in one call."""

from typing import NamedTuple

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


class _PartialBlock(NamedTuple):
    """The state of the loop that reads a block.

    Attributes:
      arrays: One for each tensor of a batch.
      may_grow: False once the data has ended, or a batch of another size has come.
    """

    length: tf.Tensor
    arrays: list[tf.TensorArray]
    odd: tf.experimental.Optional
    may_grow: tf.Tensor | bool


def batch_in(stacked: Nest, index: tf.Tensor) -> Batch:
    """Returns one of the stacked batches."""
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
    iterator: tf.data.Iterator,
    usual: Batch,
    count: tf.Tensor,
    size: int,
    is_halted: tf.Variable | bool,
    *,
    may_end: bool = False,
) -> Block:
    """Reads up to `count` batches with the shapes of `usual`, into a block of `size`.

    Args:
      is_halted: Once it is true, the block ends with the batches that it has.
      may_end: Whether the iterator may run out, which then ends the block too.
    """
    usual_leaves = tf.nest.flatten(usual)
    no_batch = tf.experimental.Optional.empty(iterator.element_spec)
    deadline = timestamp() + _READ_SECS

    def ended(block: _PartialBlock, odd: tf.experimental.Optional) -> _PartialBlock:
        return block._replace(odd=odd, may_grow=False)

    def appended(block: _PartialBlock, leaves: list[tf.Tensor]) -> _PartialBlock:
        index = tf.cast(block.length, tf.int32)
        arrays = [
            array.write(index, _shaped_like(like, leaf))
            for array, leaf, like in zip(block.arrays, leaves, usual_leaves, strict=True)
        ]
        return _PartialBlock(length=block.length + 1, arrays=arrays, odd=no_batch, may_grow=True)

    def with_batch(block: _PartialBlock, batch: Batch) -> _PartialBlock:
        leaves = tf.nest.flatten(batch)
        if not may_vary(iterator.element_spec):
            return appended(block, leaves)
        pairs = zip(leaves, usual_leaves, strict=True)
        is_usual = tf.reduce_all([tf.size(leaf) == tf.size(like) for leaf, like in pairs])
        return tf.cond(
            is_usual,
            lambda: appended(block, leaves),
            lambda: ended(block, tf.experimental.Optional.from_value(batch)),
        )

    def with_next_batch(block: _PartialBlock) -> _PartialBlock:
        if not may_end:
            return with_batch(block, next(iterator))
        coming = iterator.get_next_as_optional()
        return tf.cond(
            coming.has_value(),
            lambda: with_batch(block, coming.get_value()),
            lambda: ended(block, no_batch),
        )

    def reads_on(block: _PartialBlock) -> tf.Tensor:
        # A pipeline that turns slow must not keep the batches that it has given from their steps.
        has_time = tf.logical_not(is_halted) & (timestamp() < deadline)
        return (block.length < count) & block.may_grow & ((block.length == 0) | has_time)

    arrays = [tf.TensorArray(leaf.dtype, size, element_shape=leaf.shape) for leaf in usual_leaves]
    empty = _PartialBlock(
        length=tf.constant(0, tf.int64), arrays=arrays, odd=no_batch, may_grow=True
    )
    [full] = tf.while_loop(
        reads_on, lambda block: [with_next_batch(block)], [empty], parallel_iterations=1
    )
    stacked = [
        tf.ensure_shape(array.stack(), [size, *leaf.shape])
        for array, leaf in zip(full.arrays, usual_leaves, strict=True)
    ]
    return Block(tf.nest.pack_sequence_as(usual, stacked), full.length, full.odd)


def _shaped_like(like: tf.Tensor, leaf: tf.Tensor) -> tf.Tensor:
    """Returns `leaf` with the static shape of `like`.

    It slices. After a reshape, even in one branch, TensorFlow would take every batch to have that
    shape.
    """
    return leaf if leaf.shape.is_fully_defined() else tf.slice(leaf, [0] * like.ndim, like.shape)
