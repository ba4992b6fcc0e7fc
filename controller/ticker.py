"""Periodic work that must go on while the main thread is inside an inner loop."""

import threading
from collections.abc import Callable


class Ticker:
    """Calls `tick` every `secs` on a thread. If it raises, `check` and `stop` raise the same."""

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
        try:
            while not self._stopped.wait(secs):
                tick()
        except Exception as failure:
            self._failure = failure
