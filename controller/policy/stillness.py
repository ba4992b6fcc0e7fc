"""How long a run has stood still, and how long it usually does."""

from collections.abc import Hashable

_IDLE_SHARE = 0.1  # Of one core. The progress bar and the heartbeat take less.
_LONGEST_UNSEEN_SECS = 2.0  # After longer, the process has been suspended, as by Ctrl-Z.
_LEAST_STALL_SECS, _TIMES_A_STEP, _TIMES_THE_LONGEST = 30.0, 10, 2


class Stillness:
    """Told, a few times a second, where the run is.

    Attributes:
      secs: Since it last moved.
      idle_secs: Those of them since the process last computed anything.
      step_secs: How long the latest step was waited for.
    """

    def __init__(self, now: float, cpu_secs: float, step: int, place: Hashable) -> None:
        self.secs = self.idle_secs = self.step_secs = self._longest_secs = 0.0
        self._now, self._cpu_secs, self._step, self._place = now, cpu_secs, step, place

    def observe(self, now: float, cpu_secs: float, step: int, place: Hashable) -> None:
        """`place` changes with any progress other than a step."""
        passed = min(now - self._now, _LONGEST_UNSEEN_SECS)
        is_idle = cpu_secs - self._cpu_secs < _IDLE_SHARE * passed
        if (step, place) == (self._step, self._place):
            self.secs += passed
            self.idle_secs = self.idle_secs + passed if is_idle else 0.0
        else:
            self.step_secs = self.secs if step != self._step else self.step_secs
            self._longest_secs = max(self._longest_secs, self.secs)
            self.secs = self.idle_secs = 0.0
        self._now, self._cpu_secs, self._step, self._place = now, cpu_secs, step, place

    @property
    def stall_secs(self) -> float:
        """Standing still for this long is far out of the ordinary."""
        usual = _TIMES_A_STEP * self.step_secs, _TIMES_THE_LONGEST * self._longest_secs
        return max(_LEAST_STALL_SECS, *usual)
