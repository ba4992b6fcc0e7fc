"""Writes training curves."""

from collections.abc import Sequence

import gin

from controller.hooks.base import BuiltinHook, Stage, State
from controller.records.metrics import Row


@gin.configurable
class SummaryHook(BuiltinHook):
    """Writes the averages since the last summary to TensorBoard and `train/metrics.jsonl`."""

    stage = Stage.SUMMARY

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int] | None = None,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)

    def on_start(self, state: State) -> None:
        self._is_recording = self._is_waiting = False
        self._start_window()

    def before_loop(self, end_step: int) -> None:
        is_last = end_step == self.run.train_steps
        self._is_recording = self._is_waiting or is_last or self._cadence.includes(end_step)
        if self._is_recording:
            self.run.trainer.summaries.record_at(end_step)

    def at_boundary(self, due: bool) -> None:
        run = self.run
        due, self._is_waiting = due or self._is_waiting, False
        if not (due or run.is_ending) or run.train_log.last_step >= run.step:
            return
        if run.trainer.summaries.is_used and not self._is_recording and not run.is_ending:
            # The clock came due, and the step's own tf.summary calls could not know in time.
            self._is_waiting = True
            run.cut_next_loop_short()
        elif run.trainer.has_averages():
            run.train_log.append(Row(run.step, {**run.training_metrics(), **self._rates()}))
            run.trainer.reset_averages()
            self._start_window()

    def _start_window(self) -> None:
        self._window_step, self._window_secs = self.run.step, self.run.training_secs

    def _rates(self) -> dict[str, float]:
        secs = self.run.training_secs - self._window_secs
        if secs <= 0:
            return {}
        rates = {"steps_per_second": (self.run.step - self._window_step) / secs}
        if examples := self.run.trainer.examples_per_step():
            rates["examples_per_second"] = rates["steps_per_second"] * examples
        return rates
