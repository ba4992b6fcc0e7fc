"""Finds where data of unknown length ends, in time for the loop to end its epoch there.

The data is read one batch ahead, so that its last batch is known to be the last.
"""

from collections.abc import Iterator

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data.sampling import Sampler
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.pipelines import PipelineInput
from controller.engine.inputs.py_datasets import PyDatasetInput
from controller.engine.inputs.reader import TrainingReader
from controller.engine.inputs.seeded_batches import tensors_in
from controller.keras_fit.readers.generators import GeneratorBatches
from controller.keras_fit.readers.wrapper import ReaderWrapper
from controller.task import InputContext
from controller.types import Batch

_NO_STEP = -1


class EndFinder(ReaderWrapper):
    """Ends the inner loop with each step that has the last batch of a pass."""

    def __init__(self, inner: TrainingReader) -> None:
        super().__init__(inner)
        with tf.device("cpu:0"):
            self._last_step = tf.Variable(_NO_STEP, dtype=tf.int64, trainable=False)

    def pauses_after(self, step: tf.Tensor | int) -> tf.Tensor:
        return tf.equal(self._last_step, step)

    def _note(self, is_last: tf.Tensor, position: tf.Tensor) -> None:
        """Notes whether the batch that follows `position` steps is the last of its pass."""
        step = tf.cast(position, tf.int64) + 1
        self._last_step.assign(tf.where(is_last, step, tf.constant(_NO_STEP, tf.int64)))


class PipelineWithEnd(PipelineInput):
    """A `tf.data.Dataset` that does not tell its length, and may end."""

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        marked = PipelineInput(_with_last_marked(self._dataset))
        return _MarkedReader(marked.for_training(context, sampler, first_step))


class GeneratorWithEnd(PyDatasetInput):
    """A generator, which may end."""

    _dataset: GeneratorBatches

    def for_training(
        self, context: InputContext, sampler: Sampler, first_step: int
    ) -> TrainingReader:
        inner = super().for_training(context, sampler, first_step)
        return _GeneratorReader(inner, self._dataset, first_step)


class _MarkedReader(EndFinder):
    """Reads a pipeline of (is_last, batch) pairs."""

    def __init__(self, inner: TrainingReader) -> None:
        super().__init__(inner)
        _, self.spec = inner.spec
        _, self.sample = inner.sample

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        is_last, batch = super().read(iterator, position)
        self._note(is_last, position)
        return batch

    def suspects(self, step: int) -> Iterator[Suspect]:
        for suspect in super().suspects(step):
            _, batch = suspect.batch
            yield Suspect(batch, suspect.name)


class _GeneratorReader(EndFinder):
    def __init__(self, inner: TrainingReader, batches: GeneratorBatches, first_step: int) -> None:
        super().__init__(inner)
        self._batches = batches
        self._first_step = first_step

    def restore_position(self, saved: TensorReader, step: int, batch_size: int) -> None:
        """Also looks for the end there, which a call that was to stop at `step` has not done."""
        super().restore_position(saved, step, batch_size)
        if step > self._first_step and self._batches.is_last(step - 1 - self._first_step):
            self._last_step.assign(step)

    def read(self, iterator: tf.data.Iterator | None, position: tf.Tensor) -> Batch:
        batch = super().read(iterator, position)
        with tf.control_dependencies(tensors_in(batch)):  # It reads on from this batch.
            index = position - self._first_step
            is_last = tf.numpy_function(self._batches.is_last, [index], tf.bool)
        self._note(tf.ensure_shape(is_last, []), position)
        with tf.control_dependencies([is_last]):  # A stop can leave a read, but not a step.
            return tf.nest.map_structure(
                lambda leaf: None if leaf is None else tf.identity(leaf), batch
            )


def _with_last_marked(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a pipeline of (is_last, batch) pairs. It holds each batch until the next has come."""
    nothing = tf.experimental.Optional.empty(dataset.element_spec)

    @tf.autograph.experimental.do_not_convert
    def wrap(*parts: Batch) -> tf.experimental.Optional:
        is_tuple = type(dataset.element_spec) is tuple  # tf.data unpacks only a plain one.
        return tf.experimental.Optional.from_value(parts if is_tuple else parts[0])

    @tf.autograph.experimental.do_not_convert
    def as_pair(window: tf.data.Dataset) -> tf.data.Dataset:
        return tf.data.Dataset.zip(window.take(1), window.skip(1))

    @tf.autograph.experimental.do_not_convert
    def mark(
        held: tf.experimental.Optional, coming: tf.experimental.Optional
    ) -> tuple[tf.Tensor, Batch]:
        return ~coming.has_value(), held.get_value()

    with_end = dataset.map(wrap).concatenate(tf.data.Dataset.from_tensors(nothing))
    return with_end.window(2, shift=1, drop_remainder=True).flat_map(as_pair).map(mark)
