"""Measures how long a run has stood still, and how long it usually does."""

from collections.abc import Hashable

# A process that uses less than this share of one core is idle. The progress bar and the heartbeat
# take less.
_IDLE_SHARE = 0.1
# After a longer gap between observations, the process has been suspended, as by Ctrl-Z.
_LONGEST_UNSEEN_SECS = 2.0
# A stall is no shorter than this, or than these multiples of a step and of the longest pause.
_LEAST_STALL_SECS = 30.0
_TIMES_A_STEP = 10
_TIMES_THE_LONGEST = 2


class StallTimer:
    """Times a run's pauses, from observations of where it is that come a few times a second.

    Attributes:
      secs: The time since the run last moved.
      idle_secs: The part of `secs` since the process last computed anything.
      step_secs: How long the latest step was waited for.
    """

    def __init__(self, now: float, cpu_secs: float, step: int, place: Hashable) -> None:
        self.secs = 0.0
        self.idle_secs = 0.0
        self.step_secs = 0.0
        self._longest_secs = 0.0
        self._now = now
        self._cpu_secs = cpu_secs
        self._step = step
        self._place = place

    def observe(self, now: float, cpu_secs: float, step: int, place: Hashable) -> None:
        """Notes where the run is. `place` changes with any progress other than a step."""
        passed = min(now - self._now, _LONGEST_UNSEEN_SECS)
        is_idle = cpu_secs - self._cpu_secs < _IDLE_SHARE * passed
        if (step, place) == (self._step, self._place):
            self.secs += passed
            self.idle_secs = self.idle_secs + passed if is_idle else 0.0
        else:
            if step != self._step:
                self.step_secs = self.secs
            self._longest_secs = max(self._longest_secs, self.secs)
            self.secs = 0.0
            self.idle_secs = 0.0
        self._now = now
        self._cpu_secs = cpu_secs
        self._step = step
        self._place = place

    @property
    def stall_secs(self) -> float:
        """The length of a pause that is far out of the ordinary for this run."""
        return max(
            _LEAST_STALL_SECS,
            _TIMES_A_STEP * self.step_secs,
            _TIMES_THE_LONGEST * self._longest_secs,
        )
