"""Feeds the inner loop from arrays that are cut into epochs as Keras cuts them."""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.data import source as sources
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.feeds import Feed
from controller.engine.step.multi_step import TakeStep, while_going
from controller.keras_fit.array_epochs import InEpochs

_STEPS_DRAWN_AT_ONCE = 256


class EpochsFeed(Feed):
    """Its position is the step, so there is nothing to save."""

    can_hang, can_seek = False, True

    def __init__(self, epochs: InEpochs, first_step: int) -> None:
        super().__init__(epochs.batch_size)
        self._epochs, self._first_step = epochs, first_step
        self.sample = epochs.read(epochs.indices(0, 1))
        size = None if len(epochs.source) % epochs.batch_size else epochs.batch_size
        self.spec = tf.nest.map_structure(
            lambda rows: tf.TensorSpec([size, *rows.shape[1:]], rows.dtype), self.sample
        )

    def read_one(self, iterator: Any, step: tf.Tensor) -> Any:
        return self._epochs.read(self._epochs.indices(step - self._first_step, 1))

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        epochs, size = self._epochs, self.batch_size

        def run_block(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = first - self._first_step
            left_in_epoch = len(epochs) - batch % len(epochs)
            count = tf.minimum(tf.minimum(end - first, left_in_epoch), _STEPS_DRAWN_AT_ONCE)
            indices = epochs.indices(batch, count)

            def run_step(n: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                rows = self.wait.timed(lambda: epochs.read(indices[n * size : (n + 1) * size]))
                return n + 1, take_step(rows)

            taken, go_on = while_going(tf.constant(0, tf.int64), count, run_step)
            return first + taken, go_on

        while_going(step, end, run_block)

    def suspects(self, step: int) -> Iterator[Suspect]:
        for taken in range(max(step - 1, self._first_step), step + 1):
            indices = self._epochs.indices(taken - self._first_step, 1)
            names = functools.partial(self._describe, indices)
            yield Suspect(self._epochs.read(indices), f"the batch of step {taken + 1}", names)

    def _describe(self, indices: tf.Tensor, row: int) -> str:
        return sources.describe(self._epochs.source, int(indices[row]))
