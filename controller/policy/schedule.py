"""Decides which of several cadences are due, and how long the next inner loop may be."""

import math
from collections.abc import Collection, Mapping

from controller.policy.cadence import Cadence, Clock, StepRate

_MAX_LOOP = 2**31 - 1  # Orbit passes a loop's length as an int32.


class Schedule:
    """Follows several cadences, by name.

    Each one with `every_secs` has a timer. The timers run while a launch trains, and the next
    launch continues them from the checkpoint.

    Attributes:
      rate: Turns the time until something is due into steps. The caller measures each loop.
    """

    def __init__(self, cadences: Mapping[str, Cadence], clock: Clock) -> None:
        self.rate = StepRate()
        self._cadences = cadences
        self._clock = clock
        self._done_at: dict[str, float] = {}
        self.restart()

    def restart(self, secs_waited: Mapping[str, float] | None = None) -> None:
        """Starts every timer from zero, or from what `secs_waited` returned before."""
        now = self._clock()
        waited = secs_waited or {}
        self._done_at = {name: now - waited.get(name, 0) for name in self._cadences}

    def secs_waited(self) -> dict[str, float]:
        """Returns how long each cadence that has a timer has waited since it was last done."""
        return {name: self._clock() - self._done_at[name] for name in self._secs_left()}

    def due(self, step: int) -> set[str]:
        """Returns the names of the cadences that are due now, by their timers or at `step`."""
        by_time = {name for name, secs in self._secs_left().items() if secs <= 0}
        by_step = {name for name, cadence in self._cadences.items() if cadence.includes(step)}
        return by_time | by_step

    def mark_done(self, name: str, due: Collection[str]) -> None:
        """Restarts a cadence's timer, if it is among those that were `due`.

        A timer restarts when the work ends, so that a slow hook cannot starve training.
        """
        if name in due:
            self._done_at[name] = self._clock()

    def loop_length(self, step: int, at_most: int, secs: float = math.inf) -> int:
        """Returns how many steps to take from `step`, until anything is due or `secs` are up."""
        length = min(at_most, _MAX_LOOP)
        for cadence in self._cadences.values():
            if next_step := cadence.next_after(step):
                length = min(length, next_step - step)
        secs = min([secs, *self._secs_left().values()])
        return length if secs == math.inf else min(length, self.rate.steps_in(secs))

    def _secs_left(self) -> dict[str, float]:
        now = self._clock()
        return {
            name: self._done_at[name] + cadence.every_secs - now
            for name, cadence in self._cadences.items()
            if cadence.every_secs
        }
