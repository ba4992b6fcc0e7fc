"""Periodic work that must go on while the main thread is inside an inner loop."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger("epicycle")


class Ticker:
    """Calls `tick` every `secs` on a thread.

    An OSError is reported and the tick is tried again, since one lost heartbeat is not worth a
    run. Any other exception is raised by `check` or `stop`.
    """

    def __init__(self, secs: float, tick: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, args=(secs, tick), daemon=True)
        self._thread.start()

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.check()

    def _work(self, secs: float, tick: Callable[[], None]) -> None:
        is_failing = False
        while not self._stopped.wait(secs):
            try:
                tick()
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _log.warning("A periodic write failed, and will be tried again: %s", error)
                is_failing = True
            except Exception as failure:
                self._failure = failure
                return
