"""Turns a source into batches, and has helpers for the tf.data pipelines that users bring.

`Stream` gives training its batches, and `one_pass` gives evaluation its own.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from controller.compat import tf_data_private
from controller.data import source as sources
from controller.data.source import Order, Source
from controller.types import Batch

_STEPS_DRAWN_AT_ONCE = 64
_MAX_READS_UNTUNED = 16  # Without its tuner, tf.data reads a batch on each core, up to this many.
_LAST_STEP = 2**62
# Evaluation sees the same examples whatever the experiment's seed, so that runs compare.
_EVALUATION_SEED = -1


@dataclasses.dataclass(frozen=True)
class Stream:
    """A source's endless training batches, which can be read from any step.

    A step's global batch is the same for any `num_shards`. This is one shard's slice of it.
    """

    source: Source
    order: Order
    batch_size: int
    seed: int
    shard_index: int = 0
    num_shards: int = 1

    def read(self, first: int | tf.Tensor, count: int | tf.Tensor) -> Batch:
        """Returns the examples of `count` steps from step `first` on, as one long batch."""
        indices, positions = self._draw(first, count)
        return sources.read(self.source, indices, _seeds(positions, self.seed))

    def ids(self, first: int | tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
        """Returns what `gather` takes for each of `count` steps: [count, batch_size]."""
        indices, _ = self._draw(first, count)
        return tf.reshape(sources.ids_of(self.source, indices), [-1, self.batch_size])

    def describe(self, step: int, row: int) -> str:
        """Names an example of the batch that follows `step` steps."""
        indices, _ = self._draw(step, 1)
        return sources.describe(self.source, int(indices[row]))

    def gather(self, ids: tf.Tensor) -> Batch:
        """Returns the examples with these `ids`. The source must be in memory."""
        return sources.gather(self.source, ids)

    def batches(self, first: int) -> tf.data.Dataset:
        """Returns a pipeline of the batches from step `first` on, which reads ahead."""

        def draw(step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices, positions = self._draw(step, _STEPS_DRAWN_AT_ONCE)
            shape = [_STEPS_DRAWN_AT_ONCE, self.batch_size]
            return tf.reshape(indices, shape), tf.reshape(positions, shape)

        draws = tf.data.Dataset.range(first, _LAST_STEP, _STEPS_DRAWN_AT_ONCE).map(draw).unbatch()
        return _read_ahead(self.source, draws, self.seed)

    def _draw(self, first: int | tf.Tensor, count: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the index in the source, and the position in the stream, of each example."""
        steps = tf.cast(first, tf.int64) + tf.range(tf.cast(count, tf.int64))
        starts = (steps * self.num_shards + self.shard_index) * self.batch_size
        positions = tf.reshape(starts[:, None] + tf.range(self.batch_size, dtype=tf.int64), [-1])
        indices = sources.in_python(
            lambda at: self.order(at, self.seed).astype(np.int64),
            inputs=[positions],
            dtype=tf.int64,
            shape=positions.shape,
        )
        return indices, positions


class Shuffles:
    """Keeps an idle iterator over each of a pipeline's shuffles, and of its sources of keys.

    A `shuffle` counts its epochs in a resource that all its iterators share. Near the end of an
    epoch the pipeline has already dropped the shuffle's iterator, so saving the pipeline alone
    loses that count, and the next epoch comes in another order. An idle iterator always has it.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._datasets = list(map(started_late, tf_data_private.epoch_counters_in(dataset)))
        self._idle = list(map(iter, self._datasets))
        self._marked = self.save()

    def __len__(self) -> int:
        return len(self._idle)

    def save(self) -> list[tf.Tensor]:
        """Returns a tensor for each shuffle, which holds its count of epochs."""
        return [tf_data_private.serialize_iterator(idle) for idle in self._idle]

    def restore(self, counts: Iterable[tf.Tensor]) -> None:
        """Puts back the counts that `save` returned."""
        for idle, count in zip(self._idle, counts, strict=True):
            tf_data_private.restore_iterator(idle, count)

    def pass_epochs(self, count: int) -> None:
        """Counts epochs without reading them. A shuffle counts one for each iterator over it."""
        for dataset in self._datasets * count:
            iter(dataset)

    def mark(self) -> None:
        """Remembers the present counts for `rewind`."""
        self._marked = self.save()

    def rewind(self) -> None:
        """Goes back to the mark, so that no reader's order depends on how far others have read."""
        self.restore(self._marked)


def queue_for_unfinished_iterators(dataset: tf.data.Dataset) -> collections.deque[tf.data.Iterator]:
    """Returns a queue that keeps the last few unfinished iterators until they stop reading ahead.

    A `prefetch` that is dropped in mid-read reports the end of the data. A `cache()` after it then
    takes the few batches that it has for all, in every later pass.
    """
    has_cache_in_memory = "" in tf_data_private.cache_files(dataset)
    return collections.deque(maxlen=3 if has_cache_in_memory else 0)


def started_late(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Makes its iterators read nothing until they are asked, so nothing runs ahead of a restore."""
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)


def one_pass(source: Source, batch_size: int, first: int = 0, stride: int = 1) -> tf.data.Dataset:
    """Returns a pipeline that yields every example once, in order.

    Of its batches, it keeps every `stride`th from number `first` on.
    """
    indices = tf.data.Dataset.range(len(source)).batch(batch_size).shard(stride, first)
    return _read_ahead(source, indices.map(lambda batch: (batch, batch)), _EVALUATION_SEED)


def read_batch_of_pass(source: Source, batch_size: int, number: int | tf.Tensor) -> Batch:
    """Returns what `one_pass` yields as batch `number`."""
    start = tf.cast(number, tf.int64) * batch_size
    indices = tf.range(start, tf.minimum(start + batch_size, len(source)))
    return sources.read(source, indices, _seeds(indices, _EVALUATION_SEED))


def on_its_own_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Gives the pipeline a thread pool of its own, unless it has one.

    On TensorFlow's shared threads, reads that hang would hold up a step that is half taken.
    """
    if dataset.options().threading.private_threadpool_size is not None:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # This means a thread for each core.
    return dataset.with_options(options)


def _read_ahead(source: Source, draws: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """Returns a pipeline that reads a batch for each (indices, positions) of `draws`."""

    @tf.autograph.experimental.do_not_convert
    def read(indices: tf.Tensor, positions: tf.Tensor) -> Batch:
        return sources.read(source, indices, _seeds(positions, seed))

    batches = draws.map(read, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    options = tf.data.Options()  # The tuner times every op, which a small map feels.
    options.autotune.enabled = (os.cpu_count() or 1) > _MAX_READS_UNTUNED
    return on_its_own_threads(batches.prefetch(2).with_options(options))


def _seeds(positions: tf.Tensor, seed: int) -> tf.Tensor:
    """Returns the stateless seed (seed, position) for each position."""
    return tf.stack([tf.zeros_like(positions) + seed, positions], axis=1)
