"""Keeps workers in touch whatever their main threads are doing."""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

from controller.cluster.workers import Line, Workers
from controller.errors import EpicycleError
from controller.support import tf_errors, threads
from controller.support.abandoning import Abandoned, Caller
from controller.support.stopping import StopToken, exit_now

_log = logging.getLogger("epicycle")

_PERIOD_SECS = 0.2
_GRACE_SECS = 8.0  # For the chief to finish a save and record the failure.
_LINGER_SECS = 0.5  # For the last beat to reach every peer.
_FIRST_BEAT_SECS = 30.0  # Workers that have met may still be starting their devices.
_RUNNING = -1


class Heartbeat:
    """Carries signals to the chief, and its exit code back. Ends the process if a worker is lost.

    TensorFlow alone would leave an idle survivor alive for ever.

    Attributes:
      on_signal: The chief's answer to any worker's signal. Until it has a run to save, it ends all.
      is_stopping: The chief sets it, and the others learn of it within a beat.
    """

    def __init__(self, workers: Workers, timeout_secs: float) -> None:
        self.on_signal: Callable[[int], None] = self._end_on_signal
        self._workers, self._timeout_secs = workers, timeout_secs
        self._exit_code, self._heard, self.is_stopping = _RUNNING, 0, False
        self._stop, self._for_good = StopToken(), contextlib.ExitStack()
        self._for_good.enter_context(self._stop.watching())
        self._thread = threads.start("heartbeat", self._work)

    def end(self, exit_code: int) -> NoReturn:
        """The chief ends all. A failed worker waits, as the chief may be failing likewise."""
        if self._workers.is_chief and self._exit_code == _RUNNING:
            self._exit_code = exit_code
        self._thread.join(None if self._workers.is_chief else _GRACE_SECS / 2)
        exit_now(exit_code)

    @property
    def _signal(self) -> int:
        """The one that this worker has had."""
        return self._stop.exit_code - 128 if self._stop.is_requested() else 0

    def _end_on_signal(self, number: int) -> None:
        if self._workers.is_chief and self._exit_code == _RUNNING:
            self._exit_code = 128 + number

    def _work(self) -> NoReturn:
        try:
            exit_code = self._first_beat()
            while exit_code == _RUNNING:
                time.sleep(_PERIOD_SECS)
                exit_code = self._beat(self._timeout_secs)
        except tf.errors.OpError as error:
            exit_now(self._after_losing_touch(error))
        # A peer that begins this beat has the code. One that fails in it may simply have ended.
        with contextlib.suppress(tf.errors.OpError):
            self._beat(_GRACE_SECS / 2)
        time.sleep(_LINGER_SECS)
        if not self._workers.is_chief:
            _log.info("The chief has ended the run, with exit code %d.", exit_code)
        exit_now(exit_code)

    def _first_beat(self) -> int:
        """A dead worker cannot yet be told from a slow one, so a signal ends the wait."""
        secs = max(self._timeout_secs, _FIRST_BEAT_SECS)
        deaf_until = time.monotonic() + _GRACE_SECS / 4

        def is_unwanted() -> bool:
            return bool(self._signal) and time.monotonic() > deaf_until

        try:
            return Caller().call(lambda: self._beat(secs), give_up=is_unwanted)
        except Abandoned:
            exit_now(128 + self._signal)

    def _beat(self, timeout_secs: float) -> int:
        own = tf.constant([self._signal, self._exit_code, int(self.is_stopping)], tf.int64)
        news = self._workers.gather(own, Line.HEARTBEAT, timeout_secs)
        signals, exit_codes, stops = news.numpy().T
        if stops.any():
            self.is_stopping = True
        if signals.any():
            self._heard = int(signals.max())
            self.on_signal(self._heard)
        return int(exit_codes[0])

    def _after_losing_touch(self, error: tf.errors.OpError) -> int:
        """Returns the exit code."""
        if self._exit_code != _RUNNING:  # The chief is done, whatever has become of the rest.
            return self._exit_code
        is_silent = isinstance(error, tf.errors.DeadlineExceededError)
        hint = " If it was only busy, raise Experiment.worker_timeout_secs." * is_silent
        _log.error("Lost touch with a worker. Launch all of them again to resume.%s", hint)
        has_run = self._workers.is_chief and self.on_signal != self._end_on_signal
        deadline = time.monotonic() + _GRACE_SECS
        while has_run and self._exit_code == _RUNNING and time.monotonic() < deadline:
            time.sleep(_PERIOD_SECS)
        if self._exit_code > 1:
            return self._exit_code
        return 128 + number if (number := self._signal or self._heard) else 1


@contextlib.contextmanager
def ending_together(heartbeat: Heartbeat | None) -> Iterator[None]:
    """Reports a worker's failure here, since its process cannot unwind in the usual way."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if heartbeat is None:
            raise
        exit_code = 1
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            exit_code = error.code or 0
        elif isinstance(error, EpicycleError):
            _log.error("%s", error.message)
            exit_code = error.exit_code
        elif isinstance(error, tf.errors.OpError) and tf_errors.is_of_a_collective(error):
            _log.error(
                "Lost touch with a worker in the middle of a step: %s.", type(error).__name__
            )
        else:
            traceback.print_exc()
        heartbeat.end(exit_code)
