"""Keeps a launch's entry in the journal current while it runs."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from controller.records.journal import Journal, heartbeat_secs
from controller.support.threads import Ticker


class Timesheet:
    """Charges wall time to one activity at a time, and writes the journal on a heartbeat."""

    def __init__(self, directory: str, journal: Journal, read_step: Callable[[], int]) -> None:
        self._directory = directory
        self._journal = journal
        self._launch = journal.launches[-1]
        self._read_step = read_step
        self._read_input_wait: Callable[[], float | None] = lambda: None
        self.activity = "other"
        self._since = time.monotonic()
        # Two locks, so that the training thread never waits for the heartbeat's disk write.
        self._charging = threading.Lock()
        self._writing = threading.Lock()
        self.write()
        self.heartbeat = Ticker("journal", heartbeat_secs(directory), self.write)

    @contextlib.contextmanager
    def charging(self, activity: str) -> Iterator[None]:
        """Charges the time within the block to `activity`."""
        previous = self._switch(activity)
        try:
            yield
        finally:
            self._switch(previous)

    def follow_input_wait(self, read_total: Callable[[], float | None]) -> None:
        """Records from now on how long the trainer waits for batches, if it can tell."""
        before = read_total()  # A trainer may have served an earlier launch.
        if before is not None:
            self._read_input_wait = lambda: (read_total() or 0.0) - before

    def write(self) -> None:
        """Brings the launch's entry up to date, and writes the whole journal."""
        with self._writing:
            self._launch.input_wait_secs = self._read_input_wait()
            self._switch(None)
            self._launch.last_step = self._read_step()
            self._launch.updated = time.time()
            self._journal.write(self._directory)

    def close(self) -> None:
        self.heartbeat.stop()

    def _switch(self, activity: str | None) -> str:
        """Charges the time so far, and returns the activity that had it. None goes on with that."""
        with self._charging:
            previous = self.activity
            now = time.monotonic()
            self._launch.seconds[previous] += now - self._since
            self.activity = activity or previous
            self._since = now
            return previous
