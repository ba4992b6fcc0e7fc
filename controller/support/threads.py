"""Starts every thread that Epicycle has, each under a name that shows in a stall report."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable

_log = logging.getLogger("epicycle")


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    """Runs `work` on a new thread, which does not keep the process from ending."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def start_timer(secs: float, work: Callable[[], object]) -> threading.Timer:
    """Runs `work` once, after `secs`, unless the timer is cancelled first."""
    timer = threading.Timer(min(secs, threading.TIMEOUT_MAX), work)
    timer.daemon = True
    timer.start()
    return timer


def executor(name: str, count: int = 1) -> concurrent.futures.ThreadPoolExecutor:
    """Returns an executor with `count` threads. The process waits for its work before it ends."""
    return concurrent.futures.ThreadPoolExecutor(max_workers=count, thread_name_prefix=name)


class Ticker:
    """Calls `tick` every `secs`, also while the main thread is inside an inner loop.

    An OSError is reported and the tick is tried again, since one lost heartbeat is not worth a
    run. Any other exception is raised by `check` or `stop`. As a context manager, it stops on exit.
    """

    def __init__(self, name: str, secs: float, tick: Callable[[], None]) -> None:
        self._secs = secs
        self._tick = tick
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._thread = start(name, self._work)

    def __enter__(self) -> "Ticker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check(self) -> None:
        """Raises the exception that ended the ticks, once."""
        failure = self._failure
        self._failure = None
        if failure:
            raise failure

    def stop(self) -> None:
        """Ends the ticks, and waits for one that is under way."""
        self._stopped.set()
        self._thread.join()
        self.check()

    def _work(self) -> None:
        is_failing = False
        while not self._stopped.wait(self._secs):
            try:
                self._tick()
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _log.warning("A periodic write failed, and will be tried again: %s", error)
                is_failing = True
            except Exception as failure:
                self._failure = failure
                return
