"""Feeds the inner loop from a source, which can be read from any step."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data.pipelines import Stream
from controller.engine.inputs.bad_input import Suspect
from controller.engine.inputs.feeds import Feed
from controller.engine.step import multi_step
from controller.engine.step.multi_step import Blocks, Outcome, TakeStep, while_going
from controller.errors import ConfigError
from controller.support.abandoning import Abandoned

_BYTES_TO_DRAW = 64  # For each example: its position, its seed and the shuffle's working.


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
            read = self.wait.start_read(functools.partial(self._stream.read, taken, 1))
            try:
                batch = self.wait.finish_read(read, can_be_left=True)
            except Abandoned:  # Saving matters more to a stop than naming an example.
                return
            yield Suspect(batch, f"the batch of step {taken + 1}", names)


class BlockFeed(_SourceFeed):
    """Gathers many steps' batches from memory in one call, with no tf.data and no threads."""

    can_hang = False

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.sample)
        self._block_steps = multi_step.steps_that_fit(self.sample)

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
            taken, go_on = multi_step.take_steps(block, count, take_step)
            return first + taken, go_on

        while_going(step, end, take_block)

    def compiled_loop(
        self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep, pace: Blocks
    ) -> None:
        stream, size, take_steps = (
            self._stream,
            self._block_steps,
            multi_step.compiled_steps(take_step),
        )

        def read(first: tf.Tensor, count: tf.Tensor) -> Any:
            """Outside XLA, which would hand each step's gather to its threads, and wait."""
            ids = tf.pad(stream.ids(first, count), [[0, size - count], [0, 0]])
            return stream.gather(tf.ensure_shape(ids, [size, self.batch_size]))

        def take_block(first: tf.Tensor, count: tf.Tensor) -> Outcome:
            return take_steps(self.wait.timed(lambda: read(first, count)), count)

        pace.loop(step, end, take_block, size)


class StreamFeed(_SourceFeed):
    """Reads a source ahead of the loop."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.seek(0)

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        self.seek(step)

    def name_unreadable(self, step: int) -> None:
        for ahead in range(
            2 * multi_step.read_size(self.sample)
        ):  # One read taken, and one coming.
            self._stream.read(step + ahead, 1)

    def seek(self, step: int) -> None:
        batches, former = self._stream.batches(step), [self.iterator]
        self.spec, self.iterator = batches.element_spec, iter(batches)
        self.wait.let_go(former.clear, give_up=lambda: self.wait.is_hurried)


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
