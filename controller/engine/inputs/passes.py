"""One pass over a split."""

import functools
import itertools
import logging
import math
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.compat import tf_private
from controller.compat.keras_compat import PY_DATASETS
from controller.data import pipelines
from controller.data import source as sources
from controller.data.source import Source
from controller.engine import checksums
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.feeds import first_batch
from controller.engine.inputs.py_datasets import PyDatasetReader, is_equal
from controller.support.abandoning import Caller

_log = logging.getLogger("epicycle")

# After these stages, endless input is still endless.
_PASSING_ALL = ("Batch", "Filter", "Map", "Options", "PaddedBatch", "Prefetch", "Shuffle")


class Pass:
    """Yields at least one batch."""

    split: str
    spec: Any
    batch_size: int
    num_batches: int | None  # None if it is not known.
    is_endless = has_cache_file = False
    source: Source | None = None

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def dealt(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Any, int]]:
        """Of every `count` batches: the one at `index` or None, and a checksum of them all.

        Only a source can skip the others. A checksum shows whether all readers see the same ones.
        """
        batches = itertools.islice(self, limit)
        while row := list(itertools.islice(batches, count)):
            yield row[index] if index < len(row) else None, _checksum(row) if count > 1 else 0

    @functools.cached_property
    def sample(self) -> Any:
        return next(iter(self))

    @functools.cached_property
    def digest(self) -> str:
        return "pipeline" if self.source is None else sources.digest(self.source)

    def suspect(self, number: int, batch: Any = None) -> Suspect:
        """Batch `number`, which a source can read again."""
        name, source = f"batch {number} of the {self.split!r} split", self.source
        if source is None:
            return Suspect(batch, name)
        return Suspect(
            pipelines.read_batch_of_pass(source, self.batch_size, number),
            name,
            lambda row: (
                f"{sources.describe(source, number * self.batch_size + row)} ({self.split})"
            ),
        )


def make_pass(split: str, inputs: Any, batch_size: int) -> Pass:
    if isinstance(inputs, PY_DATASETS):
        return _PyDatasetPass(split, inputs, batch_size)
    is_in_memory = isinstance(inputs, Source) and sources.is_in_memory(inputs)
    return (MemoryPass if is_in_memory else PipelinePass)(split, inputs, batch_size)


class MemoryPass(Pass):
    """Does without tf.data, whose iterator takes longer to start than a small split to score."""

    def __init__(self, split: str, source: Source, batch_size: int) -> None:
        self.split, self.batch_size = split, batch_size
        self.source = self._source = source
        self.num_batches: int = math.ceil(len(source) / batch_size)
        self.num_full_batches = len(source) // batch_size
        self._ids = sources.ids_of(source, tf.range(len(source), dtype=tf.int64))
        self.spec = tf.nest.map_structure(
            lambda rows: tf.TensorSpec([None, *rows.shape[1:]], rows.dtype), self.read(0)
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(self.num_batches))

    def dealt(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Any, int]]:
        return ((self.read(number), 0) for number in range(self.num_batches)[index:limit:count])

    def read(self, number: Any) -> Any:
        start = number * self.batch_size
        with tf.device("cpu:0"):
            return sources.gather(self._source, self._ids[start : start + self.batch_size])

    def read_block(self, first: tf.Tensor, size: int) -> Any:
        """Stacks `size` batches, with the last example as padding."""
        places = first * self.batch_size + tf.range(size * self.batch_size, dtype=tf.int64)
        places = tf.minimum(tf.reshape(places, [size, self.batch_size]), len(self._source) - 1)
        with tf.device("cpu:0"):
            return sources.gather(self._source, tf.gather(self._ids, places))


class PipelinePass(Pass):
    def __init__(self, split: str, inputs: Source | tf.data.Dataset, batch_size: int) -> None:
        self.split, self.batch_size = split, batch_size
        if isinstance(inputs, Source):
            self.source, inputs = inputs, pipelines.one_pass(inputs, batch_size)
        self._dataset = pipelines.on_its_own_threads(inputs)
        self.spec, self._shuffles = self._dataset.element_spec, pipelines.Shuffles(inputs)
        self.has_cache_file = any(tf_private.cache_files(inputs))
        self._left = pipelines.place_for_left_iterators(inputs)
        if self._left.maxlen:
            weakref.finalize(self, Caller().let_go, self._left.clear).atexit = False
        size = int(self._dataset.cardinality())
        self.is_endless = size == tf.data.INFINITE_CARDINALITY or _repeats_for_ever(inputs)
        self.num_batches = size if size >= 0 else None
        self._shards: dict[tuple[int, int], tf.data.Dataset] = {}

    def dealt(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Any, int]]:
        if self.source is None or count == 1:
            yield from super().dealt(index, count, limit)
            return
        if (shard := (index, count)) not in self._shards:
            self._shards[shard] = pipelines.one_pass(self.source, self.batch_size, *shard)
        own = None if limit is None else len(range(index, limit, count))
        yield from ((batch, 0) for batch in itertools.islice(self._shards[shard], own))

    def start(self) -> tf.data.Iterator:
        self._shuffles.rewind()  # Or a score would depend on how many passes came before.
        self._left.append(iterator := iter(self._dataset))
        return iterator

    def close(self, iterator: tf.data.Iterator) -> None:
        """For one that a traceback holds, which would keep its cache file locked."""
        if not self._left.maxlen:
            tf_private.close_iterator(iterator, self._dataset)

    def __iter__(self) -> Iterator[Any]:
        """If an example cannot be read, the error names it."""
        iterator = self.start()
        for number in itertools.count():
            try:
                batch = next(iterator, None) if number else first_batch(iterator, self.split)
            except tf.errors.OpError:
                self.suspect(number)
                raise
            if batch is None:
                return
            if number == 0:  # A second reader, beside this one, would find a cache file locked.
                self.sample = batch
            yield batch


class _PyDatasetPass(Pass):
    def __init__(self, split: str, dataset: Any, batch_size: int) -> None:
        self.split, self.batch_size = split, batch_size
        self._reader = PyDatasetReader(dataset, split, seed=0)
        self.spec, self.sample = self._reader.spec, self._reader.sample
        self.num_batches = self._reader.num_batches
        self.is_endless, self._has_warned = self.num_batches is None, False

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._reader.epoch(0)):
            if number == 0 and not (self._has_warned or is_equal(batch, self.sample)):
                self._has_warned = True
                _log.warning(
                    "The %r PyDataset gives other batches in each pass. Unless every pass has all "
                    "its examples, a restart changes its scores. Do not shuffle it.",
                    self.split,
                )
            yield batch


def _repeats_for_ever(dataset: tf.data.Dataset) -> bool:
    """A `filter` or a reader of files hides that from `cardinality`."""
    for stage in tf_private.describe_stages(dataset):  # From the last.
        if stage.kind == "Repeat" and stage.settings["count"] < 0:
            return True
        if stage.kind not in _PASSING_ALL:
            return False
    return False


def _checksum(batches: Any) -> int:
    leaves = (each for each in tf.nest.flatten(batches, expand_composites=True) if each is not None)
    return checksums.of_tensors(leaves)
