"""Reads a `keras.utils.PyDataset` or `Sequence`, in order, so that a restart can repeat it."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from controller.data import columns
from controller.engine.inputs.read_ahead import ReadAhead
from controller.errors import ConfigError
from controller.types import Batch, Nest, PyDataset

# These stand for a batch's index in the seeds of `on_epoch_begin` and `on_epoch_end`.
_BEGINNING = -1
_END = -2


class EndOfBatches(Exception):
    """An evaluation's PyDataset that does not tell its length has no such batch."""


class SeededBatches:
    """Seeds the random generators for each call, by the epoch and the index.

    Attributes:
      spec: From its first two batches and its last. An axis on which they differ may vary.
      sample: Its first batch.
      last_index: The index of the batch that was last read.
    """

    def __init__(self, dataset: PyDataset, split: str, seed: int) -> None:
        self._dataset = dataset
        self._split = split
        self._seed = seed
        self._batches = ReadAhead(dataset, seed)
        self.last_index = 0
        samples = self._read_samples()
        if not samples:
            raise ConfigError(f"The {split!r} data set is empty.")
        self.sample = samples[0]
        self.spec = tf.nest.map_structure(_common_spec, *samples)

    @property
    def num_batches(self) -> int | None:
        """The batches in an epoch, or None if it never ends."""
        return length_of(self._dataset)

    def repeats_itself(self) -> bool:
        """Returns whether reading the first batch again gives the same values."""
        return is_equal(self._read(0, 0), self.sample)

    def for_ever(self, first: int = 0) -> Generator[Batch, None, None]:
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
        for index, batch in enumerate(self._read_each(epoch, indices), first):
            if index + 1 == count:  # It ends now, since no step may follow.
                self._call("on_epoch_end", epoch, _END)
            yield batch
        if count is None:
            return 0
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
            yield self._read_each(0, range(self.num_batches))

    def _call(self, method: str, epoch: int, index: int) -> None:
        if hasattr(self._dataset, method):
            with self._batches.code.seeded(self._seed, epoch, index):
                getattr(self._dataset, method)()
                self._batches.code.note_epoch_hook()

    def _read_samples(self) -> list[Batch]:
        """Returns its first two batches and its last, as far as it has them."""
        count = self.num_batches
        if count == 0:
            return []
        indices = [0, 1] if count is None else sorted({0, min(1, count - 1), count - 1})
        samples = []
        with contextlib.suppress(EndOfBatches):
            for index in indices:
                samples.append(self._read(0, index))
        return samples

    def _read(self, epoch: int, index: int) -> Batch:
        self.last_index = index
        return _as_batch(self._batches.read(epoch, index))

    def _read_each(self, epoch: int, indices: Iterable[int]) -> Iterator[Batch]:
        wanted, reached = itertools.tee(indices)
        batches = self._batches.each(epoch, wanted)
        with contextlib.closing(batches), contextlib.suppress(EndOfBatches):
            for index in reached:
                self.last_index = index
                yield self._checked(_as_batch(next(batches)))

    def _checked(self, batch: Batch) -> Batch:
        for spec, leaf in zip(tf.nest.flatten(self.spec), tf.nest.flatten(batch), strict=True):
            if spec is None and leaf is None:
                continue
            if spec is None or leaf is None or not spec.is_compatible_with(leaf):
                raise ConfigError(
                    f"Batch {self.last_index} of the {self._split!r} PyDataset has "
                    f"{_describe(leaf)}, where its first two and its last have {_describe(spec)}. "
                    "Pad or convert it."
                )
        return batch


def length_of(dataset: PyDataset) -> int | None:
    """Returns the batches in an epoch, or None if it never ends."""
    is_keras3 = isinstance(dataset, keras.utils.PyDataset)
    return dataset.num_batches if is_keras3 else len(dataset)


def is_equal(first: Batch, second: Batch) -> bool:
    """Returns whether two batches have the same bits."""
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    return all(tf.io.serialize_tensor(a) == tf.io.serialize_tensor(b) for a, b in pairs)


def tensors_in(batch: Batch) -> list[tf.Tensor]:
    """Returns the plain tensors that a batch is made of, or their specs if it is a spec."""
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [leaf for leaf in leaves if leaf is not None]


def is_several_inputs(given: object) -> bool:
    """Returns whether it is a list or a tuple of inputs, as opposed to the rows of one input."""
    return isinstance(given, list | tuple) and bool(given) and all(map(_is_an_input, given))


def as_tuple_like(given: Nest, items: Iterable[Nest]) -> tuple[Nest, ...]:
    """Returns the items as a tuple, which has the field names of `given` if that has any."""
    return type(given)(*items) if hasattr(given, "_fields") else tuple(items)


def _as_batch(given: Nest) -> Batch:
    if isinstance(given, tuple | list) and len(given) == 3 and given[2] is None:
        given = given[:2]  # It has no sample weights.
    return _to_tensors(tuple(given) if isinstance(given, list) else given)


def _describe(leaf: Nest) -> str:
    return "None" if leaf is None else f"{leaf.dtype.name} of shape {leaf.shape}"


def _to_tensors(nest: Nest) -> Nest:
    """Copies arrays into tensors, since `on_epoch_end` may shuffle them in place."""
    if isinstance(nest, Mapping):
        return {key: _to_tensors(value) for key, value in nest.items()}
    if nest is None:  # It stands for an optional input.
        return None
    widest = np.float64 if keras.config.floatx() == "float64" else np.float32
    if isinstance(nest, tf.SparseTensor | tf.RaggedTensor):
        return tf.cast(nest, widest) if nest.dtype == tf.float64 else nest
    if isinstance(nest, tuple) or is_several_inputs(nest):
        return as_tuple_like(nest, map(_to_tensors, nest))
    dense = nest.toarray() if hasattr(nest, "toarray") else nest
    array = columns.to_array(dense, "batch")
    dtype = widest if array.dtype == np.float64 else array.dtype
    with tf.device("cpu:0"):
        return tf.constant(array.astype(dtype))


def _is_an_input(item: object) -> bool:
    """Returns whether an item of a list is an input by itself, as opposed to one row."""
    if item is None or isinstance(item, Mapping) or is_several_inputs(item):
        return True
    return len(getattr(item, "shape", ())) > 0


def _common_spec(first: Nest, *others: Nest) -> tf.TypeSpec | None:
    """Returns a spec that all of these fit, with any batch size."""
    if first is None:
        return None
    shape = first.shape
    for other in others:
        shape = shape.most_specific_compatible_shape(getattr(other, "shape", shape))
    shape = [None, *shape[1:]] if shape.rank else shape
    if isinstance(first, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, first.dtype, first.ragged_rank, first.row_splits.dtype)
    if isinstance(first, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, first.dtype)
    return tf.TensorSpec(shape, first.dtype)
