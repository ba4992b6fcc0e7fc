"""Notices a signal or the time limit, even while TensorFlow holds the main thread."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
EXIT_OUT_OF_TIME = 75

_log = logging.getLogger("epicycle")
_SHOW_CURSOR = b"\x1b[?25h"
_catching = threading.Event()
_mask_before_fork = threading.local()


class Interruption:
    """A request to stop soon and resume later. `halt` is called, from any thread, to hasten it."""

    def __init__(self, halt: Callable[[], None], signals: Sequence[int] = STOP_SIGNALS) -> None:
        self._halt, self._signals = halt, signals
        self._alarm: threading.Timer | None = None
        self.reason: str | None = None
        self.exit_code = 0

    def __bool__(self) -> bool:
        return self.reason is not None

    def run_out_of_time(self) -> None:
        self._note("max_run_secs is up", EXIT_OUT_OF_TIME)
        self._halt()

    def stop_on(self, signal_number: int) -> None:
        self._note_signal(signal_number)
        self._halt()

    def run_out_of_time_in(self, secs: float) -> None:
        if secs <= 0:
            self.run_out_of_time()
        elif self._alarm is None and secs < math.inf:
            self._alarm = threading.Timer(min(secs, threading.TIMEOUT_MAX), self.run_out_of_time)
            self._alarm.daemon = True
            self._alarm.start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._cancel_alarm)
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                self._catch_signals(cleanup)
            yield

    def _catch_signals(self, cleanup: contextlib.ExitStack) -> None:
        # A Python handler waits until a tf.function returns; the wakeup pipe is written at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        listener = threading.Thread(target=self._listen, args=(reader,), daemon=True)
        listener.start()
        cleanup.callback(os.close, reader)
        cleanup.callback(os.close, writer)
        cleanup.callback(listener.join)
        cleanup.callback(os.write, writer, b"\0")
        cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        cleanup.callback(_catching.clear)
        _catching.set()
        for number in self._signals:
            previous = signal.signal(number, lambda number, _: self._note_signal(number))
            cleanup.callback(signal.signal, number, previous or signal.SIG_DFL)

    def _listen(self, reader: int) -> None:
        had_ctrl_c = False
        while number := os.read(reader, 1)[0]:
            if number == signal.SIGINT and had_ctrl_c:
                quit_at_once(number)
            if number in self._signals:
                # Quitting would take a notebook's kernel, or a prompt, with it.
                had_ctrl_c |= number == signal.SIGINT and not hasattr(sys, "ps1")
                self.stop_on(number)
                hint = " Press Ctrl-C again to quit at once." if had_ctrl_c else ""
                _log.info("Stopping on %s.%s", signal.Signals(number).name, hint)

    def _note_signal(self, number: int) -> None:
        self._note(signal.Signals(number).name, 128 + number)

    def _note(self, reason: str, exit_code: int) -> None:
        if self.reason is None:
            self.exit_code, self.reason = exit_code, reason

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm.join()


def quit_at_once(signal_number: int, _frame: object = None) -> None:
    """Safe at any moment, for the same reason that SIGKILL is: every commit is atomic."""
    if sys.stdout.isatty():
        os.write(sys.stdout.fileno(), _SHOW_CURSOR + b"\n")
    os._exit(128 + signal_number)


def _block_signals() -> None:
    _mask_before_fork.value = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask_before_fork.value)


def _let_child_die_alone() -> None:
    """A pool ends its forked workers with SIGTERM, which must not reach our wakeup pipe."""
    if _catching.is_set():
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        # Ctrl-C reaches the whole group, and the trainer may be waiting for this worker.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _unblock_signals()


os.register_at_fork(
    before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_let_child_die_alone
)
