"""One launch of a run: its stop, its time limit, and all that must end when it ends."""

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable

from controller.loop import watchdog
from controller.loop.watchdog import Position, Watchdog
from controller.policy.cadence import Clock
from controller.records.directory import RunDirectory
from controller.support import threads
from controller.support.stopping import StopToken


class Launch(contextlib.ExitStack):
    """A context that owns what a launch holds, and lets go of it in reverse order.

    The reader, the signal handlers, the lock, the open run directory and the progress display are
    entered into it, each with any thread that it has. So nothing outlasts the `with` block, however
    the launch ends. Signals, the time limit and the watchdog all ask for a stop on the one `stop`.

    Args:
      max_run_secs: How long it may run, counted from `began`.
      stall_secs: How long it may go without progress.
      began: When it began, by `time.monotonic`. By default, now.
      clock: Returns the time in seconds, for the time limit and the cadences.
    """

    def __init__(
        self,
        *,
        max_run_secs: float | None = None,
        stall_secs: float | None = None,
        began: float | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        super().__init__()
        self.stop = StopToken()
        self.clock = clock
        self._stall_secs = stall_secs
        self._began = time.monotonic() if began is None else began
        secs_spent = 0.0 if began is None else self.elapsed_secs()
        self._deadline = clock() + (max_run_secs or math.inf) - secs_spent

    def elapsed_secs(self) -> float:
        return time.monotonic() - self._began

    def secs_left(self) -> float:
        return self._deadline - self.clock()

    def building(self) -> threads.Ticker:
        """Returns a context that ends the process if building the model or its inputs hangs.

        There is nothing to stop and save yet. So a stall that passes is forgotten.
        """
        return self._watching(StopToken(), Position, run=None)

    def watchdog(
        self, locate: Callable[[], Position], run: RunDirectory | None = None
    ) -> threads.Ticker:
        """Returns a context within which a thread watches for stalls, and for stops that hang.

        Args:
          locate: Returns where the launch is.
          run: Where to record a stall, once the run directory is open.
        """
        return self._watching(self.stop, locate, run)

    def executor(self, name: str) -> concurrent.futures.Executor:
        """Returns a thread to hand work to. The launch waits for that work before it ends."""
        return self.enter_context(threads.executor(name))

    def _watching(
        self, stop: StopToken, locate: Callable[[], Position], run: RunDirectory | None
    ) -> threads.Ticker:
        dog = Watchdog(
            stop=stop,
            locate=locate,
            is_overdue=lambda: self.secs_left() <= 0,
            stall_secs=self._stall_secs,
            run=run,
        )
        return threads.Ticker("watchdog", watchdog.PERIOD_SECS, dog.look)
