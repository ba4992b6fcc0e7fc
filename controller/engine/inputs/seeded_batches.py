"""Reads a `keras.utils.PyDataset` or `Sequence`, in order, so that a restart can repeat it."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from controller.data import columns
from controller.errors import ConfigError
from controller.support import generators

_log = logging.getLogger("epicycle")

_BEGINNING, _END = -1, -2


class SeededBatches:
    """Seeds NumPy's and Python's global generators for each call, by the epoch and the index.

    Attributes:
      spec: From its first two batches and its last. An axis on which they differ may vary.
    """

    def __init__(self, dataset: Any, split: str, seed: int) -> None:
        self._dataset, self._split, self._seed = dataset, split, seed
        self.last_index = 0
        if self.num_batches == 0:
            raise ConfigError(f"The {split!r} data set is empty.")
        indices = sorted({0, min(1, last := (self.num_batches or 2) - 1), last})
        self.sample, *others = (self._read(0, index) for index in indices)
        self.spec = tf.nest.map_structure(_common_spec, self.sample, *others)
        if isinstance(dataset, keras.utils.PyDataset) and (
            dataset.workers > 1 or dataset.use_multiprocessing
        ):
            _log.warning(
                "A PyDataset's workers and use_multiprocessing have no effect: each batch is read "
                "when its step needs it. To read ahead, use a source or tf.data."
            )

    @property
    def num_batches(self) -> int | None:
        """None if it never ends."""
        is_keras3 = isinstance(self._dataset, keras.utils.PyDataset)
        return self._dataset.num_batches if is_keras3 else len(self._dataset)

    def repeats_itself(self) -> bool:
        return is_equal(self._read(0, 0), self.sample)

    def for_ever(self, first: int = 0) -> Iterator[Any]:
        """From batch `first` of the run on. Earlier epochs begin and end, but are not read."""
        for epoch in itertools.count():
            first = yield from self.epoch(epoch, first)

    def epoch(self, epoch: int, first: int = 0) -> Any:
        """Yields its batches from `first` on, and returns how many are still to be skipped."""
        self._call("on_epoch_begin", epoch, _BEGINNING)
        if (count := self.num_batches) == 0:
            raise ConfigError(f"The {self._split!r} data set is empty in epoch {epoch}.")
        for index in itertools.count(first) if count is None else range(first, count):
            batch = self._checked(self._read(epoch, index))
            if index + 1 == count:  # Now, since no step may follow.
                self._call("on_epoch_end", epoch, _END)
            yield batch
        assert count is not None
        if first >= count:
            self._call("on_epoch_end", epoch, _END)
        return max(first - count, 0)

    def _call(self, method: str, epoch: int, index: int) -> None:
        if hasattr(self._dataset, method):
            with generators.seeded(self._seed, epoch, index):
                getattr(self._dataset, method)()

    def _read(self, epoch: int, index: int) -> Any:
        self.last_index = index
        with generators.seeded(self._seed, epoch, index):
            batch = self._dataset[index]
        if isinstance(batch, tuple | list) and len(batch) == 3 and batch[2] is None:
            batch = batch[:2]
        return _to_tensors(tuple(batch) if isinstance(batch, list) else batch)

    def _checked(self, batch: Any) -> Any:
        for spec, leaf in zip(tf.nest.flatten(self.spec), tf.nest.flatten(batch), strict=True):
            if not spec.is_compatible_with(leaf):
                raise ConfigError(
                    f"Batch {self.last_index} of the {self._split!r} PyDataset has "
                    f"{leaf.dtype.name} of shape {leaf.shape}, where its first two and its last "
                    f"have {spec.dtype.name} of shape {spec.shape}. Pad or convert it."
                )
        return batch


def is_equal(first: Any, second: Any) -> bool:
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    return all(tf.io.serialize_tensor(a) == tf.io.serialize_tensor(b) for a, b in pairs)


def _to_tensors(nest: Any) -> Any:
    """Copies, since `on_epoch_end` may shuffle in place. A list of arrays is several inputs."""
    if isinstance(nest, Mapping):
        return {key: _to_tensors(value) for key, value in nest.items()}
    is_list_of_arrays = isinstance(nest, list) and all(getattr(each, "ndim", 0) for each in nest)
    if isinstance(nest, tuple) or is_list_of_arrays:
        return tuple(map(_to_tensors, nest))
    array = columns.to_array(nest.toarray() if hasattr(nest, "toarray") else nest, "batch")
    with tf.device("cpu:0"):
        return tf.constant(array.astype(np.float32 if array.dtype == np.float64 else array.dtype))


def _common_spec(first: tf.Tensor, *others: tf.Tensor) -> tf.TensorSpec:
    shape = first.shape
    for other in others:
        shape = shape.most_specific_compatible_shape(other.shape)
    return tf.TensorSpec([None, *shape[1:]] if shape.rank else shape, first.dtype)
