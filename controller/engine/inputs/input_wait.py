"""Times a loop's wait for batches, and lets a stop leave it, with the last step whole."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import tensorflow as tf

from controller.compat.tf_private import timestamp
from controller.support import abandoning
from controller.support.abandoning import AbandonableCaller, Abandoned
from controller.types import Batch

_log = logging.getLogger("epicycle")

_Result = TypeVar("_Result")
GiveUp = Callable[[], bool]  # It is asked a few times a second during a wait.


class InputWait:
    """Runs whatever waits for batches on another thread, so that a stop can leave it behind.

    A loop that was left stays stuck on its thread, and fails if its batch does come.

    Attributes:
      secs: The time spent waiting for batches so far.
      was_abandoned: Whether a wait was given up. TensorFlow's threads may then all be stuck, and
        only eager ops are sure to run.
    """

    def __init__(self) -> None:
        self.was_abandoned = False
        self._caller = AbandonableCaller()
        self._hurried_at = math.inf
        with tf.device("cpu:0"):
            self.secs = tf.Variable(0.0, dtype=tf.float64, trainable=False)
            self._is_waiting = tf.Variable(False, trainable=False)
            self._may_step = tf.Variable(True, trainable=False)

    def request_stop(self) -> None:
        """Notes that a stop is wanted, so that a wait is left if it lasts some seconds more."""
        self._hurried_at = min(self._hurried_at, time.monotonic())

    @property
    def is_stop_requested(self) -> bool:
        """Whether `request_stop` has been called since the last `clear_stop`."""
        return self._hurried_at < math.inf

    def clear_stop(self) -> None:
        """Undoes `request_stop`, and lets the loop take steps again."""
        self._hurried_at = math.inf
        self._may_step.assign(True)

    def timed(self, read: Callable[[], _Result]) -> _Result:
        """Traces a read, and ops that add its duration to `secs`."""
        began = timestamp()
        with tf.control_dependencies([began]):
            batch = read()
        with tf.control_dependencies(_leaves(batch)):
            self.secs.assign_add(timestamp() - began, read_value=False)
        return batch

    def trace_step(
        self, read: Callable[[], Batch], take_step: Callable[[Batch], _Result]
    ) -> _Result:
        """Traces a read and then a step, which does not begin if the read was left."""
        now_waiting = self._is_waiting.assign(True, read_value=False)
        with tf.control_dependencies([now_waiting]):
            batch = self.timed(read)
        with tf.control_dependencies(_leaves(batch)):
            has_come = self._is_waiting.assign(False, read_value=False)
        with tf.control_dependencies([has_come]):
            may_step = tf.raw_ops.Assert(condition=self._may_step.read_value(), data=["left"])
        with tf.control_dependencies([may_step]):
            return take_step(batch)

    def run_loop(self, loop: Callable[[], _Result], give_up: GiveUp | None = None) -> _Result:
        """Calls a loop that was traced with `trace_step`, and returns its result.

        Raises:
          Abandoned: If `give_up` says so while the loop waits for a batch. By default it does so
            some seconds after `request_stop`.
        """
        wants_to_leave = give_up or self._is_overdue
        try:
            return self._caller.call(loop, lambda: wants_to_leave() and self._try_to_leave())
        except tf.errors.InvalidArgumentError as error:
            if self._may_step:
                raise
            self.was_abandoned = True  # Its batch came just as it was being left.
            raise Abandoned from error

    def start_read(self, read: Callable[[], _Result]) -> Future[_Result]:
        """Begins an eager read on the input thread."""
        return self._caller.start(read)

    def finish_read(self, read: Future[_Result], *, can_be_abandoned: bool) -> _Result:
        """Waits for a read from `start_read`, and adds the wait to `secs`.

        Raises:
          Abandoned: If it `can_be_abandoned`, and has not ended some seconds after `request_stop`.
        """
        if read.done():
            return read.result()
        began = time.monotonic()
        try:
            return self._caller.finish(read, lambda: can_be_abandoned and self._is_overdue())
        except Abandoned:
            self._note_leaving()
            raise
        finally:
            self.secs.assign_add(time.monotonic() - began)

    def ask_pipeline(self, ask: Callable[[], _Result], give_up: GiveUp | None = None) -> _Result:
        """Calls `ask` on the input thread, since a pipeline is silent while its read ahead hangs.

        Raises:
          Abandoned: If `give_up` says so. By default it does so some seconds after both
            `request_stop` and this call.
        """
        began = time.monotonic()
        return self._caller.call(ask, give_up or (lambda: self._is_overdue(since=began)))

    def let_go(self, drop_pipeline: Callable[[], None], give_up: GiveUp = bool) -> None:
        """Drops a pipeline on the input thread, and waits for that only for some seconds."""
        self._caller.let_go(drop_pipeline, give_up)

    def _is_overdue(self, since: float = -math.inf) -> bool:
        return time.monotonic() - max(since, self._hurried_at) > abandoning.PATIENCE_SECS

    def _try_to_leave(self) -> bool:
        """Forbids the loop's next step if it is waiting for a batch, and returns whether it is."""
        if not self._is_waiting:
            return False
        # The loop says that its batch has come, and then reads this: one sees the other's write.
        self._may_step.assign(False)
        if not self._is_waiting:
            return False
        self._note_leaving()
        return True

    def _note_leaving(self) -> None:
        if self.is_stop_requested:
            secs = abandoning.PATIENCE_SECS
            _log.warning("The training data gave no batch in %g s. Stopping without it.", secs)
        self.was_abandoned = True


def _leaves(batch: Batch) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]
