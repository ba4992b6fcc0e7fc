"""Observes a trainer's inner loops, and writes their averages as training curves."""

import logging
import math

from controller.policy import spikes
from controller.policy.cadence import Cadence
from controller.records.checkpoint_state import CheckpointState
from controller.records.logs.metrics import Row
from controller.records.logs.split_log import SplitLog
from controller.runners.base import Trainer
from controller.types import MetricValues

_log = logging.getLogger("epicycle")


class Summariser:
    """Writes summaries that each cover the steps since the last one, also across a restart.

    Args:
      saved: The state of the checkpoint that the launch resumed from, at `step`.

    Attributes:
      is_pending: Whether steps have been taken that are in no summary.
      is_postponed: Whether a summary waits for a loop of one step.
    """

    def __init__(
        self,
        *,
        trainer: Trainer,
        log: SplitLog,
        cadence: Cadence,
        saved: CheckpointState | None,
        step: int,
    ) -> None:
        self._trainer = trainer
        self._log = log
        self._cadence = cadence
        # An early stop summarises after its checkpoint, so the log has the last word.
        self.is_pending = saved is not None and saved.summary_pending and log.last_step < step
        self.is_postponed = False
        self._losses = log.earlier_losses
        spike = spikes.Spike(*saved.spike) if saved and saved.spike and self.is_pending else None
        self._spikes = spikes.SpikeFinder(self._losses[-1:], spike)
        self._is_recording = False
        # The steps since the last summary, and their time, within this launch.
        self._steps = 0
        self._secs = 0.0

    @property
    def largest_spike(self) -> spikes.Spike | None:
        """The largest jump of the loss since the last summary."""
        return self._spikes.largest

    def before_loop(self, end_step: int, *, is_last: bool) -> None:
        """Lets the step's own `tf.summary` calls through, if a summary follows this loop."""
        self._is_recording = self.is_postponed or is_last or self._cadence.includes(end_step)
        if self._is_recording:
            self._trainer.summaries.record_at(end_step)

    def after_loop(self, reached: int, *, steps: int, secs: float) -> None:
        """Takes note of a loop that took `steps` steps, and ended on step `reached`."""
        self._steps += steps
        self._secs += secs
        self.is_pending |= steps > 0
        self._spikes.see(reached, self._trainer.losses)

    def write(self, step: int, averages: MetricValues, *, is_last: bool) -> Row | None:
        """Writes a summary and returns its row, unless it has no steps or must be postponed."""
        # If a summary fell due by the clock, the step's own tf.summary calls could not know in
        # time. It then waits for one more step, in which they are recorded.
        has_missed = self._trainer.summaries.is_used and not self._is_recording
        self.is_postponed = self.is_pending and has_missed and not is_last
        if self.is_postponed or not self.is_pending:
            return None
        metrics = {**averages, **self._rates()}
        row = Row(step, metrics, digest=self._trainer.digest(), spike=self._spikes.take_largest())
        self._log.append(row)
        self._warn_if_far_above(row)
        self.is_pending = False
        self._steps = 0
        self._secs = 0.0
        return row

    def _warn_if_far_above(self, row: Row) -> None:
        """Warns if the summary's loss is far above the earlier ones, and adds it to them."""
        loss = row.metrics.get("loss", math.nan)
        if level := spikes.level_far_below(loss, self._losses, row.spike):
            how = self._trainer.how_to_blame
            _log.warning(
                "The loss up to step %s is %.4g, far above the %.4g before.%s",
                f"{row.step:,}",
                loss,
                level,
                f" {how} finds the step and its examples." if how else "",
            )
        self._losses.append(loss)

    def _rates(self) -> dict[str, float]:
        """Returns the speed of training since the last summary."""
        if self._secs <= 0:
            return {}
        rates = {"steps_per_second": self._steps / self._secs}
        _, examples_per_step = self._trainer.peek()
        if examples_per_step:
            rates["examples_per_second"] = rates["steps_per_second"] * examples_per_step
        return rates
