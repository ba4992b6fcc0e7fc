"""One pass over a split."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.data import pipelines
from controller.data.source import Source
from controller.runners.feeds import first_batch


class Pass:
    def __init__(self, split: str, inputs: Source | tf.data.Dataset, batch_size: int) -> None:
        self.split = split
        self._inputs, self._batch_size = inputs, batch_size
        is_source = isinstance(inputs, Source)
        self.dataset: tf.data.Dataset = (
            pipelines.one_pass(inputs, batch_size) if is_source else inputs
        )

    def __iter__(self) -> Iterator[Any]:
        """Yields at least one batch. If an example cannot be read, the error names it."""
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
