"""The inner loop for GPUs, which keeps their queues full.

A loop in a graph would fetch each step's loss before it began the next. This one queues steps from
Python and looks at the loss a few times a second, while a thread takes the next batch to the
devices.
"""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.engine import microbatches
from controller.engine.inputs.reader import TrainingReader
from controller.engine.step.train_step import TrainStep, Update
from controller.engine.training import recent_losses
from controller.engine.training.graph_loop import LoopResult
from controller.policy.cadence import StepRate
from controller.types import Batch, ConcreteFunction, Nest

_SECS_BETWEEN_LOOKS = 0.2

# A batch as it was read, and as `microbatches.split` gives it.
_Read = tuple[Batch, Batch]


class DeviceLoop:
    """An inner loop that queues steps on the devices, and waits for them only now and then.

    Every batch that is read is taken, so that a pipeline's position stays exact.

    Args:
      update: Takes a batch as `microbatches.split` gives it.
      may_run_ahead: Whether it may read and queue beyond a loss that is not finite.
    """

    def __init__(
        self,
        *,
        update: Update,
        step: TrainStep,
        reader: TrainingReader,
        replicas: Replicas,
        is_halted: tf.Variable,
        may_run_ahead: bool,
    ) -> None:
        self._step = step
        self._reader = reader
        self._replicas = replicas
        self._is_halted = is_halted
        self._may_run_ahead = may_run_ahead
        self._rate = StepRate()
        self._steps_between_looks = 1
        self._last_queued = 0
        self._next_read: Future[_Read] | None = None
        self._queued: dict[int, Batch] = {}  # The host's copy of each batch since the last look.
        self._losses = recent_losses.RecentLosses(step.count)
        # This holds a step and its loss, which stay as they are once the loss is not finite.
        self._outcome = tf.Variable([0.0, 0.0], dtype=tf.float64, trainable=False)

        def read(iterator: tf.data.Iterator | None, position: tf.Tensor) -> _Read:
            batch = reader.read(iterator, position)
            return batch, microbatches.split(batch, replicas.local_count)

        def take_step(batch: Batch) -> None:
            loss = update(batch)
            self._losses.note(loss)
            outcome = tf.stack([tf.cast(step.count, tf.float64), loss])
            was_finite = tf.math.is_finite(self._outcome[1])
            self._outcome.assign(tf.where(was_finite, outcome, self._outcome))

        self._read = _traced(read, reader.iterator, tf.TensorSpec([], tf.int64))
        split_spec = microbatches.split_spec(reader.spec, replicas.local_count)
        self._take_step = _traced(take_step, split_spec)

    def __call__(self, num_steps: int) -> LoopResult:
        """Takes up to `num_steps` steps. It raises Abandoned if a stop comes while input hangs."""
        first = last = int(self._step.count)
        end = first + num_steps
        loss = 0.0
        self._last_queued = first
        self._next_read = None
        self._outcome.assign([first, loss])
        while self._last_queued < end and math.isfinite(loss):
            began = time.monotonic()
            self._queued = {}
            try:
                end = self._queue_steps(end)
                last, loss, is_halted = self._look(began)
            finally:
                self._remember_batch_of(last)
            if is_halted:
                end = self._last_queued
                if self._next_read is not None:  # A batch that is being read must still be taken.
                    end += 1
        rates = {name: float(rate) for name, rate in self._step.rates_and_scales().items()}
        losses = recent_losses.between(self._losses.read(), first, last)
        return LoopResult(first=first, last=last, loss=loss, losses=losses, rates=rates)

    def _queue_steps(self, end: int) -> int:
        """Queues steps up to the next look. Returns `end`, or an earlier step that is the last."""
        wait = self._reader.wait
        is_alone = self._replicas.workers.count == 1
        for _ in range(min(self._steps_between_looks, end - self._last_queued)):
            batch, parts = wait.finish_read(
                self._next_read or self._start_read(), can_be_abandoned=is_alone
            )
            self._last_queued += 1
            self._queued[self._last_queued] = batch
            if self._reader.pauses_after(self._last_queued):
                end = self._last_queued
            has_more = self._last_queued < end
            reads_ahead = has_more and self._reader.may_read_ahead and self._may_run_ahead
            self._next_read = self._start_read() if reads_ahead else None
            self._take_step(parts)
            if wait.is_stop_requested or not has_more:
                break
        return end

    def _start_read(self) -> Future[_Read]:
        read = functools.partial(self._read_and_place, self._reader.iterator, self._last_queued)
        return self._reader.wait.start_read(read)

    def _read_and_place(self, iterator: tf.data.Iterator | None, step: int) -> _Read:
        with tf.device("cpu:0"):
            batch, parts = self._read(iterator, tf.constant(step, tf.int64))
        return batch, microbatches.placed(parts, self._replicas.devices)

    def _look(self, began: float) -> tuple[int, float, bool]:
        """Waits for the devices, and returns the step, loss and halt that all workers agree on."""
        last, loss = self._outcome.numpy().tolist()
        self._rate.measure(len(self._queued), time.monotonic() - began)
        own = [last, loss, bool(self._is_halted), self._rate.steps_in(_SECS_BETWEEN_LOOKS)]
        reports = self._replicas.workers.exchange(own)
        lasts, losses, halts, step_counts = zip(*reports, strict=True)
        self._steps_between_looks = step_counts[0] if self._may_run_ahead else 1
        return int(min(lasts)), sum(losses), any(halts)

    def _remember_batch_of(self, step: int) -> None:
        """Has the reader trace a failure to this step's batch, and not to one read since."""
        if self._queued:
            newest = self._queued[self._last_queued]
            self._reader.remember(self._queued.get(step, newest))


def _traced(function: Callable[..., Nest], *specs: Nest) -> ConcreteFunction:
    return tf.function(function, autograph=False).get_concrete_function(*specs)
