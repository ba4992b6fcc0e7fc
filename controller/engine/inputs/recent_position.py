"""Takes a pipeline's position less often than a run saves, where that would take over training."""

import time
from collections.abc import Callable

import tensorflow as tf

from controller.policy.cadence import Clock

Position = dict[str, tf.Tensor]

_SLOW_SECS = 0.05  # A position holds each example of a shuffle buffer.
_TIMES_ITS_COST = 40  # It serves for this long, which also bounds what a restart reads again.


class RecentPosition:
    """Keeps a position that was slow to take, and gives it out again for a while.

    It is only for a pipeline that gives the same batches when it is read again.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._kept: Position = {}
        self._kept_at_step = 0
        self._serves_until_step = 0
        self._last_step = 0
        self._last_time = clock()

    def start_at(self, step: int) -> None:
        """Notes that training goes on from `step`. A jump makes the kept position useless."""
        if step != self._last_step:
            self._kept = {}
        self._note(step, self._clock())

    def for_step(self, step: int, take: Callable[[], Position]) -> tuple[Position, int]:
        """Returns a position, and by how many batches it is behind `step`."""
        began = self._clock()
        if self._kept and step < self._serves_until_step:
            self._note(step, began)
            return self._kept, step - self._kept_at_step

        self._kept = {}
        position = take()
        cost = self._clock() - began
        trained_steps = step - self._last_step
        trained_secs = began - self._last_time
        # Between rare saves it would only hold memory.
        saves_often = 0 < trained_secs < _TIMES_ITS_COST * cost
        if cost > _SLOW_SECS and saves_often:
            steps_served = int(trained_steps * _TIMES_ITS_COST * cost / trained_secs)
            self._kept = position
            self._kept_at_step = step
            self._serves_until_step = step + steps_served
        self._note(step, self._clock())
        return position, 0

    def _note(self, step: int, now: float) -> None:
        self._last_step = step
        self._last_time = now
