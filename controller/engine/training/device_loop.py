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
from controller.engine import microbatches
from controller.engine.inputs.reader import TrainingReader
from controller.engine.step.train_step import TrainStep
from controller.engine.training import recent_losses
from controller.engine.training.graph_loop import LoopResult, Update
from controller.policy.cadence import StepRate

_SECS_BETWEEN_LOOKS = 0.2


class DeviceLoop:
    """Every batch that is read is taken, so that a pipeline's position stays exact.

    `update` takes a batch as `pieces.split` gives it. Unless it `may_run_ahead`, it neither reads
    nor queues beyond a loss that is not finite.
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
        self._step, self._reader, self._replicas, self._is_halted = (
            step,
            reader,
            replicas,
            is_halted,
        )
        self._rate, self._length = StepRate(), 1
        self._step_queued, self._may_run_ahead = 0, may_run_ahead
        self._losses = recent_losses.RecentLosses(step.count)
        self._coming: Future[Any] | None = None
        self._queued: dict[int, Any] = {}  # The host's copy of each batch since the last look.
        # A step and its loss. They stay as they are once that is not finite.
        self._last = tf.Variable([0.0, 0.0], dtype=tf.float64, trainable=False)

        def read(iterator: Any, at: tf.Tensor) -> tuple[Any, Any]:
            batch = reader.read(iterator, at)
            return batch, microbatches.split(batch, replicas.local_count)

        def take_step(batch: Any) -> None:
            self._losses.note(loss := update(batch))
            now = tf.stack([tf.cast(step.count, tf.float64), loss])
            self._last.assign(tf.where(tf.math.is_finite(self._last[1]), now, self._last))

        self._read = _traced(read, reader.iterator, tf.TensorSpec([], tf.int64))
        self._take_step = _traced(
            take_step, microbatches.split_spec(reader.spec, replicas.local_count)
        )

    def __call__(self, num_steps: int) -> LoopResult:
        """Raises Abandoned."""
        first = last = self._step_queued = int(self._step.count)
        end, loss, self._coming = first + num_steps, 0.0, None
        self._last.assign([first, loss])
        while self._step_queued < end and math.isfinite(loss):
            began, self._queued = time.monotonic(), {}
            try:
                self._queue_steps(end)
                last, loss, is_halted = self._look(began)
            finally:  # So that a failure is traced to its batch, and not to one read since.
                if self._queued:
                    self._reader.remember(self._queued.get(last, self._queued[self._step_queued]))
            if is_halted:
                end = self._step_queued + (self._coming is not None)
        rates = {name: float(rate) for name, rate in self._step.rates_and_scales().items()}
        losses = recent_losses.between(self._losses.read(), first, last)
        return LoopResult(first, last, loss, losses, rates)

    def _queue_steps(self, end: int) -> None:
        """Up to the next look."""
        wait, is_alone = self._reader.wait, self._replicas.workers.count == 1
        for _ in range(min(self._length, end - self._step_queued)):
            batch, parts = wait.finish_read(
                self._coming or self._start_read(), can_be_left=is_alone
            )
            self._step_queued += 1
            self._queued[self._step_queued] = batch
            reads_on = (
                self._step_queued < end and self._reader.may_read_ahead and self._may_run_ahead
            )
            self._coming = self._start_read() if reads_on else None
            self._take_step(parts)
            if wait.is_hurried:
                return

    def _start_read(self) -> Future[Any]:
        read = functools.partial(self._read_and_place, self._reader.iterator, self._step_queued)
        return self._reader.wait.start_read(read)

    def _read_and_place(self, iterator: Any, step: int) -> tuple[Any, Any]:
        with tf.device("cpu:0"):
            batch, parts = self._read(iterator, tf.constant(step, tf.int64))
        return batch, microbatches.placed(parts, self._replicas.devices)

    def _look(self, began: float) -> tuple[int, float, bool]:
        """Waits for the devices. Returns what all workers agree on: step, loss and halt."""
        last, loss = self._last.numpy().tolist()
        self._rate.measure(len(self._queued), time.monotonic() - began)
        own = [last, loss, bool(self._is_halted), self._rate.steps_in(_SECS_BETWEEN_LOOKS)]
        lasts, losses, halts, lengths = zip(*self._replicas.workers.exchange(own), strict=True)
        self._length = lengths[0] if self._may_run_ahead else 1
        return int(min(lasts)), sum(losses), any(halts)


def _traced(function: Any, *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)
