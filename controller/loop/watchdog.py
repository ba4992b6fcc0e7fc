"""Notices a run that has stopped moving: says so, and sees that a stop still ends it."""

import contextlib
import dataclasses
import faulthandler
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator

from controller.policy.stillness import Stillness
from controller.records import journal
from controller.records.directory import RunDirectory
from controller.support import stopping
from controller.support.messages import describe_secs
from controller.support.stopping import StopToken
from controller.support.ticker import Ticker

_log = logging.getLogger("epicycle")

_PERIOD_SECS = 0.5
_OVERDUE_SECS = 3.0  # Of standing still, before max_run_secs applies to a launch's first loop.
_GRACE_SECS = 12.0  # For a stop to be obeyed in the usual way.
_COMPUTING_SECS = 600.0  # Tracing, compiling or a hook may compute for this long unremarked.
_STARTING = "starting"
_IN_WORDS = {"other": "between steps, where hooks run"}


@dataclasses.dataclass(frozen=True)
class Limits:
    is_overdue: Callable[[], bool]  # Whether max_run_secs is up.
    stall_secs: float | None


@dataclasses.dataclass(frozen=True)
class Place:
    step: int = 0
    activity: str = _STARTING
    batches: int | None = 0  # Scored, or read again. None if an evaluator does not count them.
    is_writing: bool = False


@contextlib.contextmanager
def watching(
    limits: Limits,
    stop: StopToken,
    locate: Callable[[], Place] = Place,
    run: RunDirectory | None = None,
) -> Iterator[None]:
    """Without a `run` it watches start-up, when there is nothing to save or record."""
    ticker = Ticker(_PERIOD_SECS, _Watchdog(limits, stop, locate, run).look)
    try:
        yield
    finally:
        ticker.stop()


class _Watchdog:
    def __init__(
        self,
        limits: Limits,
        stop: StopToken,
        locate: Callable[[], Place],
        run: RunDirectory | None,
    ) -> None:
        self._limits, self._stop, self._locate, self._run = limits, stop, locate, run
        self._first = place = locate()
        self._still = Stillness(time.monotonic(), time.process_time(), place.step, place)
        self._has_reported = self._is_past_the_limit = False
        self._stop_seen_at = math.inf

    def look(self) -> None:
        place, still, now = self._locate(), self._still, time.monotonic()
        still.observe(now, time.process_time(), place.step, place)
        if self._has_reported and not still.secs:
            self._withdraw_report()
        is_starting = place.step == self._first.step and place.activity in (_STARTING, "training")
        is_unseen = is_starting or (place.activity == "evaluating" and place.batches is None)
        stuck_secs = still.idle_secs if is_unseen else still.secs
        is_past_the_limit = stuck_secs >= (self._limits.stall_secs or math.inf)
        is_stepping = place.activity == "training" and not is_starting
        unexplained_secs = still.secs if is_stepping else still.idle_secs
        is_unusual = still.stall_secs <= unexplained_secs or (
            still.secs >= max(still.stall_secs, _COMPUTING_SECS)
        )
        if (is_unusual or is_past_the_limit) and not self._has_reported:
            self._report(place)
        if is_past_the_limit:
            self._is_past_the_limit = True
            self._stop.fail(f"{self._describe(place)}, which is past Experiment.stall_secs.")
        if stuck_secs >= _OVERDUE_SECS and self._limits.is_overdue():
            self._stop.run_out_of_time()
        if self._stop:
            self._stop_seen_at = min(self._stop_seen_at, now)
            if self._will_not_stop(place, now - self._stop_seen_at):
                self._quit()

    def _will_not_stop(self, place: Place, waited_secs: float) -> bool:
        still = self._still
        if place.activity == _STARTING:
            return waited_secs >= _GRACE_SECS or still.idle_secs >= _OVERDUE_SECS
        if min(waited_secs, still.secs) < _GRACE_SECS:
            return False
        if self._is_past_the_limit:
            return self._has_reported or not place.is_writing
        # A save or a hook may be slow, and is worth waiting for.
        if place.is_writing or place.activity not in ("training", "evaluating"):
            return False
        return self._has_reported or still.idle_secs >= max(_GRACE_SECS, 3 * still.step_secs)

    def _describe(self, place: Place) -> str:
        doing = _IN_WORDS.get(place.activity, f"while {place.activity}")
        at = "" if place.activity == _STARTING else f" at step {place.step:,}"
        return f"The run has made no progress for {describe_secs(self._still.secs)}{at}, {doing}"

    def _report(self, place: Place) -> None:
        self._has_reported = True
        report = f"{self._describe(place)}. Its threads are here:\n{_stacks()}"
        _log.warning("%s", report)
        if self._run:
            self._run.record_stall(report)

    def _withdraw_report(self) -> None:
        self._has_reported = False
        if not self._stop:
            _log.info("The run is moving again.")
        if self._run:
            self._run.record_stall(None)

    def _quit(self) -> None:
        if stopping.is_interactive():
            return
        stop, run = self._stop, self._run
        try:
            if stop.has_failed:
                _log.error("%s", stop.reason)
            else:
                _log.warning("The run is stuck, and quits (%s).", stop.reason)
            if run:
                newest = run.newest()
                _log.warning("It will resume from step %s.", f"{newest.step if newest else 0:,}")
                status = journal.FAILED if stop.has_failed else journal.INTERRUPTED
                run.record_ending(status, stop.reason)
        finally:
            stopping.exit_now(stop.exit_code)


def _stacks() -> str:
    """TensorFlow's own threads show only while they run Python, as in a py_function."""
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        return file.read().rstrip()
