"""Feeds the inner loop from a PyDataset."""

import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.checkpoints import manifest
from controller.checkpoints.tensors import TensorReader
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.feeds import Feed
from controller.engine.inputs.py_datasets import PyDatasetReader
from controller.task import InputContext

_log = logging.getLogger("epicycle")

_TO_REPEAT_BATCHES = (
    "To resume exactly, put Keras's random layers in the model, and draw from np.random or random, "
    "or seed each batch by epoch and index."
)


class PyDatasetFeed(Feed):
    """Reads each batch when its step needs it, so that `on_epoch_end` is called on time."""

    may_read_ahead = False

    def __init__(self, dataset: Any, context: InputContext, first_step: int) -> None:
        self._first_step, seed = first_step, context.seed + context.shard_index + first_step
        self._reader = PyDatasetReader(dataset, "train", seed)
        super().__init__(context.batch_size)
        self.spec, self.sample = self._reader.spec, self._reader.sample
        if not self._reader.repeats_itself():
            self.inexact = "its PyDataset gives another batch each time that one is read"
            _log.warning(
                "The training PyDataset gives another batch each time that one index is read, so "
                "after a restart the weights will differ from an unbroken run's. %s",
                _TO_REPEAT_BATCHES,
            )
        self._key = f"input/worker_{context.shard_index}/last_batch"
        self._batches = self._reader.for_ever()
        self._last = self.sample
        self._failure: Exception | None = None

    def snapshot(self, step: int) -> dict[str, tf.Tensor]:
        return {self._key: tf.constant(self._digest_of_last())}

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        taken = step - self._first_step
        self._batches = self._reader.for_ever(max(taken - 1, 0))
        self._last = next(self._batches) if taken else self.sample
        if self._key not in reader.shapes or reader.read(self._key) != self._digest_of_last():
            _log.warning(
                "The PyDataset or generator gives another batch for step %d than it did, so the "
                "weights will differ from an unbroken run's. Keep its data as it was. %s",
                step,
                _TO_REPEAT_BATCHES,
            )

    def suspects(self, step: int) -> Iterator[Suspect]:
        if self._failure:
            raise self._failure from self._failure.__cause__
        yield Suspect(self._last, f"batch {self._reader.last_index} of the training PyDataset")

    def read_one(self, iterator: Any, step: tf.Tensor) -> Any:
        return self._next(iterator)

    def _next(self, iterator: Any) -> Any:
        specs = tf.nest.flatten(self.spec)
        leaves = tf.numpy_function(self._read, [], [spec.dtype for spec in specs])
        pairs = zip(tf.nest.flatten(leaves), specs, strict=True)
        return tf.nest.pack_sequence_as(self.spec, [tf.ensure_shape(a, b.shape) for a, b in pairs])

    def _read(self) -> list[Any]:
        try:
            self._last = next(self._batches)
        except Exception as error:
            self._failure = error  # TensorFlow keeps only its text.
            raise
        return [leaf.numpy() for leaf in tf.nest.flatten(self._last)]

    def _digest_of_last(self) -> str:
        leaves = tf.nest.flatten(self._last)
        return manifest.sha256(b"".join(tf.io.serialize_tensor(leaf).numpy() for leaf in leaves))
