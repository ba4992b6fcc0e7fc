"""Reads a source, whose batch at a step depends only on the seed and that step."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np
import tensorflow as tf

from controller.cluster.workers import Workers
from controller.data import pipelines
from controller.data import source as sources
from controller.data.pipelines import Stream
from controller.data.sampling import Sampler
from controller.data.source import Source
from controller.engine.inputs import blocks
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.base import Input
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.pipelines import PipelinePassReader
from controller.engine.inputs.reader import Gathered, PassReader, TrainingReader
from controller.errors import ConfigError
from controller.fingerprints import inputs as fingerprints
from controller.support.abandoning import Abandoned
from controller.task import InputContext
from controller.types import Batch

_BYTES_TO_DRAW = 64  # For each example: its position, its seed and the shuffle's working.


class SourceInput(Input):
    """A source, such as `controller.data.from_arrays` gives."""

    source: Source

    def __init__(self, source: Source) -> None:
        self.source = source

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        stream = Stream(
            self.source,
            sources.order_of(self.source, sampler),
            context.batch_size,
            context.seed,
            context.shard_index,
            context.num_shards,
        )
        if sources.is_in_memory(self.source):
            return _MemoryTrainingReader(stream)
        return _PrefetchingTrainingReader(stream)

    def one_pass(self, split: str, batch_size: int) -> PassReader:
        if sources.is_in_memory(self.source):
            return _MemoryPassReader(split, self.source, batch_size)
        return _PrefetchingPassReader(split, self.source, batch_size)

    def fingerprint(self, split: str) -> fingerprints.Examples:
        return fingerprints.of_source(self.source)

    def count_batches(self, batch_size: int) -> Fraction:
        return Fraction(len(self.source), batch_size)

    def shard_for_worker(self, workers: Workers) -> Input:
        """Returns itself, since its reader takes only this worker's share in any case."""
        return self


class _SourceTrainingReader(TrainingReader):
    """Its position is the step, so there is nothing to save."""

    can_seek = True
    gives_blocks = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.batch_size)
        self._stream = stream
        causes = (storage.inexact for storage in sources.storages_behind(stream.source))
        self.inexact = next(filter(None, causes), None)
        _require_room(stream)
        self.sample = stream.read(0, 1)

    def suspects(self, step: int) -> Iterator[Suspect]:
        # The count may or may not have moved on while the step was failing.
        for taken in range(max(step - 1, 0), step + 1):
            name_of_row = functools.partial(self._stream.describe, taken)
            reading = self.wait.start_read(functools.partial(self._stream.read, taken, 1))
            try:
                batch = self.wait.finish_read(reading, can_be_abandoned=True)
            except Abandoned:  # Saving matters more to a stop than naming an example.
                return
            yield Suspect(batch, f"the batch of step {taken + 1}", name_of_row)


class _MemoryTrainingReader(_SourceTrainingReader):
    """Gathers many steps' batches from memory in one call, with no tf.data and no threads."""

    is_in_memory = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.sample)
        self.block_size = blocks.batches_that_fit(self.sample)

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        return tf.nest.map_structure(
            lambda rows, spec: tf.ensure_shape(rows, spec.shape),
            self._stream.read(position, 1),
            self.spec,
        )

    def gather(self, position: tf.Tensor, at_most: tf.Tensor) -> Gathered:
        count = tf.minimum(at_most, self.block_size)
        stacked = tf.nest.map_structure(
            lambda rows, spec: tf.reshape(rows, [count, *spec.shape]),
            self.wait.timed(lambda: self._stream.read(position, count)),
            self.spec,
        )
        return Gathered(count, functools.partial(blocks.batch_in, stacked))

    def read_block(
        self,
        iterator: tf.data.Iterator | None,
        position: tf.Tensor,
        count: tf.Tensor,
        is_halted: tf.Variable | bool,
    ) -> Block:
        # It is gathered outside XLA, which would hand each step's gather to its threads, and wait.
        ids = tf.pad(self._stream.ids(position, count), [[0, self.block_size - count], [0, 0]])
        ids = tf.ensure_shape(ids, [self.block_size, self.batch_size])
        return Block(self._stream.gather(ids), count, odd=None)


