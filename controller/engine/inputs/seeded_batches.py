"""Reads a `keras.utils.PyDataset` or `Sequence`, in order, so that a restart can repeat it."""

import itertools
import logging
from collections.abc import Generator, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from controller.data import columns
from controller.errors import ConfigError
from controller.support import generators
from controller.types import Batch, Nest, PyDataset

_log = logging.getLogger("epicycle")

# These stand for a batch's index in the seeds of `on_epoch_begin` and `on_epoch_end`.
_BEGINNING = -1
_END = -2


class SeededBatches:
    """Seeds NumPy's and Python's global generators for each call, by the epoch and the index.

    Attributes:
      spec: From its first two batches and its last. An axis on which they differ may vary.
      sample: Its first batch.
      last_index: The index of the batch that was last read.
    """

    def __init__(self, dataset: PyDataset, split: str, seed: int) -> None:
        self._dataset = dataset
        self._split = split
        self._seed = seed
        self.last_index = 0
        if self.num_batches == 0:
            raise ConfigError(f"The {split!r} data set is empty.")
        last = (self.num_batches or 2) - 1
        samples = [self._read(0, index) for index in sorted({0, min(1, last), last})]
        self.sample = samples[0]
        self.spec = tf.nest.map_structure(_common_spec, *samples)
        is_keras3 = isinstance(dataset, keras.utils.PyDataset)
        if is_keras3 and (dataset.workers > 1 or dataset.use_multiprocessing):
            _log.warning(
                "A PyDataset's workers and use_multiprocessing have no effect: each batch is read "
                "when its step needs it. To read ahead, use a source or tf.data."
            )

    @property
    def num_batches(self) -> int | None:
        """The batches in an epoch, or None if it never ends."""
        return length_of(self._dataset)

    def repeats_itself(self) -> bool:
        """Returns whether reading the first batch again gives the same values."""
        return is_equal(self._read(0, 0), self.sample)

    def for_ever(self, first: int = 0) -> Iterator[Batch]:
        """Yields the run's batches from `first` on. Earlier epochs begin and end, unread."""
        for epoch in itertools.count():
            first = yield from self.epoch(epoch, first)

    def epoch(self, epoch: int, first: int = 0) -> Generator[Batch, None, int]:
        """Yields its batches from `first` on, and returns how many are still to be skipped."""
        self._call("on_epoch_begin", epoch, _BEGINNING)
        count = self.num_batches
        if count == 0:
            raise ConfigError(f"The {self._split!r} data set is empty in epoch {epoch}.")
        indices = itertools.count(first) if count is None else range(first, count)
        for index in indices:
            batch = self._checked(self._read(epoch, index))
            if index + 1 == count:  # It ends now, since no step may follow.
                self._call("on_epoch_end", epoch, _END)
            yield batch
        assert count is not None
        if first >= count:
            self._call("on_epoch_end", epoch, _END)
        return max(first - count, 0)

    def passes(self) -> Iterator[Iterator[Batch]]:
        """Yields one evaluation's batches after another.

        If a batch depends on its index alone, they all read one epoch, which never ends. Otherwise
        a shuffle in `on_epoch_end` would make each score depend on how many came before it.
        """
        if self.num_batches is None or not self.repeats_itself():
            while True:
                yield self.epoch(0)
        self._call("on_epoch_begin", 0, _BEGINNING)
        while True:
            yield (self._checked(self._read(0, index)) for index in range(self.num_batches))

    def _call(self, method: str, epoch: int, index: int) -> None:
        if hasattr(self._dataset, method):
            with generators.seeded(self._seed, epoch, index):
                getattr(self._dataset, method)()

    def _read(self, epoch: int, index: int) -> Batch:
        self.last_index = index
        with generators.seeded(self._seed, epoch, index):
            batch = self._dataset[index]
        if isinstance(batch, tuple | list) and len(batch) == 3 and batch[2] is None:
            batch = batch[:2]  # It has no sample weights.
        return _to_tensors(tuple(batch) if isinstance(batch, list) else batch)

    def _checked(self, batch: Batch) -> Batch:
        for spec, leaf in zip(tf.nest.flatten(self.spec), tf.nest.flatten(batch), strict=True):
            if not spec.is_compatible_with(leaf):
                raise ConfigError(
                    f"Batch {self.last_index} of the {self._split!r} PyDataset has "
                    f"{leaf.dtype.name} of shape {leaf.shape}, where its first two and its last "
                    f"have {spec.dtype.name} of shape {spec.shape}. Pad or convert it."
                )
        return batch


def length_of(dataset: PyDataset) -> int | None:
    """Returns the batches in an epoch, or None if it never ends."""
    is_keras3 = isinstance(dataset, keras.utils.PyDataset)
    return dataset.num_batches if is_keras3 else len(dataset)


def is_equal(first: Batch, second: Batch) -> bool:
    """Returns whether two batches have the same bits."""
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    return all(tf.io.serialize_tensor(a) == tf.io.serialize_tensor(b) for a, b in pairs)


def _to_tensors(nest: Nest) -> Nest:
    """Copies arrays into tensors, since `on_epoch_end` may shuffle them in place."""
    if isinstance(nest, Mapping):
        return {key: _to_tensors(value) for key, value in nest.items()}
    is_list_of_arrays = isinstance(nest, list) and all(getattr(item, "ndim", 0) for item in nest)
    if isinstance(nest, tuple) or is_list_of_arrays:  # Either is several inputs.
        return tuple(map(_to_tensors, nest))
    dense = nest.toarray() if hasattr(nest, "toarray") else nest
    array = columns.to_array(dense, "batch")
    dtype = np.float32 if array.dtype == np.float64 else array.dtype
    with tf.device("cpu:0"):
        return tf.constant(array.astype(dtype))


def _common_spec(first: tf.Tensor, *others: tf.Tensor) -> tf.TensorSpec:
    """Returns a spec that all of these fit, with any batch size."""
    shape = first.shape
    for other in others:
        shape = shape.most_specific_compatible_shape(other.shape)
    return tf.TensorSpec([None, *shape[1:]] if shape.rank else shape, first.dtype)
