"""The inner loop as one graph, which is the quickest where the host does the work itself."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from controller.cluster.workers import Line, Workers
from controller.engine.inputs.feeds import Feed
from controller.engine.step.multi_step import Blocks
from controller.engine.step.task_step import TaskStep
from controller.engine.training import recent_losses

Update = Callable[[Any], tf.Tensor]  # Takes a step on a batch, and returns the loss.


class Taken(NamedTuple):
    first: int  # The step before.
    last: int  # The step after, or that of a loss which was not finite.
    loss: float  # The last.
    losses: np.ndarray  # Each one's.
    rates: dict[str, float]


Loop = Callable[[int], Taken]  # Takes up to that many steps.


class GraphLoop:
    """It ends early on a loss that is not finite, or on `is_halted`."""

    def __init__(
        self,
        update: Update,
        step: TaskStep,
        feed: Feed,
        workers: Workers,
        is_halted: tf.Variable,
        *,
        in_blocks: bool,
    ) -> None:
        self._update, self._step, self._feed, self._workers = update, step, feed, workers
        self._is_halted, self._blocks = is_halted, Blocks(is_halted) if in_blocks else None
        self._losses = recent_losses.RecentLosses(step.count)
        self._rate_names: list[str] = []
        loop, length = tf.function(self._trace, autograph=False), tf.TensorSpec([], tf.int64)
        self._traced = loop.get_concrete_function(feed.iterator, length)

    def __call__(self, num_steps: int) -> Taken:
        """Raises Abandoned."""
        feed = self._feed
        loop = functools.partial(self._traced, feed.iterator, tf.constant(num_steps, tf.int64))
        # A worker's peers would be left in the middle of a step.
        can_be_left = self._workers.count == 1 and feed.can_hang
        first, last, ring, rates = feed.wait.run_loop(loop) if can_be_left else loop()
        named = dict(zip(self._rate_names, rates.numpy().tolist(), strict=True))
        losses = recent_losses.between(ring, first := int(first), last := int(last))
        return Taken(first, last, float(losses[-1]) if last > first else 0.0, losses, named)

    def _trace(self, iterator: Any, num_steps: tf.Tensor) -> list[tf.Tensor]:
        first = self._step.count.read_value()
        span = iterator, first, first + num_steps
        if self._blocks:
            self._feed.compiled_loop(*span, self._take_step, self._blocks)
        else:
            self._feed.loop(*span, self._take_step)
        ring = self._losses.read()
        # Eagerly, a schedule would take longer than a short loop does.
        self._rate_names = list(rates := self._step.rates_and_scales())
        return [first, self._step.count.read_value(), ring, tf.stack(list(rates.values()))]

    def _take_step(self, batch: Any) -> tf.Tensor:
        loss, is_halted = self._update(batch), tf.constant(False)
        if not self._blocks:
            loss, is_halted = self._agreed(loss)
        self._losses.note(loss)
        return tf.math.is_finite(loss) & ~is_halted

    def _agreed(self, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A worker that left the loop alone would leave the others waiting for its gradients."""
        if self._workers.count == 1:
            return loss, self._is_halted
        mine = tf.stack([loss, tf.cast(self._is_halted, tf.float64)])
        loss, halts = tf.unstack(self._workers.total(mine, Line.STEP_OUTCOME))
        return loss, halts > 0
