"""Reads arrays in epochs as Keras cuts them: each has every example once, and may end short."""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.sampling import Sampler
from controller.data.source import Source
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.reader import Gathered, TrainingReader
from controller.engine.inputs.sources import SourceInput
from controller.task import InputContext
from controller.types import Batch

_BATCHES_DRAWN_AT_ONCE = 256


class ArrayEpochs(SourceInput):
    """A source with no `map`, whose training batches never span two epochs.

    Args:
      shuffle_key: Picks each epoch's order. None leaves the examples in their own order.
    """

    def __init__(self, source: Source, shuffle_key: tuple[int, ...] | None) -> None:
        super().__init__(source)
        self._shuffle_key = shuffle_key

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        sampler.require_default("a KerasTask takes each example once an epoch")
        return _EpochsReader(self.source, context.batch_size, self._shuffle_key, first_step)

    def count_batches(self, batch_size: int) -> Fraction:
        return Fraction(math.ceil(len(self.source) / batch_size))


class _EpochsReader(TrainingReader):
    """Works out each batch from its step alone, so it has no position to save."""

    is_in_memory = True
    can_seek = True

    def __init__(
        self, source: Source, batch_size: int, shuffle_key: tuple[int, ...] | None, first_step: int
    ) -> None:
        super().__init__(batch_size)
        self._source = source
        self._shuffle_key = shuffle_key
        self._first_step = first_step
        self._batches_per_epoch = math.ceil(len(source) / batch_size)
        # Where an epoch ends in a short batch, the traced step cannot know a batch's size.
        self._static_size = None if len(source) % batch_size else batch_size
        self.sample = self.read(None, first_step)
        self.spec = tf.nest.map_structure(
            lambda rows: tf.TensorSpec([self._static_size, *rows.shape[1:]], rows.dtype),
            self.sample,
        )

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        return self._rows(self._indices(position, count=1))

    def gather(self, position: tf.Tensor, at_most: tf.Tensor) -> Gathered:
        done_in_epoch = (position - self._first_step) % self._batches_per_epoch
        count = tf.minimum(at_most, self._batches_per_epoch - done_in_epoch)
        count = tf.minimum(count, _BATCHES_DRAWN_AT_ONCE)
        indices = self._indices(position, count)
        size = self.batch_size

        def batch_at(index: tf.Tensor) -> Batch:
            return self.wait.timed(lambda: self._rows(indices[index * size : (index + 1) * size]))

        return Gathered(count, batch_at)

    def suspects(self, step: int) -> Iterator[Suspect]:
        for taken in range(max(step - 1, self._first_step), step + 1):
            indices = self._indices(taken, count=1)
            name_of_row = functools.partial(self._describe_row, indices)
            yield Suspect(self._rows(indices), f"the batch of step {taken + 1}", name_of_row)

    def _indices(self, step: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Returns the examples of the `count` batches after `step`, which are all of one epoch."""
        size = len(self._source)
        batch = tf.cast(step - self._first_step, tf.int64)
        start = batch % self._batches_per_epoch * self.batch_size
        stop = tf.minimum(start + tf.cast(count, tf.int64) * self.batch_size, size)
        offsets = tf.range(start, stop)
        key = self._shuffle_key
        if key is None:
            return offsets

        def shuffled(offsets: np.ndarray, epoch: np.ndarray) -> np.ndarray:
            return shuffling.permute(offsets, size, shuffling.hashed(*key, epoch))

        epoch = batch // self._batches_per_epoch
        return sources.in_python(shuffled, [offsets, epoch], tf.int64, [None])

    def _rows(self, indices: tf.Tensor) -> Batch:
        indices = tf.ensure_shape(indices, [self._static_size])
        with tf.device("cpu:0"):
            return sources.gather(self._source, sources.ids_of(self._source, indices))

    def _describe_row(self, indices: tf.Tensor, row: int) -> str:
        return sources.describe(self._source, int(indices[row]))