class _PrefetchingTrainingReader(_SourceTrainingReader):
    """Reads files, or applies a source's `map`, ahead of the loop if the source allows that."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.may_read_ahead = not _draws_globally(stream.source)
        self.seek(0)

    def seek(self, step: int) -> None:
        if self.may_read_ahead:
            batches = self._stream.batches(step)
        else:
            steps = tf.data.Dataset.counter(step)
            batches = _read_on_demand(steps, functools.partial(self._stream.read, count=1))
        former = [self.iterator]  # It is dropped on the input thread, since that may hang.
        self.spec = batches.element_spec
        self.iterator = iter(batches)
        self.wait.let_go(former.clear, give_up=lambda: self.wait.is_stop_requested)

    def name_unreadable(self, step: int) -> None:
        # One block has been read and is being taken, and the next is being read.
        for ahead in range(2 * self.block_size):
            self._stream.read(step + ahead, 1)


class _MemoryPassReader(PassReader):
    """Does without tf.data, whose iterator takes longer to start than a small split to score."""

    source: Source
    num_batches: int
    is_in_memory = True
    gives_blocks = True

    def __init__(self, split: str, source: Source, batch_size: int) -> None:
        super().__init__(split, batch_size)
        self.source = source
        self.num_batches = math.ceil(len(source) / batch_size)
        self._ids = sources.ids_of(source, tf.range(len(source), dtype=tf.int64))
        self.spec = tf.nest.map_structure(
            lambda rows: tf.TensorSpec([None, *rows.shape[1:]], rows.dtype), self.read(None, 0)
        )

    def __iter__(self) -> Iterator[Batch]:
        return (self.read(None, number) for number in range(self.num_batches))

    def share(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Batch, int]]:
        numbers = range(self.num_batches)[index:limit:count]
        return ((self.read(None, number), 0) for number in numbers)

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        start = position * self.batch_size
        with tf.device("cpu:0"):
            return sources.gather(self.source, self._ids[start : start + self.batch_size])

    def read_block(
        self,
        iterator: tf.data.Iterator | None,
        position: tf.Tensor,
        count: tf.Tensor,
        is_halted: tf.Variable | bool,
    ) -> Block:
        offsets = tf.range(self.block_size * self.batch_size, dtype=tf.int64)
        rows = tf.reshape(position * self.batch_size + offsets, [self.block_size, self.batch_size])
        rows = tf.minimum(rows, len(self.source) - 1)  # The last example is the padding.
        with tf.device("cpu:0"):
            stacked = sources.gather(self.source, tf.gather(self._ids, rows))
        full_batches = len(self.source) // self.batch_size
        length = tf.minimum(count, full_batches - position)
        short_batch = tf.cond(
            length < count,
            lambda: tf.experimental.Optional.from_value(self.read(None, position + length)),
            lambda: tf.experimental.Optional.empty(self.spec),
        )
        return Block(stacked, length, short_batch)

    def suspect(self, number: int, batch: Batch = None) -> Suspect:
        return _read_again(self, self.source, number)


class _PrefetchingPassReader(PipelinePassReader):
    """Reads a source through a pipeline of Epicycle's own, which can skip and name examples."""

    source: Source

    def __init__(self, split: str, source: Source, batch_size: int) -> None:
        super().__init__(split, _one_pass(source, batch_size), batch_size)
        self.source = source
        self._shards: dict[tuple[int, int], tf.data.Dataset] = {}

    def share(self, index: int, count: int, limit: int | None) -> Iterator[tuple[Batch, int]]:
        if count == 1:
            yield from super().share(index, count, limit)
            return
        shard = index, count
        if shard not in self._shards:
            self._shards[shard] = _one_pass(self.source, self.batch_size, index, count)
        own_limit = None if limit is None else len(range(index, limit, count))
        for batch in itertools.islice(self._shards[shard], own_limit):
            yield batch, 0

    def suspect(self, number: int, batch: Batch = None) -> Suspect:
        return _read_again(self, self.source, number)


def _draws_globally(source: Source) -> bool:
    return any(storage.draws_globally for storage in sources.storages_behind(source))


def _one_pass(source: Source, batch_size: int, first: int = 0, stride: int = 1) -> tf.data.Dataset:
    """Returns what `pipelines.one_pass` does, but reads ahead only if the source allows that."""
    if not _draws_globally(source):
        return pipelines.one_pass(source, batch_size, first, stride)
    numbers = tf.data.Dataset.range(first, math.ceil(len(source) / batch_size), stride)
    read = functools.partial(pipelines.read_batch_of_pass, source, batch_size)
    return _read_on_demand(numbers, read)


def _read_on_demand(
    numbers: tf.data.Dataset, read: Callable[[tf.Tensor], Batch]
) -> tf.data.Dataset:
    """Returns a pipeline that reads each batch only while the loop is waiting for it.

    A read ahead would share the global generators with the hooks, or with a model being built.
    """
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    batches = numbers.map(tf.autograph.experimental.do_not_convert(lambda number: read(number)))
    return pipelines.on_its_own_threads(batches.with_options(options))


def _read_again(reader: PassReader, source: Source, number: int) -> Suspect:
    """Reads a batch of a pass by itself. If an example cannot be read, the error names it."""

    def name_of_row(row: int) -> str:
        return f"{sources.describe(source, number * reader.batch_size + row)} ({reader.split})"

    batch = pipelines.read_batch_of_pass(source, reader.batch_size, number)
    return Suspect(batch, f"batch {number} of the {reader.split!r} split", name_of_row)


def _require_room(stream: Stream) -> None:
    """Refuses a batch that is larger than memory, which would get the process killed."""
    example = dataclasses.replace(stream, batch_size=1).read(0, 1)
    leaves = tf.nest.flatten(example, expand_composites=True)
    size = stream.batch_size * (_BYTES_TO_DRAW + sum(np.asarray(leaf).nbytes for leaf in leaves))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise ConfigError(
            f"A batch of {stream.batch_size:,} examples takes {size / 1e9:,.0f} GB, and this "
            f"machine has {memory / 1e9:,.0f}. Lower Experiment.batch_size.",
            setting="Experiment.batch_size",
        )
