"""Keeps workers in touch whatever their main threads are doing."""

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

from controller.cluster.workers import Line, Workers
from controller.errors import EpicycleError
from controller.support.interruption import exit_now

_log = logging.getLogger("epicycle")

_PERIOD_SECS = 0.2
_GRACE_SECS = 8.0  # For the chief to finish a save and record the failure.
_LINGER_SECS = 0.5  # For the last beat to reach every peer.
_RUNNING = -1


class Heartbeat:
    """Carries signals to the chief, and its exit code back. Ends the process if a worker is lost.

    TensorFlow alone would leave an idle survivor alive for ever.
    """

    def __init__(self, workers: Workers, timeout_secs: float) -> None:
        self.signal = 0  # The one that this worker has had.
        self.on_signal: Callable[[int], None] = lambda number: None
        self._workers, self._timeout_secs = workers, timeout_secs
        self._exit_code = _RUNNING
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def end(self, exit_code: int) -> NoReturn:
        """The chief ends all. A failed worker waits, as the chief may be failing likewise."""
        if self._workers.is_chief:
            self._exit_code = exit_code
        self._thread.join(None if self._workers.is_chief else _GRACE_SECS / 2)
        exit_now(exit_code)

    def _work(self) -> None:
        is_chief = self._workers.is_chief
        try:
            while (exit_code := self._beat()) == _RUNNING:
                time.sleep(_PERIOD_SECS)
            time.sleep(_LINGER_SECS)
        except tf.errors.OpError as error:
            if self._exit_code != _RUNNING:  # The chief is done, whatever has become of the rest.
                return
            is_silent = isinstance(error, tf.errors.DeadlineExceededError)
            hint = " If it was only busy, raise Experiment.worker_timeout_secs." * is_silent
            _log.error("Lost touch with a worker. Launch all of them again to resume.%s", hint)
            deadline = time.monotonic() + _GRACE_SECS
            while is_chief and self._exit_code == _RUNNING and time.monotonic() < deadline:
                time.sleep(_PERIOD_SECS)
            exit_now(max(self._exit_code, 1))
        if not is_chief:
            _log.info("The chief has ended the run, with exit code %d.", exit_code)
            exit_now(exit_code)

    def _beat(self) -> int:
        news = tf.constant([self.signal, self._exit_code], tf.int64)
        signals, exit_codes = (
            self._workers.gather(news, Line.HEARTBEAT, self._timeout_secs).numpy().T
        )
        if signals.any():
            self.on_signal(int(signals.max()))
        return int(exit_codes[0])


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
        elif isinstance(error, tf.errors.OpError) and "ollective" in error.message:
            _log.error(
                "Lost touch with a worker in the middle of a step: %s.", type(error).__name__
            )
        else:
            traceback.print_exc()
        heartbeat.end(exit_code)
