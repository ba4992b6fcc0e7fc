"""One pass over a split."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.data import pipelines
from controller.data import source as sources
from controller.data.source import Source
from controller.engine.feeds import first_batch


class Pass:
    """Yields at least one batch."""

    split: str
    spec: Any
    is_endless = False

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


def make_pass(split: str, inputs: Source | tf.data.Dataset, batch_size: int) -> Pass:
    is_in_memory = isinstance(inputs, Source) and sources.is_in_memory(inputs)
    return (MemoryPass if is_in_memory else _PipelinePass)(split, inputs, batch_size)


class MemoryPass(Pass):
    """Does without tf.data, whose iterator takes longer to start than a small split to score."""

    def __init__(self, split: str, source: Source, batch_size: int) -> None:
        self.split, self._source, self._batch_size = split, source, batch_size
        self.num_batches = math.ceil(len(source) / batch_size)
        self._ids = sources.ids_of(source, tf.range(len(source), dtype=tf.int64))
        self.spec = tf.nest.map_structure(
            lambda rows: tf.TensorSpec([None, *rows.shape[1:]], rows.dtype), self.read(0)
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(self.num_batches))

    def read(self, number: Any) -> Any:
        start = number * self._batch_size
        with tf.device("cpu:0"):
            return sources.gather(self._source, self._ids[start : start + self._batch_size])


class _PipelinePass(Pass):
    def __init__(self, split: str, inputs: Source | tf.data.Dataset, batch_size: int) -> None:
        self.split, self._inputs, self._batch_size = split, inputs, batch_size
        self._dataset: tf.data.Dataset = inputs
        if isinstance(inputs, Source):
            self._dataset = pipelines.one_pass(inputs, batch_size)
        self.spec = self._dataset.element_spec
        self.is_endless = bool(self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    def __iter__(self) -> Iterator[Any]:
        """If an example cannot be read, the error names it."""
        iterator = iter(self._dataset)
        for number in itertools.count():
            try:
                batch = next(iterator, None) if number else first_batch(iterator, self.split)
            except tf.errors.OpError:
                if isinstance(self._inputs, Source):
                    pipelines.read_batch_of_pass(self._inputs, self._batch_size, number)
                raise
            if batch is None:
                return
            yield batch
