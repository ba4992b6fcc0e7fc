"""The inner loop as one graph, which is the quickest where the host does the work itself."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from controller.cluster.workers import Channel, Workers
from controller.engine.inputs import blocks
from controller.engine.inputs.blocks import Block
from controller.engine.inputs.reader import TrainingReader
from controller.engine.kernels import tuning
from controller.engine.step import multi_step
from controller.engine.step.multi_step import LoopBody, Outcome
from controller.engine.step.train_step import TrainStep, Update
from controller.engine.training import recent_losses
from controller.types import Batch

# Only the first block between two looks at a stop is waited for. The rest are read ahead.
_MAX_BLOCKS_BETWEEN_LOOKS = 16


class LoopResult(NamedTuple):
    """What one call of an inner loop did.

    Attributes:
      first: The step that it began from.
      last: The step that it reached, or the step of a loss which was not finite.
      loss: The last step's loss.
      losses: Each step's loss.
      rates: The learning rates and loss scales at its end.
    """

    first: int
    last: int
    loss: float
    losses: np.ndarray
    rates: dict[str, float]


# Takes up to that many steps. It raises Abandoned if a stop comes while its input hangs.
InnerLoop = Callable[[int], LoopResult]


class GraphLoop:
    """An inner loop that is one graph. It ends early on a NaN loss, or on `is_halted`.

    The graph is a `tf.while_loop` whose body takes one step or several. Which body that is depends
    on where the batches are, and on whether XLA takes the steps.

    Args:
      update: Takes one step on a batch, and returns the loss.
      in_blocks: Whether XLA takes a block of steps in each call.
    """

    def __init__(
        self,
        *,
        update: Update,
        step: TrainStep,
        reader: TrainingReader,
        workers: Workers,
        is_halted: tf.Variable,
        in_blocks: bool,
    ) -> None:
        self._update = update
        self._step = step
        self._reader = reader
        self._workers = workers
        self._is_halted = is_halted
        self._pacer = multi_step.Pacer(is_halted) if in_blocks else None
        self._losses = recent_losses.RecentLosses(step.count)
        self._rate_names: list[str] = []
        loop = tf.function(self._loop, autograph=False)
        traced = loop.get_concrete_function(reader.iterator, tf.TensorSpec([], tf.int64))
        self._traced = tuning.tuned(traced, step.kernels)

    def __call__(self, num_steps: int) -> LoopResult:
        reader = self._reader
        loop = functools.partial(self._traced, reader.iterator, tf.constant(num_steps, tf.int64))
        # A worker that left its loop would leave its peers in the middle of a step.
        can_be_abandoned = self._workers.count == 1 and not reader.is_in_memory
        first, last, all_losses, rates = reader.wait.run_loop(loop) if can_be_abandoned else loop()
        losses = recent_losses.between(all_losses, int(first), int(last))
        return LoopResult(
            first=int(first),
            last=int(last),
            loss=float(losses[-1]) if len(losses) else 0.0,
            losses=losses,
            rates=dict(zip(self._rate_names, rates.numpy().tolist(), strict=True)),
        )

    def _loop(self, iterator: tf.data.Iterator | None, num_steps: tf.Tensor) -> list[tf.Tensor]:
        """Takes up to `num_steps` steps. It runs in Python only once, to be traced."""
        first = self._step.count.read_value()
        end = first + num_steps
        tf.while_loop(
            lambda step, go_on: (step < end) & go_on,
            self._choose_body(iterator, end),
            (first, tf.constant(True)),
            parallel_iterations=1,
        )
        losses = self._losses.read()
        # The rates are worked out here since, eagerly, a schedule takes longer than a short loop.
        rates = self._step.rates_and_scales()
        self._rate_names = list(rates)
        return [first, self._step.count.read_value(), losses, tf.stack(list(rates.values()))]

    def _choose_body(self, iterator: tf.data.Iterator | None, end: tf.Tensor) -> LoopBody:
        reader = self._reader
        if self._pacer is None and reader.is_in_memory:
            return functools.partial(self._steps_from_memory, end)
        if self._pacer is None:
            return functools.partial(self._step_on_next_batch, iterator)
        if reader.is_in_memory:
            return self._pacer.paced(self._block_from_memory, end, at_most=reader.block_size)
        take_blocks = functools.partial(self._blocks_read_ahead, iterator)
        at_most = _MAX_BLOCKS_BETWEEN_LOOKS * reader.block_size
        return self._pacer.paced(take_blocks, end, at_most=at_most)

    def _steps_from_memory(self, end: tf.Tensor, step: tf.Tensor, _: tf.Tensor) -> Outcome:
        """Gathers many batches at once, which is quicker than one by one, and steps on each."""
        batches = self._reader.gather(step, end - step)

        def step_on_batch(index: tf.Tensor, _: tf.Tensor) -> Outcome:
            loss = self._update(batches.batch_at(index))
            return index + 1, self._note_loss(loss)

        taken, go_on = tf.while_loop(
            lambda index, go_on: (index < batches.length) & go_on,
            step_on_batch,
            (tf.constant(0, tf.int64), tf.constant(True)),
            parallel_iterations=1,
        )
        return step + taken, go_on

    def _step_on_next_batch(
        self, iterator: tf.data.Iterator | None, step: tf.Tensor, _: tf.Tensor
    ) -> Outcome:
        """Waits for the reader's next batch, and takes a step on it."""
        reader = self._reader
        go_on = reader.wait.trace_step(
            lambda: reader.remember(reader.read(iterator, step)), self._take_step
        )
        with tf.control_dependencies([go_on]):  # The reader knows only once it has read.
            pauses = reader.pauses_after(step + 1)
        return step + 1, go_on if pauses is False else go_on & ~pauses

    def _block_from_memory(self, step: tf.Tensor, count: tf.Tensor) -> Outcome:
        """Has XLA take `count` steps in one call, and returns how many it took."""
        reader = self._reader
        block = reader.wait.timed(lambda: reader.read_block(None, step, count, self._is_halted))
        take_steps = multi_step.compiled_steps(self._take_step)
        return take_steps(block.stacked, block.length)

    def _blocks_read_ahead(
        self, iterator: tf.data.Iterator | None, step: tf.Tensor, count: tf.Tensor
    ) -> Outcome:
        """Has XLA take up to `count` steps, block by block, and returns how many it took.

        A batch that is not of the first one's size is taken without XLA.
        """
        reader = self._reader
        take_steps = multi_step.compiled_steps(self._take_step)

        def take_block(block: Block) -> Outcome:
            taken, go_on = take_steps(block.stacked, block.length)
            last = blocks.batch_in(block.stacked, tf.maximum(taken - 1, 0))
            if not blocks.may_vary(reader.spec):
                reader.remember(last)
                return taken, go_on
            # Either batch is remembered in one place, or TensorFlow would give both one shape.
            takes_odd = go_on & block.odd.has_value()
            last = reader.remember(tf.cond(takes_odd, block.odd.get_value, lambda: last))
            return tf.cond(
                takes_odd, lambda: (taken + 1, self._take_step(last)), lambda: (taken, go_on)
            )

        def read(wanted: tf.Tensor) -> Block:
            wanted = tf.minimum(wanted, reader.block_size)
            return reader.read_block(iterator, step, wanted, self._is_halted)

        return multi_step.take_while_reading(read, take_block, count, reader.wait, self._is_halted)

    def _take_step(self, batch: Batch) -> tf.Tensor:
        """Takes one step, and returns whether the loop may go on."""
        return self._note_loss(self._update(batch))

    def _note_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Records a step's loss, and returns whether the loop may go on."""
        is_halted = tf.constant(False)  # Within a block, XLA cannot see the variable change.
        if not self._pacer:
            loss, is_halted = self._agreed(loss)
        self._losses.note(loss)
        return tf.math.is_finite(loss) & ~is_halted

    def _agreed(self, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the loss of all workers, and whether any is halted, so that all stop together."""
        if self._workers.count == 1:
            return loss, self._is_halted
        own = tf.stack([loss, tf.cast(self._is_halted, tf.float64)])
        loss, halts = tf.unstack(self._workers.total(own, Channel.STEP_OUTCOME))
        return loss, halts > 0
