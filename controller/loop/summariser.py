"""Runs a trainer's inner loops, and writes their averages as training curves."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from controller.policy import spikes
from controller.policy.cadence import Cadence, Clock
from controller.records.logs.metrics import Row
from controller.records.logs.split_log import SplitLog
from controller.runners.base import Trainer

_log = logging.getLogger("epicycle")


class Summariser:
    """A summary covers the steps since the last one, also across a restart.

    Attributes:
      is_pending: Whether steps have been taken that are in no summary.
      is_postponed: Whether a summary waits for a loop of one step.
    """

    def __init__(
        self, trainer: Trainer, log: SplitLog, cadence: Cadence, clock: Clock, saved: Any, step: int
    ) -> None:
        self._trainer, self._log, self._cadence, self._clock = trainer, log, cadence, clock
        # An early stop summarises after its checkpoint, so the log has the last word.
        is_pending = bool(saved) and saved.get("summary_pending", step > 0)
        self.is_pending, self.is_postponed = is_pending and log.last_step < step, False
        self._losses, spike = log.earlier_losses, self.is_pending and saved.get("spike")
        self._spikes = spikes.SpikeFinder(
            self._losses[-1:], spikes.Spike(*spike) if spike else None
        )
        self._is_recording = False
        self._steps, self._secs = 0, 0.0  # Since the last summary, within this launch.

    def save(self) -> dict[str, Any]:
        return {"summary_pending": self.is_pending, "spike": self._spikes.largest}

    def train(
        self, step: int, length: int, *, is_last: bool, keep_averages: bool
    ) -> Mapping[str, float]:
        self._is_recording = self.is_postponed or is_last or self._cadence.includes(step + length)
        if self._is_recording:
            self._trainer.summaries.record_at(step + length)
        began = self._clock()
        averages = self._trainer.train(tf.constant(length, tf.int32), keep_averages=keep_averages)
        self._secs += self._clock() - began
        self._steps += (taken := int(self._trainer.step) - step)
        self.is_pending |= taken > 0
        self._spikes.see(step + taken, self._trainer.losses)
        return averages

    def write(self, step: int, averages: Mapping[str, float], *, is_last: bool) -> Row | None:
        # If its clock came due, the step's own tf.summary calls could not know in time.
        has_missed = self._trainer.summaries.is_used and not self._is_recording
        self.is_postponed = self.is_pending and has_missed and not is_last
        if self.is_postponed or not self.is_pending:
            return None
        metrics, digest = {**averages, **self._rates()}, self._trainer.digest()
        self._log.append(
            row := Row(step, metrics, digest=digest, spike=self._spikes.take_largest())
        )
        self._warn_if_far_above(row)
        self.is_pending, self._steps, self._secs = False, 0, 0.0
        return row

    def _warn_if_far_above(self, row: Row) -> None:
        loss = row.metrics.get("loss", math.nan)
        if level := spikes.level_far_below(loss, self._losses, row.spike):
            _log.warning(
                "The loss up to step %s is %.4g, far above the %.4g before.%s",
                *(f"{row.step:,}", loss, level),
                " --mode=blame finds the step and its examples." * self._trainer.can_be_replayed,
            )
        self._losses.append(loss)

    def _rates(self) -> dict[str, float]:
        if self._secs <= 0:
            return {}
        rates = {"steps_per_second": self._steps / self._secs}
        if examples := self._trainer.peek()[1]:
            rates["examples_per_second"] = rates["steps_per_second"] * examples
        return rates
