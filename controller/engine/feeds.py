"""Gets training batches into the inner loop, and keeps their position across restarts."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.checkpoints import manifest
from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.data.pipelines import Stream
from controller.data.sampling import Sampler
from controller.data.source import Source, is_in_memory, order_of
from controller.engine import blocks, read_errors
from controller.engine.bad_input import Suspect
from controller.engine.blocks import Blocks, Outcome, TakeStep, while_going
from controller.engine.dataset_position import DatasetPosition
from controller.engine.input_wait import InputWait
from controller.engine.py_datasets import PyDatasetReader
from controller.errors import ConfigError
from controller.support.abandoning import Abandoned
from controller.task import InputContext

_log = logging.getLogger("epicycle")

_BYTES_TO_DRAW = 64  # For each example: its position, its seed and the shuffle's working.
_TO_REPEAT_BATCHES = (
    "To resume exactly, put Keras's random layers in the model, and draw from np.random or random, "
    "or seed each batch by epoch and index."
)


class Feed:
    batch_size: int  # This worker's.
    spec: Any
    sample: Any  # The first batch.
    iterator: tf.data.Iterator | None = None  # Passed to the traced loop, so it can be replaced.
    can_hang = True
    can_seek = False
    gives_blocks = False  # Whether `compiled_loop` can be used.
    may_read_ahead = True  # Whether a batch is the same if it is read before the last step ends.
    reads_in_python = True
    inexact: str | None = None  # What a restart would lose, if anything.

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.wait = batch_size, InputWait()

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        read = functools.partial(self._next, iterator)
        while_going(step, end, lambda step: (step + 1, self.wait.trace_step(read, take_step)))

    def compiled_loop(
        self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep, pace: Blocks
    ) -> None:
        """Like `loop`. A batch that is not of the first one's size is taken without XLA."""
        size = blocks.read_size(self.sample)
        take_steps = blocks.compiled_steps(take_step)

        def take_all(read: blocks.Read) -> Outcome:
            taken, go_on = take_steps(read.block, read.length)
            last = blocks.batch_in(read.block, tf.maximum(taken - 1, 0))
            if not blocks.may_vary(self.spec):
                self.note_taken(last)
                return taken, go_on
            # Noted in one place, or TensorFlow would take both to have one shape.
            takes_odd = go_on & read.odd.has_value()
            last = self.note_taken(tf.cond(takes_odd, read.odd.get_value, lambda: last))
            return tf.cond(takes_odd, lambda: (taken + 1, take_step(last)), lambda: (taken, go_on))

        def read(count: tf.Tensor) -> blocks.Read:
            return blocks.read(iterator, self.sample, tf.minimum(count, size), size, pace.is_halted)

        def take_block(_: tf.Tensor, count: tf.Tensor) -> Outcome:
            return blocks.take_while_reading(read, take_all, count, self.wait, pace.is_halted)

        pace.loop(step, end, take_block, blocks.MAX_READS * size)

    def read_one(self, iterator: Any, step: tf.Tensor) -> Any:
        """The batch that follows `step` steps, which must be the next."""
        return next(iterator)

    def _next(self, iterator: Any) -> Any:
        return self.note_taken(next(iterator))

    def note_taken(self, batch: Any) -> Any:
        """For `suspects`."""
        return batch

    def seek(self, step: int) -> None:
        """If it `can_seek`."""

    def name_unreadable(self, step: int) -> None:
        """Raises an error that names a bad example which was being read ahead of `step`."""

    def snapshot(self, step: int, newest: Checkpoint | None) -> dict[str, tf.Tensor]:
        return {}

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        """Moves to `step` of a run that had batches of `batch_size`."""

    def count_batches_reread(self) -> int:
        return 0

    def close(self) -> None:
        if self.iterator is not None:
            self.wait.let_go(self._drop_iterator)

    def _drop_iterator(self) -> None:
        self.iterator = None

    def suspects(self, step: int) -> Iterator[Suspect]:
        """The batches that a loop which failed at about `step` may have failed on.

        Raises an error that names the example, if one of them cannot be read.
        """
        raise NotImplementedError


def make_feed(inputs: Any, context: InputContext, sampler: Sampler, first_step: int = 0) -> Feed:
    """A pipeline or a PyDataset gives its first batch after `first_step` steps."""
    if not isinstance(inputs, Source):
        is_pipeline = isinstance(inputs, tf.data.Dataset)
        kind = "tf.data.Dataset" if is_pipeline else "PyDataset"
        sampler.require_default(f"build_inputs returns a {kind}, not a source")
        return (_DatasetFeed if is_pipeline else _PyDatasetFeed)(inputs, context, first_step)
    shard = (context.shard_index, context.num_shards)
    stream = Stream(inputs, order_of(inputs, sampler), context.batch_size, context.seed, *shard)
    return (BlockFeed if is_in_memory(inputs) else _StreamFeed)(stream)


