"""Notices a signal or the time limit, even while TensorFlow holds the main thread."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from controller.errors import RunError
from controller.support import threads

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
EXIT_OUT_OF_TIME = 75

_log = logging.getLogger("epicycle")
_SHOW_CURSOR = b"\x1b[?25h"
_STDOUT = 1
_STDERR = 2
_listeners: list[threading.Thread] = []
_mask_before_fork = threading.local()


class StopToken:
    """A request to stop soon and resume later, which any thread may make or read.

    Args:
      signals: The signals that request a stop while it is `watching`.

    Attributes:
      reason: The first request's reason, or None if there has been no request.
      exit_code: What the process should exit with for that request.
    """

    def __init__(self, signals: Sequence[int] = STOP_SIGNALS) -> None:
        self.reason: str | None = None
        self.exit_code = 0
        self._signals = signals
        self._callbacks: list[Callable[[], None]] = []
        self._alarm: threading.Timer | None = None
        self._had_ctrl_c = False
        self._caught: Sequence[int] = ()

    def is_requested(self) -> bool:
        return self.reason is not None

    @property
    def has_failed(self) -> bool:
        """Whether the first request came from `fail`."""
        return self.exit_code == RunError.exit_code

    def on_request(self, callback: Callable[[], None]) -> None:
        """Has each request call `callback`, on the thread that makes it, to hasten the stop."""
        self._callbacks.append(callback)

    def fail(self, reason: str) -> None:
        """Requests a stop after which the launch counts as failed."""
        self._note(reason, RunError.exit_code)
        self._hasten()

    def run_out_of_time(self) -> None:
        """Requests a stop because `max_run_secs` is up."""
        self._note("max_run_secs is up", EXIT_OUT_OF_TIME)
        self._hasten()

    def stop_on(self, signal_number: int) -> None:
        """Requests a stop as that signal would."""
        self._note_signal(signal_number)
        self._hasten()

    def run_out_of_time_in(self, secs: float) -> None:
        """Sets an alarm that calls `run_out_of_time`, unless one is set already."""
        if secs <= 0:
            self.run_out_of_time()
        elif self._alarm is None and secs < math.inf:
            self._alarm = threads.start_timer(secs, self.run_out_of_time)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Turns signals into requests for a block, and cancels any alarm at its end."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._cancel_alarm)
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                _listen(cleanup, self._on_signal)
                self._caught = _without_a_claimed_hangup(self._signals)
                for number in self._caught:
                    previous = signal.signal(number, lambda number, _: self._note_signal(number))
                    cleanup.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    def _hasten(self) -> None:
        for callback in self._callbacks:
            callback()

    def _on_signal(self, number: int) -> None:
        """Acts on a signal as soon as it comes, on the listener's thread."""
        if number == signal.SIGINT and self._had_ctrl_c:
            quit_at_once(number)
        if number in self._caught:
            if number == signal.SIGINT and not is_interactive():
                self._had_ctrl_c = True
            self.stop_on(number)
            hint = " Press Ctrl-C again to quit at once." if self._had_ctrl_c else ""
            _log.info("Stopping on %s.%s", signal.Signals(number).name, hint)

    def _note_signal(self, number: int) -> None:
        self._note(signal.Signals(number).name, 128 + number)

    def _note(self, reason: str, exit_code: int) -> None:
        if self.reason is None:
            # The code is set first, since another thread reads it once it sees a reason.
            self.exit_code = exit_code
            self.reason = reason

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm.join()


@contextlib.contextmanager
def quitting_on_signals() -> Iterator[None]:
    """Makes a stop signal end the process at once, for when there is nothing to save.

    The default action would not do, since a container's first process ignores SIGTERM.
    """

    def on_signal(number: int) -> None:
        if signal.getsignal(number) is quit_at_once:
            quit_at_once(number)

    for number in _without_a_claimed_hangup(STOP_SIGNALS):
        signal.signal(number, quit_at_once)
    with contextlib.ExitStack() as cleanup:
        _listen(cleanup, on_signal)
        yield


def is_interactive() -> bool:
    """Returns whether this is a notebook's kernel or a prompt, which quitting would end too."""
    return hasattr(sys, "ps1")


def quit_at_once(signal_number: int, _frame: object = None) -> NoReturn:
    """Ends the process. Like SIGKILL, that is safe at any moment, since every commit is atomic."""
    _exit(128 + signal_number)


def exit_now(code: int) -> NoReturn:
    """Flushes output and ends the process, where an orderly exit would wait for a stuck thread."""
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    finally:  # Ctrl-C may have closed the pipe.
        _exit(code)


def _exit(code: int) -> NoReturn:
    try:
        if os.isatty(_STDOUT):
            os.write(_STDOUT, _SHOW_CURSOR + b"\n")
    finally:
        os._exit(code)


def _without_a_claimed_hangup(signals: Sequence[int]) -> list[int]:
    """Leaves out SIGHUP if it is ignored, as under nohup, or the program has a use for it."""
    is_free = signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, quit_at_once)
    return [number for number in signals if is_free or number != signal.SIGHUP]


def _listen(cleanup: contextlib.ExitStack, on_signal: Callable[[int], None]) -> None:
    """Starts a thread that calls `on_signal` with each signal's number, until `cleanup` closes.

    A Python handler waits until a tf.function returns, but the wakeup pipe is written at once.
    """
    terminals = [descriptor for descriptor in (_STDOUT, _STDERR) if os.isatty(descriptor)]
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        while number := os.read(reader, 1)[0]:  # A zero ends the thread.
            _silence_closed(terminals)
            on_signal(number)

    listener = threads.start("signals", listen)
    cleanup.callback(os.close, reader)
    cleanup.callback(os.close, writer)
    cleanup.callback(listener.join)
    cleanup.callback(os.write, writer, b"\0")
    previous_wakeup_fd = signal.set_wakeup_fd(writer)
    cleanup.callback(signal.set_wakeup_fd, previous_wakeup_fd)
    cleanup.callback(_listeners.remove, listener)
    _listeners.append(listener)


def _silence_closed(terminals: Sequence[int]) -> None:
    """Discards output to any terminal that has closed. A write would fail, a hook's `print` too."""
    for descriptor in terminals:
        if not os.isatty(descriptor):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _block_signals() -> None:
    _mask_before_fork.value = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask_before_fork.value)


def _let_child_die_alone() -> None:
    """Keeps a forked child's signals from our wakeup pipe. A pool ends its workers with SIGTERM."""
    if _listeners:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        # These reach the whole group, and the trainer may be waiting for this worker.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    _unblock_signals()


os.register_at_fork(
    before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_let_child_die_alone
)
