"""Reads a `keras.utils.PyDataset`, or tf_keras's `Sequence`."""

import logging
from collections.abc import Iterator

import tensorflow as tf

from controller.checkpoints import manifest
from controller.checkpoints.tensors import TensorReader
from controller.cluster.workers import Workers
from controller.data.sampling import Sampler
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.base import Input
from controller.engine.inputs.reader import PassReader, TrainingReader
from controller.engine.inputs.seeded_batches import SeededBatches, is_equal, length_of, tensors_in
from controller.errors import ConfigError
from controller.fingerprints import inputs as fingerprints
from controller.support.generators import EVALUATION_SEED
from controller.task import InputContext
from controller.types import Batch, PyDataset

_log = logging.getLogger("epicycle")

_TO_REPEAT_BATCHES = "To resume exactly, have each batch depend only on its index and random draws."


class PyDatasetInput(Input):
    """A PyDataset.

    Args:
      original: The user's own object, if `dataset` only wraps it. That is what is fingerprinted.
    """

    def __init__(self, dataset: PyDataset, original: object = None) -> None:
        self._dataset = dataset
        self._original = dataset if original is None else original

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        sampler.require_default("build_inputs returns a PyDataset, not a source")
        return _PyDatasetTrainingReader(self._dataset, context, first_step)

    def one_pass(self, split: str, batch_size: int) -> PassReader:
        return _PyDatasetPassReader(split, self._dataset, batch_size)

    def fingerprint(self, split: str) -> fingerprints.Examples:
        return fingerprints.of_python(self._original)

    def count_batches(self, batch_size: int) -> int:
        count = length_of(self._dataset)
        return int(tf.data.INFINITE_CARDINALITY if count is None else count)

    def shard_for_worker(self, workers: Workers) -> Input:
        raise ConfigError(
            "Every worker's PyDataset gives the same examples, so a global batch would be made of "
            "copies. Give each its own part, by context.shard_index and context.num_shards."
        )


class _PyDatasetTrainingReader(TrainingReader):
    """Reads each batch when its step needs it, so that `on_epoch_end` is called on time."""

    may_read_ahead = False

    def __init__(self, dataset: PyDataset, context: InputContext, first_step: int) -> None:
        super().__init__(context.batch_size)
        self._first_step = first_step
        seed = context.seed + context.shard_index + first_step
        self._dataset = SeededBatches(dataset, "train", seed)
        self.spec = self._dataset.spec
        self.sample = self._dataset.sample
        if not self._dataset.repeats_itself():
            self.inexact = "its PyDataset gives another batch each time that one is read"
            _log.warning(
                "The training PyDataset gives another batch each time that one index is read, so "
                "after a restart the weights will differ from an unbroken run's. %s",
                _TO_REPEAT_BATCHES,
            )
        self._key = f"input/worker_{context.shard_index}/last_batch"
        self._batches = self._dataset.for_ever()
        self._last = self.sample
        self._failure: Exception | None = None

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        specs = tensors_in(self.spec)
        tensors = tf.numpy_function(self._next_leaves, [], [spec.dtype for spec in specs])
        pairs = zip(tf.nest.flatten(tensors), specs, strict=True)
        shaped = (tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs)
        places = tf.nest.flatten(self.spec, expand_composites=True)
        leaves = [None if place is None else next(shaped) for place in places]
        return tf.nest.pack_sequence_as(self.spec, leaves, expand_composites=True)

    def save_position(self, step: int) -> dict[str, tf.Tensor]:
        """Returns a digest of the last batch, to check a restart by. The step is its position."""
        return {self._key: tf.constant(self._digest_of_last())}

    def restore_position(self, saved: TensorReader, step: int, batch_size: int) -> None:
        taken = step - self._first_step
        self._batches = self._dataset.for_ever(max(taken - 1, 0))
        self._last = next(self._batches) if taken else self.sample
        if self._key not in saved.shapes or saved.read(self._key) != self._digest_of_last():
            _log.warning(
                "The PyDataset or generator gives another batch for step %d than it did, so the "
                "weights will differ from an unbroken run's. Keep its data as it was. %s",
                step,
                _TO_REPEAT_BATCHES,
            )

    def suspects(self, step: int) -> Iterator[Suspect]:
        if self._failure:
            raise self._failure from self._failure.__cause__
        yield Suspect(self._last, f"batch {self._dataset.last_index} of the training PyDataset")

    def close(self) -> None:
        if not self.wait.was_abandoned:  # Otherwise another thread is still within it.
            self._batches.close()

    def _next_leaves(self) -> list[object]:
        try:
            self._last = next(self._batches)
        except Exception as error:
            self._failure = error  # TensorFlow keeps only its text.
            raise
        return [leaf.numpy() for leaf in tensors_in(self._last)]

    def _digest_of_last(self) -> str:
        leaves = tensors_in(self._last)
        return manifest.sha256(b"".join(tf.io.serialize_tensor(leaf).numpy() for leaf in leaves))


class _PyDatasetPassReader(PassReader):
    def __init__(self, split: str, dataset: PyDataset, batch_size: int) -> None:
        super().__init__(split, batch_size)
        self._dataset = SeededBatches(dataset, split, seed=EVALUATION_SEED)
        self.spec = self._dataset.spec
        self.sample = self._dataset.sample
        self.num_batches = self._dataset.num_batches
        # One that has no length may still end, if it says so by raising EndOfBatches.
        self.is_endless = self.num_batches is None and not getattr(dataset, "may_end", False)
        self._passes = self._dataset.passes()
        self._first_batch: Batch = None
        self._has_warned = False

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(next(self._passes)):
            if number == 0:
                self._compare_with_first_pass(batch)
            yield batch

    def _compare_with_first_pass(self, batch: Batch) -> None:
        if self._first_batch is None:
            self._first_batch = batch
        elif not (self._has_warned or is_equal(batch, self._first_batch)):
            self._has_warned = True
            _log.warning(
                "The %r PyDataset gives other batches in each pass, so after a restart its scores "
                "will be of other draws. Draw from np.random or random, which are seeded.",
                self.split,
            )
