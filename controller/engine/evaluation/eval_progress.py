"""Says how far a long evaluation has come, and ends one that looks endless."""

import logging
import time
from collections.abc import Generator

from controller.errors import ConfigError
from controller.policy.cadence import Clock

_log = logging.getLogger("epicycle")

Counts = Generator[int, None, None]  # Of the batches scored so far.

_FIRST_LINE_SECS = 5.0
_NEXT_LINE_SECS = 15.0
# These are for a split of unknown length.
MAX_BATCHES = 100_000
_LONG_SECS = 600.0
_TIMES_THE_LAST = 10


class EvalProgress:
    """Follows one pass over a split after another, and logs the progress of a slow one.

    Args:
      doing: The first word of each line of progress.
      has_limit: Whether a split of unknown length is refused after `MAX_BATCHES`. For predictions
        a split may have any length.
    """

    def __init__(
        self,
        split: str,
        clock: Clock = time.monotonic,
        doing: str = "Evaluating",
        has_limit: bool = True,
    ) -> None:
        self._split = split
        self._clock = clock
        self._doing = doing
        self._has_limit = has_limit
        self._length_seen: int | None = None  # Of the last whole pass, if its length was unknown.
        # These describe the pass that is under way.
        self._total: int | None = None
        self._done = 0
        self._may_warn = False
        self._began = 0.0
        self._next_line_at = 0.0

    def start(self, total: int | None) -> None:
        """Begins a pass of `total` batches, or of unknown length."""
        self._total = total
        self._done = 0
        self._may_warn = total is None
        self._began = self._clock()
        self._next_line_at = self._began + _FIRST_LINE_SECS

    def reach(self, done: int) -> None:
        """Notes that `done` batches are done. It warns or raises if the pass looks endless."""
        self._done = done
        now = self._clock()
        if now >= self._next_line_at:
            self._next_line_at = now + _NEXT_LINE_SECS
            total = f" of {self._total:,}" if self._total else ""
            _log.info("%s %s: batch %s%s.", self._doing, self._split, f"{done:,}", total)
        if self._total is None and self._has_limit and done > MAX_BATCHES:
            raise ConfigError(
                f"The {self._split!r} split has not ended after {MAX_BATCHES:,} batches. If its "
                "pipeline has a repeat(), remove that, or set EvalHook.eval_steps. If it is that "
                "long, give its length with tf.data.experimental.assert_cardinality."
            )
        if self._may_warn and self._is_far_past_the_usual(now):
            self._may_warn = False
            _log.warning(
                "The %r split has given %s batches, and may never end. If its pipeline has a "
                "repeat(), remove that, or set EvalHook.eval_steps.",
                self._split,
                f"{done:,}",
            )

    def finish(self) -> None:
        """Ends a whole pass, whose length the next one is compared with."""
        if self._total is None:
            self._length_seen = self._done

    def _is_far_past_the_usual(self, now: float) -> bool:
        if self._length_seen:
            return self._done > _TIMES_THE_LAST * self._length_seen
        return now - self._began > _LONG_SECS
