"""Gets training batches into the inner loop, and keeps their position across restarts."""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.engine.inputs import read_errors
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.input_wait import InputWait
from controller.engine.step import multi_step
from controller.engine.step.multi_step import Blocks, Outcome, TakeStep, while_going
from controller.errors import ConfigError


class Feed:
    batch_size: int  # This worker's.
    spec: Any
    sample: Any  # The first batch.
    iterator: tf.data.Iterator | None = None  # Passed to the traced loop, so it can be replaced.
    can_hang = True
    can_seek = False
    gives_blocks = False  # Whether `compiled_loop` can be used.
    may_read_ahead = True  # Whether a batch is the same if it is read before the last step ends.
    reads_in_python = True
    inexact: str | None = None  # What a restart would lose, if anything.

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.wait = batch_size, InputWait()

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        read = functools.partial(self._next, iterator)
        while_going(step, end, lambda step: (step + 1, self.wait.trace_step(read, take_step)))

    def compiled_loop(
        self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep, pace: Blocks
    ) -> None:
        """Like `loop`. A batch that is not of the first one's size is taken without XLA."""
        size = multi_step.read_size(self.sample)
        take_steps = multi_step.compiled_steps(take_step)

        def take_all(read: multi_step.Read) -> Outcome:
            taken, go_on = take_steps(read.block, read.length)
            last = multi_step.batch_in(read.block, tf.maximum(taken - 1, 0))
            if not multi_step.may_vary(self.spec):
                self.note_taken(last)
                return taken, go_on
            # Noted in one place, or TensorFlow would take both to have one shape.
            takes_odd = go_on & read.odd.has_value()
            last = self.note_taken(tf.cond(takes_odd, read.odd.get_value, lambda: last))
            return tf.cond(takes_odd, lambda: (taken + 1, take_step(last)), lambda: (taken, go_on))

        def read(count: tf.Tensor) -> multi_step.Read:
            return multi_step.read(
                iterator, self.sample, tf.minimum(count, size), size, pace.is_halted
            )

        def take_block(_: tf.Tensor, count: tf.Tensor) -> Outcome:
            return multi_step.take_while_reading(read, take_all, count, self.wait, pace.is_halted)

        pace.loop(step, end, take_block, multi_step.MAX_READS * size)

    def read_one(self, iterator: Any, step: tf.Tensor) -> Any:
        """The batch that follows `step` steps, which must be the next."""
        return next(iterator)

    def _next(self, iterator: Any) -> Any:
        return self.note_taken(next(iterator))

    def note_taken(self, batch: Any) -> Any:
        """For `suspects`."""
        return batch

    def seek(self, step: int) -> None:
        """If it `can_seek`."""

    def name_unreadable(self, step: int) -> None:
        """Raises an error that names a bad example which was being read ahead of `step`."""

    def snapshot(self, step: int) -> dict[str, tf.Tensor]:
        return {}

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        """Moves to `step` of a run that had batches of `batch_size`."""

    def catch_up(self) -> None:
        """Does the slow part of `restore`, which only a launch that trains on needs."""

    def count_batches_reread(self) -> int:
        return 0

    def close(self) -> None:
        if self.iterator is not None:
            self.wait.let_go(self._drop_iterator)

    def _drop_iterator(self) -> None:
        self.iterator = None

    def suspects(self, step: int) -> Iterator[Suspect]:
        """The batches that a loop which failed at about `step` may have failed on.

        Raises an error that names the example, if one of them cannot be read.
        """
        raise NotImplementedError


def first_batch(iterator: tf.data.Iterator, split: str) -> Any:
    with read_errors.explained(split):
        batch = next(iterator, None)
    if batch is None:
        raise ConfigError(
            f"The {split!r} data set is empty. Check its path and filters, and that "
            "drop_remainder does not drop its only batch."
        )
    return batch
