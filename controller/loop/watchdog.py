"""Notices a run that has stopped moving: says so, and sees that a stop still ends it."""

import dataclasses
import faulthandler
import logging
import math
import tempfile
import time
from collections.abc import Callable

from controller.policy.stillness import StallTimer
from controller.records import journal
from controller.records.directory import RunDirectory
from controller.support import files, stopping
from controller.support.messages import describe_secs
from controller.support.stopping import StopToken

_log = logging.getLogger("epicycle")

PERIOD_SECS = 0.5
# A launch must stand still for this long before max_run_secs applies to its first loop.
_OVERDUE_SECS = 3.0
_GRACE_SECS = 12.0  # A stop has this long to be obeyed in the usual way.
_COMPUTING_SECS = 600.0  # Tracing, compiling or a hook may compute for this long unremarked.
_STARTING = "starting"
_IN_WORDS = {"other": "between steps, where hooks run"}


@dataclasses.dataclass(frozen=True)
class Position:
    """Where a launch is. The launch moves for as long as this keeps changing.

    Attributes:
      activity: What the timesheet charges its time to.
      batches: How many it has scored, or read again. None if an evaluator does not count them.
      is_writing: Whether a checkpoint is being written.
    """

    step: int = 0
    activity: str = _STARTING
    batches: int | None = 0
    is_writing: bool = False


class Watchdog:
    """Watches one phase of a launch. Call `look` every `PERIOD_SECS`, from another thread.

    Args:
      stop: It requests a stop on this, and ends the process if one is not obeyed.
      locate: Returns where the launch is.
      is_overdue: Returns whether `max_run_secs` is up.
      stall_secs: How long the launch may stand still before it fails.
      run: Where it records a stall. None during start-up, when there is nothing to record in.
    """

    def __init__(
        self,
        *,
        stop: StopToken,
        locate: Callable[[], Position],
        is_overdue: Callable[[], bool],
        stall_secs: float | None,
        run: RunDirectory | None,
    ) -> None:
        self._stop = stop
        self._locate = locate
        self._is_overdue = is_overdue
        self._stall_secs = stall_secs or math.inf
        self._run = run
        position = locate()
        self._first_step = position.step
        self._still = StallTimer(time.monotonic(), time.process_time(), position.step, position)
        self._has_reported = False
        self._is_past_the_limit = False
        self._stop_seen_at = math.inf

    def look(self) -> None:
        """Reports a stall, enforces the time limits, and ends a process that will not stop."""
        position = self._locate()
        now = time.monotonic()
        self._still.observe(now, time.process_time(), position.step, position)
        if self._has_reported and not self._still.secs:
            self._withdraw_report()

        stuck_secs = self._stuck_secs(position)
        is_past_the_limit = stuck_secs >= self._stall_secs
        if (self._is_unusually_still(position) or is_past_the_limit) and not self._has_reported:
            self._report(position)
        if is_past_the_limit:
            self._is_past_the_limit = True
            self._stop.fail(f"{self._describe(position)}, which is past Experiment.stall_secs.")
        if stuck_secs >= _OVERDUE_SECS and self._is_overdue():
            self._stop.run_out_of_time()

        if self._stop.is_requested():
            self._stop_seen_at = min(self._stop_seen_at, now)
            if self._will_not_stop(position, waited_secs=now - self._stop_seen_at):
                self._quit()

    def _is_starting(self, position: Position) -> bool:
        """Returns whether the launch is starting up, or has yet to finish its first step."""
        return position.step == self._first_step and position.activity in (_STARTING, "training")

    def _stuck_secs(self, position: Position) -> float:
        """Returns how long the launch has been stuck.

        Where progress cannot be seen, only the time in which the process was idle counts.
        """
        is_uncounted = position.activity == "evaluating" and position.batches is None
        is_unseen = self._is_starting(position) or is_uncounted
        return self._still.idle_secs if is_unseen else self._still.secs

    def _is_unusually_still(self, position: Position) -> bool:
        """Returns whether the launch has stood still for long enough to tell the user."""
        still = self._still
        is_stepping = position.activity == "training" and not self._is_starting(position)
        unexplained_secs = still.secs if is_stepping else still.idle_secs
        has_computed_too_long = still.secs >= max(still.stall_secs, _COMPUTING_SECS)
        return unexplained_secs >= still.stall_secs or has_computed_too_long

    def _will_not_stop(self, position: Position, waited_secs: float) -> bool:
        """Returns whether to give up on a stop that was requested `waited_secs` ago."""
        still = self._still
        if position.activity == _STARTING:
            return waited_secs >= _GRACE_SECS or still.idle_secs >= _OVERDUE_SECS
        if min(waited_secs, still.secs) < _GRACE_SECS:
            return False
        if self._is_past_the_limit:
            return self._has_reported or not position.is_writing
        # A save or a hook may be slow, and is worth waiting for.
        if position.is_writing or position.activity not in ("training", "evaluating"):
            return False
        return self._has_reported or still.idle_secs >= max(_GRACE_SECS, 3 * still.step_secs)

    def _describe(self, position: Position) -> str:
        doing = _IN_WORDS.get(position.activity, f"while {position.activity}")
        at = "" if position.activity == _STARTING else f" at step {position.step:,}"
        return f"The run has made no progress for {describe_secs(self._still.secs)}{at}, {doing}"

    def _report(self, position: Position) -> None:
        self._has_reported = True
        report = f"{self._describe(position)}. Its threads are here:\n{_stacks()}"
        _log.warning("%s", report)
        if self._run:
            self._run.record_stall(report)

    def _withdraw_report(self) -> None:
        self._has_reported = False
        if not self._stop.is_requested():
            _log.info("The run is moving again.")
        if self._run:
            self._run.record_stall(None)

    def _quit(self) -> None:
        """Records how the launch ended, and ends the process unless it is an interactive one."""
        if stopping.is_interactive():
            return
        stop = self._stop
        run = self._run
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
                files.wait_for_upload(run.path)
        finally:
            stopping.exit_now(stop.exit_code)


def _stacks() -> str:
    """Returns the stack of each thread.

    TensorFlow's own threads show only while they run Python, as in a py_function.
    """
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        return file.read().rstrip()
