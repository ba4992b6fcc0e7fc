"""One pass over a split."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.data import pipelines
from controller.data.source import Source, is_in_memory
from controller.runners.feeds import first_batch


class Pass:
    def __init__(self, split: str, inputs: Source | tf.data.Dataset, batch_size: int) -> None:
        self.split = split
        self._inputs, self._batch_size = inputs, batch_size
        self.dataset: tf.data.Dataset = inputs
        self._gather = None
        if isinstance(inputs, Source):
            self.dataset = pipelines.one_pass(inputs, batch_size)
            self._gather = (
                pipelines.pass_reader(inputs, batch_size) if is_in_memory(inputs) else None
            )

    def __iter__(self) -> Iterator[Any]:
        """Yields at least one batch. If an example cannot be read, the error names it."""
        if self._gather:  # Starting a tf.data iterator takes longer than scoring a small split.
            yield from map(self._gather, range(math.ceil(len(self._inputs) / self._batch_size)))
            return
        iterator = iter(self.dataset)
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
