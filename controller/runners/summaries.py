"""Lets `tf.summary` calls inside a traced step through, on chosen steps only."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from controller.compat import tf_private


class SummaryGate:
    """The choice is a variable, so one graph serves every cadence."""

    def __init__(self, step: tf.Variable | None = None) -> None:
        """With no `step`, it has one of its own to assign to."""
        self.writer = tf_private.DeferredSummaryWriter()
        self.is_used = False  # Whether anything behind the gate has called tf.summary.
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False) if step is None else step
        # The previous choice stays open for trainers that count a step after taking it.
        self._chosen = [-1, -1]
        with tf.device("cpu:0"):
            self.open_steps = tf.Variable(self._chosen, dtype=tf.int64, trainable=False)

    def record_at(self, step: int) -> None:
        self._choose([self._chosen[1], step])

    def close(self) -> None:
        self._choose([-1, -1])

    @contextlib.contextmanager
    def gating(self) -> Iterator[None]:
        with self.writer.as_default(step=self.step), tf.summary.record_if(self._is_open):
            yield

    def only_if(self, condition: tf.Tensor | bool) -> contextlib.AbstractContextManager[None]:
        return tf.summary.record_if(lambda: self._is_open() & condition)

    @contextlib.contextmanager
    def recording_now(self) -> Iterator[None]:
        """For eager code such as a hook, which keeps its own cadence."""
        with self.writer.as_default(step=self.step), tf.summary.record_if(True):
            yield

    def _choose(self, steps: list[int]) -> None:
        self._chosen = steps
        self.open_steps.assign(steps)

    def _is_open(self) -> tf.Tensor:
        self.is_used = True
        return tf.reduce_any(self.open_steps == tf.cast(self.step, tf.int64))
