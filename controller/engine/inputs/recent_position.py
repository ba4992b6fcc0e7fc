"""Takes a pipeline's position less often than a run saves, where that would take over training."""

import time
from collections.abc import Callable

import tensorflow as tf

from controller.policy.cadence import Clock

Position = dict[str, tf.Tensor]

_SLOW_SECS = 0.05  # A position holds each example of a shuffle buffer.
_TIMES_ITS_COST = 10  # It serves for this long, which also bounds what a restart reads again.


class RecentPosition:
    """For a pipeline that gives the same batches when it is read again."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._kept: Position = {}
        self._kept_at = self._serves_until = self._last_step = 0
        self._last_time = clock()

    def start_at(self, step: int) -> None:
        if step != self._last_step:
            self._kept = {}
        self._last_step, self._last_time = step, self._clock()

    def for_step(self, step: int, take: Callable[[], Position]) -> tuple[Position, int]:
        """Returns a position, and by how many batches it is behind `step`."""
        steps, began = step - self._last_step, self._clock()
        if self._kept and step < self._serves_until:
            self._last_step, self._last_time = step, began
            return self._kept, step - self._kept_at
        self._kept = {}
        position = take()
        cost, trained_secs = self._clock() - began, began - self._last_time
        # Between rare saves it would only hold memory.
        if cost > _SLOW_SECS and 0 < trained_secs < _TIMES_ITS_COST * cost:
            self._kept, self._kept_at = position, step
            self._serves_until = step + int(steps * _TIMES_ITS_COST * cost / trained_secs)
        self._last_step, self._last_time = step, self._clock()
        return position, 0
