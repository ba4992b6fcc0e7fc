"""Gives each worker its rows of every batch. All workers read the whole batch, as in Keras."""

import dataclasses
from fractions import Fraction

import tensorflow as tf

from controller.cluster.workers import Workers
from controller.data.sampling import Sampler
from controller.engine import microbatches
from controller.engine.inputs.base import Input
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.microbatches import Integer
from controller.fingerprints.inputs import Examples
from controller.keras_fit.readers.wrapper import ReaderWrapper
from controller.task import InputContext
from controller.types import Batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shares:
    """Cuts a batch into parts of one size, which go to the replicas until no rows are left.

    Attributes:
      may_be_empty: Whether a part may have no rows. Otherwise it borrows the batch's last.
    """

    replicas: int = 1
    may_be_empty: bool = True

    def part(self, batch: Batch, *, first: int, count: int) -> tuple[Batch, Integer]:
        """Returns the rows of `count` replicas from number `first` on, and how many are its own."""
        known_size = microbatches.static_size(batch)
        if count == self.replicas or (known_size and known_size % self.replicas == 0):
            return microbatches.cut(batch, first // count, self.replicas // count)
        size = tf.cast(microbatches.size_of(batch), tf.int32)
        each = (size + self.replicas - 1) // self.replicas
        start = tf.minimum(first * each, size)
        length = tf.minimum(start + count * each, size) - start
        if self.may_be_empty:
            return microbatches.rows(batch, start, length), length
        return microbatches.rows(batch, tf.minimum(start, size - 1), tf.maximum(length, 1)), length


class SharedInput(Input):
    """An input of global batches, of which a worker trains on its own rows.

    Args:
      batch_size: The size of a global batch.
      is_same_everywhere: Whether all workers have the same data, and so shuffle it alike.
    """

    def __init__(
        self, inner: Input, shares: Shares, batch_size: int, *, is_same_everywhere: bool = False
    ) -> None:
        self._inner = inner
        self._shares = shares
        self._batch_size = batch_size
        self._is_same_everywhere = is_same_everywhere
        self.source = inner.source

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        whole = dataclasses.replace(context, batch_size=self._batch_size)
        if self._is_same_everywhere:
            whole = dataclasses.replace(whole, shard_index=0, num_shards=1)
        inner = self._inner.for_training(whole, sampler, first_step)
        count = self._shares.replicas // context.num_shards
        return _ShareReader(inner, self._shares, first=context.shard_index * count, count=count)

    def one_pass(self, split: str, batch_size: int) -> PassReader:
        return self._inner.one_pass(split, batch_size)

    def fingerprint(self, split: str) -> Examples:
        return self._inner.fingerprint(split)

    def count_batches(self, batch_size: int) -> Fraction | int:
        return self._inner.count_batches(batch_size)

    @property
    def calls_python(self) -> bool:
        return self._inner.calls_python

    def shard_for_worker(self, workers: Workers) -> Input:
        return SharedInput(self._inner, self._shares, self._batch_size, is_same_everywhere=True)


class _ShareReader(ReaderWrapper):
    def __init__(self, inner: TrainingReader, shares: Shares, *, first: int, count: int) -> None:
        super().__init__(inner)
        self._shares = shares
        self._first = first
        self._count = count
        traceable = tf.function(self._own_rows, autograph=False)
        outputs = traceable.get_concrete_function(inner.spec).structured_outputs
        self.spec = microbatches.spec_of(outputs)
        self.sample, _ = microbatches.cut(inner.sample, first // count, shares.replicas // count)

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        return self._own_rows(super().read(iterator, position))

    def _own_rows(self, batch: Batch) -> Batch:
        rows, _ = self._shares.part(batch, first=self._first, count=self._count)
        return rows