def first_batch(iterator: tf.data.Iterator, split: str) -> Any:
    with read_errors.explained(split):
        batch = next(iterator, None)
    if batch is None:
        raise ConfigError(
            f"The {split!r} data set is empty. Check its path and filters, and that "
            "drop_remainder does not drop its only batch."
        )
    return batch


class _SourceFeed(Feed):
    """Its position is the step, so there is nothing to save."""

    can_seek = gives_blocks = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.batch_size)
        self._stream = stream
        _require_room(stream)
        self.sample = stream.read(0, 1)

    def suspects(self, step: int) -> Iterator[Suspect]:
        # The count may or may not have moved on while the step was failing.
        for taken in range(max(step - 1, 0), step + 1):
            names = functools.partial(self._stream.describe, taken)
            yield Suspect(self._stream.read(taken, 1), f"the batch of step {taken + 1}", names)


class BlockFeed(_SourceFeed):
    """Gathers many steps' batches from memory in one call, with no tf.data and no threads."""

    can_hang = False

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.sample)
        self._block_steps = blocks.steps_that_fit(self.sample)

    def read_one(self, iterator: Any, step: tf.Tensor) -> Any:
        return tf.nest.map_structure(
            lambda rows, spec: tf.ensure_shape(rows, spec.shape),
            self._stream.read(step, 1),
            self.spec,
        )

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        def take_block(first: tf.Tensor) -> Outcome:
            count = tf.minimum(end - first, self._block_steps)
            block = tf.nest.map_structure(
                lambda rows, spec: tf.reshape(rows, [count, *spec.shape]),
                self.wait.timed(lambda: self._stream.read(first, count)),
                self.spec,
            )
            taken, go_on = blocks.take_steps(block, count, take_step)
            return first + taken, go_on

        while_going(step, end, take_block)

    def compiled_loop(
        self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep, pace: Blocks
    ) -> None:
        stream, size, take_steps = self._stream, self._block_steps, blocks.compiled_steps(take_step)

        def read(first: tf.Tensor, count: tf.Tensor) -> Any:
            """Outside XLA, which would hand each step's gather to its threads, and wait."""
            ids = tf.pad(stream.ids(first, count), [[0, size - count], [0, 0]])
            return stream.gather(tf.ensure_shape(ids, [size, self.batch_size]))

        def take_block(first: tf.Tensor, count: tf.Tensor) -> Outcome:
            return take_steps(self.wait.timed(lambda: read(first, count)), count)

        pace.loop(step, end, take_block, size)


class _StreamFeed(_SourceFeed):
    """Reads a source ahead of the loop."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.seek(0)

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        self.seek(step)

    def name_unreadable(self, step: int) -> None:
        for ahead in range(2 * blocks.read_size(self.sample)):  # One read taken, and one coming.
            self._stream.read(step + ahead, 1)

    def seek(self, step: int) -> None:
        batches = self._stream.batches(step)
        self.spec, self.iterator = batches.element_spec, iter(batches)


class _DatasetFeed(Feed):
    """A user's pipeline, whose position goes into each checkpoint if it can."""

    def __init__(self, dataset: tf.data.Dataset, context: InputContext, first_step: int) -> None:
        super().__init__(context.batch_size)
        self._began_afresh_at = first_step  # The step, or -1 once it has taken up a saved position.
        self._position = DatasetPosition(dataset, context.shard_index)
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

    def snapshot(self, step: int, newest: Checkpoint | None) -> dict[str, tf.Tensor]:
        if not self.wait.was_left:
            with contextlib.suppress(Abandoned):
                return self.wait.ask_pipeline(lambda: self._position.save_for(step))
        if newest is None or newest.step <= self._began_afresh_at:
            return self._position.save_as_behind(None, step - self._began_afresh_at)
        return self._position.save_as_behind(TensorReader.of(newest), step - newest.step)

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        if batch_size != self.batch_size:
            _log.warning("The batch size has changed, so the training pipeline starts afresh.")
        is_taken_up = batch_size == self.batch_size and self._position.restore(reader)
        self._began_afresh_at = -1 if is_taken_up else step
        self._position.recent.start_at(step)
        self.iterator = self._position.iterator

    def count_batches_reread(self) -> int:
        return self._position.batches_reread

    def _drop_iterator(self) -> None:
        self.iterator = None
        self._position.close()


class _PyDatasetFeed(Feed):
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

    def snapshot(self, step: int, newest: Checkpoint | None) -> dict[str, tf.Tensor]:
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


def _require_room(stream: Stream) -> None:
    """Before a batch is read, since the system would kill a process that tried."""
    one = dataclasses.replace(stream, batch_size=1).read(0, 1)
    leaves = tf.nest.flatten(one, expand_composites=True)
    size = stream.batch_size * (_BYTES_TO_DRAW + sum(np.asarray(leaf).nbytes for leaf in leaves))
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ConfigError(
            f"A batch of {stream.batch_size:,} examples takes {size / 1e9:,.0f} GB, and this "
            f"machine has {memory / 1e9:,.0f}. Lower Experiment.batch_size.",
            setting="Experiment.batch_size",
        )
