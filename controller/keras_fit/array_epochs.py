"""A source in epochs as Keras cuts them: each has every example once, and may end short."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from controller.data import shuffling
from controller.data import source as sources
from controller.data.source import Source


@dataclasses.dataclass(frozen=True)
class InEpochs:
    """Of a source with no `map`. `key` picks the orders, and None leaves the examples in theirs."""

    source: Source
    batch_size: int
    key: tuple[int, ...] | None

    def __len__(self) -> int:
        """The batches of an epoch."""
        return math.ceil(len(self.source) / self.batch_size)

    def indices(self, first: Any, count: Any) -> tf.Tensor:
        """Those of `count` batches of one epoch, from batch `first` of all on."""
        size, first, count = len(self.source), tf.cast(first, tf.int64), tf.cast(count, tf.int64)
        start = first % len(self) * self.batch_size
        offsets = tf.range(start, tf.minimum(start + count * self.batch_size, size))
        if (key := self.key) is None:
            return offsets

        def shuffled(offsets: np.ndarray, epoch: np.ndarray) -> np.ndarray:
            return shuffling.permute(offsets, size, shuffling.hashed(*key, epoch))

        return sources.in_python(shuffled, [offsets, first // len(self)], tf.int64, [None])

    def read(self, indices: tf.Tensor) -> Any:
        is_even = len(self.source) % self.batch_size == 0
        indices = tf.ensure_shape(indices, [self.batch_size if is_even else None])
        with tf.device("cpu:0"):
            return sources.gather(self.source, sources.ids_of(self.source, indices))
