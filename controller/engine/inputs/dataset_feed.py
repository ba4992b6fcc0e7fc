"""Feeds the inner loop from a user's tf.data pipeline."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from controller.checkpoints.positions import PRIVATE
from controller.checkpoints.tensors import TensorReader
from controller.engine import checksums
from controller.engine.inputs import read_errors
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.dataset_position import DatasetPosition
from controller.engine.inputs.feeds import Feed, first_batch
from controller.support.abandoning import Abandoned
from controller.task import InputContext

_log = logging.getLogger("epicycle")


class DatasetFeed(Feed):
    """A user's pipeline. A restart takes up its saved position, or reads up to there again."""

    def __init__(self, dataset: tf.data.Dataset, context: InputContext, first_step: int) -> None:
        super().__init__(context.batch_size)
        self._position = DatasetPosition(dataset, context.shard_index, first_step)
        self.spec = dataset.element_spec
        # A step may change such a variable.
        self.gives_blocks = self.may_read_ahead = not self._position.reads_variables
        self.reads_in_python = self._position.calls_python
        self.sample = self._position.probe(lambda iterator: first_batch(iterator, "train"))
        self.iterator, self.inexact = self._position.iterator, self._position.inexact
        with tf.device("cpu:0"):  # A pipeline cannot go back to a batch that a step failed on.
            self._last = [
                leaf
                if leaf is None
                else tf.Variable(leaf, shape=tf.TensorShape(None), trainable=False)
                for leaf in tf.nest.flatten(self.sample, expand_composites=True)
            ]

    def suspects(self, step: int) -> Iterator[Suspect]:
        leaves = [leaf if leaf is None else leaf.read_value() for leaf in self._last]
        like = tf.nest.map_structure(  # A sparse tensor would insist on the first batch's size.
            lambda leaf, spec: spec if isinstance(leaf, tf.SparseTensor) else leaf,
            self.sample,
            self.spec,
        )
        batch = tf.nest.pack_sequence_as(like, leaves, expand_composites=True)
        yield Suspect(batch, f"the training batch at about step {max(step, 1)}")

    def note_taken(self, batch: Any) -> Any:
        pairs = zip(self._last, tf.nest.flatten(batch, expand_composites=True), strict=True)
        kept = [last.assign(leaf, read_value=False) for last, leaf in pairs if last is not None]
        with tf.control_dependencies(kept):
            return tf.nest.map_structure(
                lambda leaf: leaf if leaf is None else tf.identity(leaf),
                batch,
                expand_composites=True,
            )

    def snapshot(self, step: int) -> dict[str, tf.Tensor]:
        anchor = self._position.anchor(self._checksum_of_last())
        if not self.wait.was_left:
            with contextlib.suppress(Abandoned):  # A restart then reads on from an earlier one.
                position = self.wait.ask_pipeline(lambda: self._position.save_for(step))
                return anchor | {PRIVATE + key: each for key, each in position.items()}
        return anchor

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        if batch_size == self.batch_size:
            self._position.restore(reader, step)
        else:
            _log.warning("The batch size has changed, so the training pipeline starts afresh.")
            self._position.start_afresh(step)

    def catch_up(self) -> None:
        with read_errors.explained("train"):
            self._position.catch_up()
        self.iterator = self._position.iterator

    def _checksum_of_last(self) -> int:
        return checksums.of_tensors(each.read_value() for each in self._last if each is not None)

    def count_batches_reread(self) -> int:
        return self._position.batches_reread

    def _drop_iterator(self) -> None:
        self.iterator = None
        self._position.close()
