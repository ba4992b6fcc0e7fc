"""Turns a source into batches."""

import collections
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from controller.compat import tf_private
from controller.data import source as sources
from controller.data.source import Order, Source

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

    def read(self, first: Any, count: Any) -> Any:
        """The examples of `count` steps from step `first` on, as one long batch."""
        indices, positions = self._draw(first, count)
        return sources.read(self.source, indices, _seeds(positions, self.seed))

    def ids(self, first: Any, count: Any) -> tf.Tensor:
        """What `gather` takes for each of `count` steps: [count, batch_size]."""
        indices, _ = self._draw(first, count)
        return tf.reshape(sources.ids_of(self.source, indices), [-1, self.batch_size])

    def describe(self, step: int, row: int) -> str:
        """Names an example of the batch that follows `step` steps."""
        return sources.describe(self.source, int(self._draw(step, 1)[0][row]))

    def gather(self, ids: tf.Tensor) -> Any:
        """For a source in memory."""
        return sources.gather(self.source, ids)

    def batches(self, first: int) -> tf.data.Dataset:
        def draw(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
            drawn = self._draw(step, _STEPS_DRAWN_AT_ONCE)
            return tuple(
                tf.reshape(each, [_STEPS_DRAWN_AT_ONCE, self.batch_size]) for each in drawn
            )

        draws = tf.data.Dataset.range(first, _LAST_STEP, _STEPS_DRAWN_AT_ONCE).map(draw).unbatch()
        return _read_ahead(self.source, draws, self.seed)

    def _draw(self, first: Any, count: Any) -> tuple[tf.Tensor, tf.Tensor]:
        steps = tf.cast(first, tf.int64) + tf.range(tf.cast(count, tf.int64))
        starts = (steps * self.num_shards + self.shard_index) * self.batch_size
        positions = tf.reshape(starts[:, None] + tf.range(self.batch_size, dtype=tf.int64), [-1])
        indices = sources.in_python(
            lambda at: self.order(at, self.seed).astype(np.int64),
            [positions],
            tf.int64,
            positions.shape,
        )
        return indices, positions


class Shuffles:
    """Keeps an idle iterator over each of a pipeline's shuffles.

    A `shuffle` counts its epochs in a resource that all its iterators share. Near the end of an
    epoch the pipeline has already dropped the shuffle's iterator, so saving the pipeline alone
    loses that count, and the next epoch comes in another order. An idle iterator always has it.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._datasets = [started_late(each) for each in tf_private.shuffles_in(dataset)]
        self._idle = list(map(iter, self._datasets))
        self.mark()

    def __len__(self) -> int:
        return len(self._idle)

    def save(self) -> list[tf.Tensor]:
        return [tf_private.serialize_iterator(idle, exact=False) for idle in self._idle]

    def restore(self, counts: Iterable[tf.Tensor]) -> None:
        for idle, count in zip(self._idle, counts, strict=True):
            tf_private.restore_iterator(idle, count)

    def pass_epochs(self, count: int) -> None:
        """Counts epochs without reading them. A shuffle counts one for each iterator over it."""
        for dataset in self._datasets * count:
            iter(dataset)

    def mark(self) -> None:
        self._marked = self.save()

    def rewind(self) -> None:
        """To the mark, or the next reader's order would depend on how far others had read."""
        self.restore(self._marked)


def place_for_left_iterators(dataset: tf.data.Dataset) -> collections.deque[tf.data.Iterator]:
    """Keeps the last few that were not read to their end, until they have stopped reading ahead.

    A `prefetch` that is dropped in mid-read reports the end of the data. A `cache()` after it then
    takes the few batches that it has for all, in every later pass.
    """
    return collections.deque(maxlen=3 if "" in tf_private.cache_files(dataset) else 0)


def started_late(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Its iterators read nothing until they are asked, so nothing runs ahead of a restore."""
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)


def one_pass(source: Source, batch_size: int, first: int = 0, stride: int = 1) -> tf.data.Dataset:
    """Every example once, in order. Or of those batches, every `stride`th from the `first`."""
    indices = tf.data.Dataset.range(len(source)).batch(batch_size).shard(stride, first)
    return _read_ahead(source, indices.map(lambda batch: (batch, batch)), _EVALUATION_SEED)


def read_batch_of_pass(source: Source, batch_size: int, number: Any) -> Any:
    """What `one_pass` yields as batch `number`."""
    start = tf.cast(number, tf.int64) * batch_size
    indices = tf.range(start, tf.minimum(start + batch_size, len(source)))
    return sources.read(source, indices, _seeds(indices, _EVALUATION_SEED))


def on_its_own_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """On TensorFlow's shared threads, reads that hang would hold up a step that is half taken."""
    if dataset.options().threading.private_threadpool_size is not None:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # One for each core.
    return dataset.with_options(options)


def _read_ahead(source: Source, draws: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    @tf.autograph.experimental.do_not_convert
    def read(indices: tf.Tensor, positions: tf.Tensor) -> Any:
        return sources.read(source, indices, _seeds(positions, seed))

    batches = draws.map(read, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    options = tf.data.Options()  # The tuner times every op, which a small map feels.
    options.autotune.enabled = (os.cpu_count() or 1) > _MAX_READS_UNTUNED
    return on_its_own_threads(batches.prefetch(2).with_options(options))


def _seeds(positions: tf.Tensor, seed: int) -> tf.Tensor:
    return tf.stack([tf.zeros_like(positions) + seed, positions], axis=1)
