"""Loops that take many steps in one call, since a small step costs less than a call does."""

from collections.abc import Callable

import tensorflow as tf

from controller.compat.tf_private import timestamp
from controller.engine.inputs import blocks
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.input_wait import InputWait
from controller.engine.step import compilation
from controller.types import Batch, Nest

# Takes a step on a batch, and returns whether the loop may go on.
TakeStep = Callable[[Batch], tf.Tensor]
# A position or a count of steps, and whether the loop may go on.
Outcome = tuple[tf.Tensor, tf.Tensor]
# The body of a `tf.while_loop`, from one outcome to the next.
LoopBody = Callable[[tf.Tensor, tf.Tensor], Outcome]

_SECS = 0.2  # A stop waits for the steps that are being taken.
_GROWTH = 4


class Pacer:
    """Chooses how many steps XLA takes between two looks at `is_halted`.

    Where a call ends changes no bits, so the clock may choose its length.
    """

    def __init__(self, is_halted: tf.Variable) -> None:
        self._is_halted = is_halted
        with tf.device("cpu:0"):
            self._length = tf.Variable(1, dtype=tf.int64, trainable=False)

    def paced(
        self, take_some: Callable[[tf.Tensor, tf.Tensor], Outcome], end: tf.Tensor, at_most: int
    ) -> LoopBody:
        """Returns the body of a loop up to step `end`, which takes a fraction of a second.

        Args:
          take_some: Given a first step and a count, it takes up to that many, and says how many.
          at_most: The largest count that it may be given.
        """

        def take_timed(first: tf.Tensor, _: tf.Tensor) -> Outcome:
            length = tf.minimum(self._length, at_most)
            began = timestamp()
            with tf.control_dependencies([began]):
                count = tf.minimum(end - first, length)
            taken, go_on = take_some(first, count)
            with tf.control_dependencies([taken]):
                fitting = tf.cast(taken, tf.float64) * _SECS / (timestamp() - began + 1e-9)
                go_on &= ~self._is_halted
            self._length.assign(tf.clip_by_value(tf.cast(fitting, tf.int64), 1, length * _GROWTH))
            return first + taken, go_on

        return take_timed


def while_going(start: tf.Tensor, end: tf.Tensor, body: Callable[[tf.Tensor], Outcome]) -> Outcome:
    """Traces a loop over `body`, which returns the next position and whether to go on."""
    return tf.while_loop(
        lambda position, go_on: (position < end) & go_on,
        lambda position, _: tuple(body(position)),
        (start, tf.constant(True)),
        parallel_iterations=1,
    )


def compiled_steps(take_step: TakeStep) -> Callable[[Nest, tf.Tensor], Outcome]:
    """Returns one XLA program that takes a step on each real batch of a block."""

    def take_all(stacked: Nest, length: tf.Tensor) -> Outcome:
        def step_on_batch(index: tf.Tensor) -> Outcome:
            return index + 1, take_step(blocks.batch_in(stacked, index))

        return while_going(tf.constant(0, tf.int64), length, step_on_batch)

    return compilation.compiled(take_all)


def take_while_reading(
    read: Callable[[tf.Tensor], Block],
    take_block: Callable[[Block], Outcome],
    count: tf.Tensor,
    wait: InputWait,
    is_halted: tf.Variable,
) -> Outcome:
    """Takes up to `count` steps, and reads each block beside the steps of the block before.

    No batch is read that is not taken, since that would spoil the reader's position.
    """

    def take_and_read(
        taken: tf.Tensor, _: tf.Tensor, ready: Block
    ) -> tuple[tf.Tensor, tf.Tensor, Block]:
        has_time = ~is_halted & (timestamp() < deadline)
        coming = read(tf.where(has_time, count - taken - ready.batches, 0))
        more, go_on = take_block(ready)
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


def _copy(block: Block) -> Block:
    return tf.nest.map_structure(tf.identity, block, expand_composites=True)
