"""Evaluates during training."""

import logging
from collections.abc import Sequence

import gin

from controller.hooks.base import BuiltinHook, Stage, State
from controller.hooks.checkpoint import CheckpointHook
from controller.policy.cadence import Throttle
from controller.records.metrics import Row
from controller.support import checks

_log = logging.getLogger("epicycle")


@gin.configurable
class EvalHook(BuiltinHook):
    """Scores the model on each evaluation split.

    Args:
      throttle_secs: The least time between the starts of two evaluations.
      max_time_share: The largest fraction of wall time to spend evaluating.
      eval_steps: How many batches of each split to score. None scores all.
      continuous_timeout_secs: How long `--mode=continuous_eval` waits for a new checkpoint.
    """

    stage = Stage.EVALUATION

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        at_steps: Sequence[int] | None = None,
        throttle_secs: float = 0,
        max_time_share: float | None = None,
        eval_steps: int | None = None,
        continuous_timeout_secs: float | None = None,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs, at_steps=at_steps)
        self.throttle_secs = checks.number("EvalHook.throttle_secs", throttle_secs)
        self.max_time_share = checks.optional_positive(
            "EvalHook.max_time_share", max_time_share, at_most=1
        )
        self.eval_steps = checks.optional_integer(
            "EvalHook.eval_steps", eval_steps, hint="To score all the data, write None."
        )
        self.continuous_timeout_secs = checks.optional_positive(
            "EvalHook.continuous_timeout_secs", continuous_timeout_secs
        )

    def on_start(self, state: State) -> None:
        self._throttle = Throttle(self.throttle_secs, self.max_time_share, self.run.clock())
        self._was_skipping = False

    def at_boundary(self, due: bool) -> None:
        run = self.run
        if not run.evaluators or not (due or run.is_ending):
            return
        splits = run.scores.missing_splits(run.step)
        if not splits or run.interruption:
            return
        objection = None if run.is_ending else self._throttle.objection(run.clock())
        if objection and not self._was_skipping:
            _log.info("Skipping evaluation from step %d until allowed: %s.", run.step, objection)
        self._was_skipping = bool(objection)
        if objection:
            return
        run.hooks.only(CheckpointHook).wait()
        started = run.clock()
        with run.timesheet.charging("evaluating"):
            is_whole = all(self._evaluate(split) for split in splits)
        self._throttle.record(started, run.clock())
        if is_whole:
            run.report_evaluation(run.hooks)

    def _evaluate(self, split: str) -> bool:
        run = self.run
        metrics = run.evaluators[split].score(
            self.eval_steps, record_at=run.step, should_stop=lambda: bool(run.interruption)
        )
        if metrics is None:
            return False
        run.eval_logs[split].append(Row(run.step, metrics))
        run.scores.add(split, run.step, metrics)
        if run.scores.objective and not run.scores.missing_splits(run.step):
            run.scores.objective.require_among(run.scores.at(run.step))
        return True
