"""Takes many training steps in one call to XLA, since a small step costs less than a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from controller.compat.tf_private import timestamp
from controller.engine.inputs.input_wait import InputWait
from controller.engine.step import compilation

# Takes a batch, and returns whether the loop may go on.
TakeStep = Callable[[Any], tf.Tensor]
Outcome = tuple[tf.Tensor, tf.Tensor]  # A position or a count, and whether the loop may go on.

MAX_STEPS = 256
MAX_READS = 16  # In a block. Only its first is waited for.
_MAX_BATCHES_READ = 64
_MAX_BYTES = 8 << 20
_SECS, _GROWTH = 0.2, 4  # A stop waits for the block that is being taken.


class Blocks:
    """Where a block ends changes no bits, so the clock may choose its length."""

    def __init__(self, is_halted: tf.Variable) -> None:
        self.is_halted = is_halted
        with tf.device("cpu:0"):
            self._length = tf.Variable(1, dtype=tf.int64, trainable=False)

    def loop(
        self, step: tf.Tensor, end: tf.Tensor, take_block: Callable[..., Outcome], at_most: int
    ) -> None:
        """`take_block(first, count)` takes up to `count` steps, and returns how many it took."""

        def take_timed_block(first: tf.Tensor) -> Outcome:
            length = tf.minimum(self._length, at_most)
            with tf.control_dependencies([began := timestamp()]):
                count = tf.minimum(end - first, length)
            taken, go_on = take_block(first, count)
            with tf.control_dependencies([taken]):
                fitting = tf.cast(taken, tf.float64) * _SECS / (timestamp() - began + 1e-9)
                go_on &= ~self.is_halted
            self._length.assign(tf.clip_by_value(tf.cast(fitting, tf.int64), 1, length * _GROWTH))
            return first + taken, go_on

        while_going(step, end, take_timed_block)


def compiled_steps(take_step: TakeStep) -> Callable[[Any, tf.Tensor], Outcome]:
    """Pad its blocks to one size, so that one compiled program serves every count."""
    return compilation.compiled(lambda block, count: take_steps(block, count, take_step))


def take_steps(block: Any, count: tf.Tensor, take_step: TakeStep) -> Outcome:
    def take(index: tf.Tensor) -> Outcome:
        return index + 1, take_step(batch_in(block, index))

    return while_going(tf.constant(0, tf.int64), count, take)


def batch_in(block: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda batches: batches[index], block)


def steps_that_fit(batch: Any) -> int:
    size = sum(leaf.numpy().nbytes for leaf in tf.nest.flatten(batch))
    return int(min(max(_MAX_BYTES // max(size, 1), 1), MAX_STEPS))


def read_size(batch: Any) -> int:
    """How many batches like this one are read at once."""
    return min(steps_that_fit(batch), _MAX_BATCHES_READ)


class Read(NamedTuple):
    block: Any
    length: tf.Tensor  # The rest of the block is padding.
    odd: Any  # An Optional: the batch that came next, if it was of another size.

    @property
    def batches(self) -> tf.Tensor:
        return self.length + tf.cast(self.odd.has_value(), tf.int64)


def read(
    iterator: Any, usual: Any, count: tf.Tensor, size: int, is_halted: Any, *, may_end: bool = False
) -> Read:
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

    deadline = timestamp() + _SECS
    empty = [tf.TensorArray(leaf.dtype, size, element_shape=leaf.shape) for leaf in leaves]
    start = tf.constant(0, tf.int64), empty, no_batch, True
    length, arrays, odd, _ = tf.while_loop(reads_on, read_one, start, parallel_iterations=1)
    block = [
        tf.ensure_shape(array.stack(), [size, *leaf.shape])
        for array, leaf in zip(arrays, leaves, strict=True)
    ]
    return Read(tf.nest.pack_sequence_as(usual, block), length, odd)


def take_while_reading(
    read: Callable[[tf.Tensor], Read],
    take_all: Callable[[Read], Outcome],
    count: tf.Tensor,
    wait: InputWait,
    is_halted: tf.Variable,
) -> Outcome:
    """Each read runs beside the steps of the one before. None is left over to spoil a position."""

    def take_and_read(taken: tf.Tensor, _: tf.Tensor, ready: Read) -> tuple[Any, ...]:
        has_time = ~is_halted & (timestamp() < deadline)
        coming = read(tf.where(has_time, count - taken - ready.batches, 0))
        more, go_on = take_all(ready)
        with tf.control_dependencies([more, go_on]):
            return taken + more, go_on, wait.trace_step(lambda: coming, _copy)

    deadline = timestamp() + _SECS
    first = wait.trace_step(lambda: read(count), _copy)
    taken, go_on, _ = tf.while_loop(
        lambda _, go_on, ready: go_on & (ready.batches > 0),
        take_and_read,
        (tf.constant(0, tf.int64), tf.constant(True), first),
        parallel_iterations=1,
    )
    return taken, go_on


def _copy(read: Read) -> Read:
    return tf.nest.map_structure(tf.identity, read, expand_composites=True)


def may_vary(batch_or_spec: Any) -> bool:
    return not all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(batch_or_spec))


def while_going(start: tf.Tensor, end: tf.Tensor, body: Callable[[tf.Tensor], Outcome]) -> Outcome:
    """Runs `body`, which returns the next position and whether to go on."""
    return tf.while_loop(
        lambda position, go_on: (position < end) & go_on,
        lambda position, _: tuple(body(position)),
        (start, tf.constant(True)),
        parallel_iterations=1,
    )


def _shaped_like(like: tf.Tensor, leaf: tf.Tensor) -> tf.Tensor:
    """After a reshape, even in one branch, TensorFlow would take every batch to have that shape."""
    return leaf if leaf.shape.is_fully_defined() else tf.slice(leaf, [0] * like.ndim, like.shape)
