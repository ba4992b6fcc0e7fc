"""Keeps workers in touch whatever their main threads are doing."""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

from controller.cluster.workers import Channel, Workers
from controller.errors import EpicycleError
from controller.support import tf_errors, threads
from controller.support.abandoning import AbandonableCaller, Abandoned
from controller.support.stopping import StopToken, exit_now

_log = logging.getLogger("epicycle")

_PERIOD_SECS = 0.2
_GRACE_SECS = 8.0  # The chief has this long to finish a save and record the failure.
_LINGER_SECS = 0.5  # The last beat has this long to reach every peer.
_FIRST_BEAT_SECS = 30.0  # After the rendezvous, workers may still be starting their devices.
_RUNNING = -1  # It stands for the exit code until there is one.
_LEAVING = -2  # It stands for one if the workers' scripts are to go on.


class Heartbeat:
    """Carries signals to the chief, and its exit code back. Ends the process if a worker is lost.

    In each beat, a thread on every worker exchanges its state with the others. TensorFlow alone
    would leave an idle survivor alive for ever.

    Attributes:
      on_signal: The chief's answer to any worker's signal. Until it has a run to save, it ends all.
      is_stopping: The chief sets it, and the others learn of it within a beat.
    """

    def __init__(self, workers: Workers, timeout_secs: float) -> None:
        self.on_signal: Callable[[int], None] = self._end_on_signal
        self.is_stopping = False
        self._workers = workers
        self._timeout_secs = timeout_secs
        self._exit_code = _RUNNING
        self._any_workers_signal = 0
        self._stop = StopToken()
        self._watching_signals = contextlib.ExitStack()  # Only `leave` closes it.
        self._watching_signals.enter_context(self._stop.watching())
        self._thread = threads.start("heartbeat", self._work)

    def end(self, exit_code: int) -> NoReturn:
        """Ends this process, and on the chief every other worker too.

        A worker that has failed waits a while first, as the chief may be failing likewise.
        """
        self._set_exit_code(exit_code)
        self._thread.join(None if self._workers.is_chief else _GRACE_SECS / 2)
        exit_now(exit_code)

    def leave(self) -> None:
        """Ends the beats, and lets the process go on. Every worker must call it."""
        self._set_exit_code(_LEAVING)
        self._thread.join()
        self._watching_signals.close()

    @property
    def _own_signal(self) -> int:
        """The number of the signal that this worker has had, or 0."""
        return self._stop.exit_code - 128 if self._stop.is_requested() else 0

    def _end_on_signal(self, number: int) -> None:
        self._set_exit_code(128 + number)

    def _set_exit_code(self, exit_code: int) -> None:
        """Sets the code that the next beat ends the run with. Only the chief's first counts."""
        if self._workers.is_chief and self._exit_code == _RUNNING:
            self._exit_code = exit_code

    def _work(self) -> None:
        """Beats until the chief leaves. An exit code, or the loss of a worker, ends the process."""
        try:
            exit_code = self._first_beat()
            while exit_code == _RUNNING:
                time.sleep(_PERIOD_SECS)
                exit_code = self._beat(self._timeout_secs)
        except tf.errors.OpError as error:
            exit_now(self._after_losing_touch(error))
        if exit_code == _LEAVING:
            return
        # A peer that begins this beat has the code. One that fails in it may simply have ended.
        with contextlib.suppress(tf.errors.OpError):
            self._beat(_GRACE_SECS / 2)
        time.sleep(_LINGER_SECS)
        if not self._workers.is_chief:
            _log.info("The chief has ended the run, with exit code %d.", exit_code)
        exit_now(exit_code)

    def _first_beat(self) -> int:
        """Beats once, with a longer timeout.

        A dead worker cannot yet be told from a slow one, so a signal ends the wait.
        """
        timeout_secs = max(self._timeout_secs, _FIRST_BEAT_SECS)
        earliest_give_up = time.monotonic() + _GRACE_SECS / 4

        def give_up() -> bool:
            return bool(self._own_signal) and time.monotonic() > earliest_give_up

        try:
            return AbandonableCaller().call(lambda: self._beat(timeout_secs), give_up=give_up)
        except Abandoned:
            exit_now(128 + self._own_signal)

    def _beat(self, timeout_secs: float) -> int:
        """Exchanges state with every worker, and returns the chief's exit code or _RUNNING."""
        state = tf.constant([self._own_signal, self._exit_code, int(self.is_stopping)], tf.int64)
        states = self._workers.gather(state, Channel.HEARTBEAT, timeout_secs)
        signals, exit_codes, stops = states.numpy().T
        if stops.any():
            self.is_stopping = True
        if signals.any():
            self._any_workers_signal = int(signals.max())
            self.on_signal(self._any_workers_signal)
        return int(exit_codes[0])

    def _after_losing_touch(self, error: tf.errors.OpError) -> int:
        """Reports a lost worker, gives the chief time to end its run, and returns the exit code."""
        if self._exit_code != _RUNNING:  # The chief is done, whatever has become of the rest.
            return 1 if self._exit_code == _LEAVING else self._exit_code
        hint = ""
        if isinstance(error, tf.errors.DeadlineExceededError):
            hint = " If it was only busy, raise Experiment.worker_timeout_secs."
        _log.error("Lost touch with a worker. Launch all of them again to resume.%s", hint)
        has_run = self._workers.is_chief and self.on_signal != self._end_on_signal
        deadline = time.monotonic() + _GRACE_SECS
        while has_run and self._exit_code == _RUNNING and time.monotonic() < deadline:
            time.sleep(_PERIOD_SECS)
        if self._exit_code > 1:
            return self._exit_code
        signal_number = self._own_signal or self._any_workers_signal
        return 128 + signal_number if signal_number else 1


@contextlib.contextmanager
def ending_together(heartbeat: Heartbeat | None) -> Iterator[None]:
    """Reports a failure in the block and ends the worker through its heartbeat, if it has one.

    A worker's process cannot unwind in the usual way.
    """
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
