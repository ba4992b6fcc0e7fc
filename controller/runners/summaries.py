"""Lets `tf.summary` calls inside a traced step through, on chosen steps only."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from controller.compat import tf_private


class SummaryGate:
    """Records a step's summaries only if that step has been chosen.

    The choice is a variable, so one graph serves every cadence.

    Args:
      step: The step that summaries are recorded at. With None, it has a variable of its own.

    Attributes:
      is_used: Whether anything behind the gate has called `tf.summary`.
      open_steps: The two steps that were chosen last.
    """

    def __init__(self, step: tf.Variable | None = None) -> None:
        self.writer = tf_private.DeferredSummaryWriter()
        self.is_used = False
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False) if step is None else step
        # The previous choice stays open for trainers that count a step after taking it.
        self._chosen = [-1, -1]
        with tf.device("cpu:0"):
            self.open_steps = tf.Variable(self._chosen, dtype=tf.int64, trainable=False)

    def record_at(self, step: int) -> None:
        """Opens the gate for `step`."""
        self._choose([self._chosen[1], step])

    def close(self) -> None:
        """Shuts the gate for every step."""
        self._choose([-1, -1])

    @contextlib.contextmanager
    def gating(self) -> Iterator[None]:
        """Puts the `tf.summary` calls that are made within it behind the gate."""
        with self.writer.as_default(step=self.step), tf.summary.record_if(self._is_open):
            yield

    def only_if(self, condition: tf.Tensor | bool) -> contextlib.AbstractContextManager[None]:
        """Returns a context, for use within `gating`, in which `condition` must hold too."""
        return tf.summary.record_if(lambda: self._is_open() & condition)

    @contextlib.contextmanager
    def recording_now(self) -> Iterator[None]:
        """Records every summary within it, for eager code such as a hook with its own cadence."""
        with self.writer.as_default(step=self.step), tf.summary.record_if(True):
            yield

    def _choose(self, steps: list[int]) -> None:
        self._chosen = steps
        self.open_steps.assign(steps)

    def _is_open(self) -> tf.Tensor:
        self.is_used = True
        return tf.reduce_any(self.open_steps == tf.cast(self.step, tf.int64))
