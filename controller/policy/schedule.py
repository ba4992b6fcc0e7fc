"""Which of several cadences are due, and how long the next inner loop may be."""

import math
from collections.abc import Collection, Mapping

from controller.policy.cadence import Cadence, Clock, StepRate

_MAX_LOOP = 2**31 - 1  # Orbit passes a loop's length as an int32.


class Schedule:
    """Its clocks run while a launch trains, and go on in the next from the checkpoint's."""

    def __init__(self, cadences: Mapping[str, Cadence], clock: Clock) -> None:
        self.rate = StepRate()
        self._cadences, self._clock = cadences, clock
        self.restart()

    def restart(self, secs_waited: Mapping[str, float] | None = None) -> None:
        now, waited = self._clock(), secs_waited or {}
        self._done_at = {name: now - waited.get(name, 0) for name in self._cadences}

    def secs_waited(self) -> dict[str, float]:
        """Returns how long each cadence that follows the clock has waited since its last turn."""
        return {name: self._clock() - self._done_at[name] for name in self._secs_left()}

    def due(self, step: int) -> set[str]:
        on_time = {name for name, secs in self._secs_left().items() if secs <= 0}
        return on_time | {name for name, each in self._cadences.items() if each.includes(step)}

    def mark_done(self, name: str, due: Collection[str]) -> None:
        """A clock restarts when its turn ends, so that a slow hook cannot starve training."""
        if name in due:
            self._done_at[name] = self._clock()

    def loop_length(self, step: int, at_most: int, secs: float = math.inf) -> int:
        """Up to the next step at which anything is due, or `secs` have passed."""
        ends = filter(None, (each.next_after(step) for each in self._cadences.values()))
        length = min([at_most, _MAX_LOOP, *(end - step for end in ends)])
        secs = min([secs, *self._secs_left().values()])
        return length if secs == math.inf else min(length, self.rate.steps_in(secs))

    def _secs_left(self) -> dict[str, float]:
        now = self._clock()
        return {
            name: self._done_at[name] + each.every_secs - now
            for name, each in self._cadences.items()
            if each.every_secs
        }
