"""The inner loop for GPUs, which keeps their queues full.

A loop in a graph would fetch each step's loss before it began the next. This one queues steps from
Python and looks a few times a second, while a thread takes the next batch to the devices.
"""

import functools
import math
import time
from concurrent.futures import Future
from typing import Any

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.engine import pieces
from controller.engine.feeds import Feed
from controller.engine.graph_loop import Taken, Update
from controller.engine.task_step import TaskStep
from controller.policy.cadence import StepRate

_SECS_BETWEEN_LOOKS = 0.2


class DeviceLoop:
    """Every batch that is read is taken, so that a pipeline's position stays exact.

    `update` takes a batch as `pieces.split` gives it.
    """

    def __init__(
        self, update: Update, step: TaskStep, feed: Feed, replicas: Replicas, is_halted: tf.Variable
    ) -> None:
        self._step, self._feed, self._replicas, self._is_halted = step, feed, replicas, is_halted
        self._rate, self._length = StepRate(), 1
        # A step and its loss. They stay as they are once that is not finite.
        self._last = tf.Variable([0.0, 0.0], dtype=tf.float64, trainable=False)

        def read(iterator: Any, at: tf.Tensor) -> Any:
            return pieces.split(feed.read_one(iterator, at), replicas.local_count)

        def take_step(batch: Any) -> None:
            loss = update(batch)
            now = tf.stack([tf.cast(step.count, tf.float64), loss])
            self._last.assign(tf.where(tf.math.is_finite(self._last[1]), now, self._last))

        self._read = _traced(read, feed.iterator, tf.TensorSpec([], tf.int64))
        self._take_step = _traced(take_step, pieces.split_spec(feed.spec, replicas.local_count))

    def __call__(self, num_steps: int) -> Taken:
        """Raises Abandoned."""
        wait, coming, is_alone = self._feed.wait, None, self._replicas.workers.count == 1
        first = step = last = int(self._step.count)
        end, loss = first + num_steps, 0.0
        self._last.assign([first, loss])
        while step < end and math.isfinite(loss):
            began, start, next_look = time.monotonic(), step, min(step + self._length, end)
            while step == start or (step < next_look and not wait.is_hurried):
                batch = wait.finish_read(coming or self._start_read(step), can_be_left=is_alone)
                step += 1
                reads_on = step < end and self._feed.may_read_ahead
                coming = self._start_read(step) if reads_on else None
                self._take_step(batch)
            last, loss, is_halted = self._look(step - start, began)
            if is_halted:
                end = step + (coming is not None)
        rates = {name: float(rate) for name, rate in self._step.rates_and_scales().items()}
        return Taken(first, last, loss, rates)

    def _start_read(self, step: int) -> Future[Any]:
        read = functools.partial(self._read_and_place, self._feed.iterator, step)
        return self._feed.wait.start_read(read)

    def _read_and_place(self, iterator: Any, step: int) -> Any:
        with tf.device("cpu:0"):
            batch = self._read(iterator, tf.constant(step, tf.int64))
        return pieces.placed(batch, self._replicas.devices)

    def _look(self, steps_taken: int, began: float) -> tuple[int, float, bool]:
        """Waits for the devices. Returns what all workers agree on: step, loss and halt."""
        last, loss = self._last.numpy().tolist()
        self._rate.measure(steps_taken, time.monotonic() - began)
        own = [last, loss, bool(self._is_halted), self._rate.steps_in(_SECS_BETWEEN_LOOKS)]
        lasts, losses, halts, lengths = zip(*self._replicas.workers.exchange(own), strict=True)
        self._length = lengths[0]
        return int(min(lasts)), sum(losses), any(halts)


def _traced(function: Any, *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)
