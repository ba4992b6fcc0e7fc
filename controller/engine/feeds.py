"""Gets training batches into the inner loop, and keeps their position across restarts."""

import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.data.pipelines import Stream
from controller.data.sampling import Sampler
from controller.data.source import Source, is_in_memory, order_of
from controller.engine import compilation
from controller.engine.dataset_position import DatasetPosition
from controller.errors import ConfigError
from controller.task import InputContext

_log = logging.getLogger("epicycle")

# Takes a batch, and returns whether the loop may go on.
TakeStep = Callable[[Any], tf.Tensor]

_BLOCK_BYTES, _MAX_BLOCK_STEPS = 8 << 20, 256


class Feed:
    batch_size: int  # This worker's.
    spec: Any
    sample: Any  # The first batch.
    iterator: tf.data.Iterator | None = None  # Passed to the traced loop, so it can be replaced.

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        _while_going(step, end, lambda step: (step + 1, take_step(next(iterator))))

    def snapshot(self) -> dict[str, tf.Tensor]:
        return {}

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        """Moves to `step` of a run that had batches of `batch_size`."""

    def explain_failure(self, step: int) -> None:
        """Raises an error that names the bad example, if the batch after `step` has one."""


def make_feed(inputs: Source | tf.data.Dataset, context: InputContext, sampler: Sampler) -> Feed:
    if not isinstance(inputs, Source):
        sampler.require_default("build_inputs returns a tf.data.Dataset, not a source")
        return _DatasetFeed(inputs, context)
    shard = (context.shard_index, context.num_shards)
    stream = Stream(inputs, order_of(inputs, sampler), context.batch_size, context.seed, *shard)
    return (BlockFeed if is_in_memory(inputs) else _StreamFeed)(stream)


def first_batch(iterator: tf.data.Iterator, split: str) -> Any:
    batch = next(iterator, None)
    if batch is None:
        raise ConfigError(
            f"The {split!r} data set is empty. Check its path and filters, and that "
            "drop_remainder does not drop its only batch."
        )
    return batch


class BlockFeed(Feed):
    """Gathers many steps' batches from memory in one call, with no tf.data and no threads."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.batch_size = stream, stream.batch_size
        self.sample = stream.read(0, 1)
        self.spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.sample)
        batch_bytes = sum(leaf.numpy().nbytes for leaf in tf.nest.flatten(self.sample))
        self._block_steps = min(max(_BLOCK_BYTES // max(batch_bytes, 1), 1), _MAX_BLOCK_STEPS)

    def loop(self, iterator: Any, step: tf.Tensor, end: tf.Tensor, take_step: TakeStep) -> None:
        def run_block(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            count = tf.minimum(end - first, self._block_steps)
            block = tf.nest.map_structure(
                lambda rows, spec: tf.reshape(rows, [count, *spec.shape]),
                self._stream.read(first, count),
                self.spec,
            )

            def run_step(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                return index + 1, take_step(tf.nest.map_structure(lambda rows: rows[index], block))

            taken, go_on = _while_going(tf.constant(0, tf.int64), count, run_step)
            return first + taken, go_on

        _while_going(step, end, run_block)

    def compiled_loop(
        self,
        step: tf.Tensor,
        end: tf.Tensor,
        take_step: TakeStep,
        is_halted: tf.Variable,
        block_steps: int,
    ) -> None:
        """Like `loop`, with each block of steps in one call to XLA."""

        @compilation.compiled
        def run_steps(ids: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def run_step(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                return index + 1, take_step(self._stream.gather(ids[index]))

            return _while_going(tf.constant(0, tf.int64), count, run_step)

        def run_block(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            count = tf.minimum(end - first, block_steps)
            # Padded, so that one compiled program serves every loop length.
            ids = tf.pad(self._stream.ids(first, count), [[0, block_steps - count], [0, 0]])
            taken, go_on = run_steps(tf.ensure_shape(ids, [block_steps, self.batch_size]), count)
            return first + taken, go_on & ~is_halted

        _while_going(step, end, run_block)


class _StreamFeed(Feed):
    """Reads a source ahead of the loop. Its position is the step, so there is nothing to save."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.batch_size = stream, stream.batch_size
        self.sample = stream.read(0, 1)
        self._seek(0)

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        self._seek(step)

    def explain_failure(self, step: int) -> None:
        # The count may have moved on while the read was failing.
        for suspect in range(max(step - 1, 0), step + 1):
            self._stream.read(suspect, 1)

    def _seek(self, step: int) -> None:
        batches = self._stream.batches(step)
        self.spec, self.iterator = batches.element_spec, iter(batches)


class _DatasetFeed(Feed):
    """A user's pipeline, whose position goes into each checkpoint if it can."""

    def __init__(self, dataset: tf.data.Dataset, context: InputContext) -> None:
        self.batch_size = context.batch_size
        self._position = DatasetPosition(dataset, context.shard_index)
        self.spec = dataset.element_spec
        self.sample = self._position.probe(lambda iterator: first_batch(iterator, "train"))
        self.iterator = self._position.iterator

    def snapshot(self) -> dict[str, tf.Tensor]:
        return self._position.save()

    def restore(self, reader: TensorReader, step: int, batch_size: int) -> None:
        if batch_size == self.batch_size:
            self._position.restore(reader)
        else:
            _log.warning("The batch size has changed, so the training pipeline starts afresh.")
        self.iterator = self._position.iterator


def _while_going(
    start: tf.Tensor, end: tf.Tensor, body: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs `body`, which returns the next position and whether to go on."""
    return tf.while_loop(
        lambda position, go_on: (position < end) & go_on,
        lambda position, _: tuple(body(position)),
        (start, tf.constant(True)),
        parallel_iterations=1,
    )
