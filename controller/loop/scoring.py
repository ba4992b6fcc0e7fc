"""Scores a model on each split and records the result: in training, beside it, or afterwards."""

import logging
from collections.abc import Iterator, Mapping

from controller.policy.cadence import Clock, Throttle
from controller.records.directory import RunDirectory
from controller.records.logs.metrics import Row
from controller.records.logs.split_log import SplitLog
from controller.runners.base import Evaluator
from controller.types import ShouldStop

_log = logging.getLogger("epicycle")


class Evaluations:
    """Runs the evaluations of a launch that trains, as often as the throttle allows."""

    def __init__(
        self,
        *,
        evaluators: Mapping[str, Evaluator],
        run: RunDirectory,
        eval_steps: int | None,
        throttle: Throttle,
        clock: Clock,
    ) -> None:
        self._evaluators = evaluators
        self._run = run
        self._eval_steps = eval_steps
        self._throttle = throttle
        self._clock = clock
        self._is_throttled = False

    def may_run(self, step: int, *, is_last: bool) -> bool:
        """Returns whether `step` still needs scores, and the throttle lets it have them now."""
        if not self._evaluators or not self._run.scores.missing_splits(step):
            return False
        why_not = None if is_last else self._throttle.why_not_now(self._clock())
        if why_not and not self._is_throttled:
            _log.info("Skipping evaluation from step %d until allowed: %s.", step, why_not)
        self._is_throttled = bool(why_not)
        return not why_not

    def run(self, step: int, should_stop: ShouldStop) -> bool:
        """Scores the splits that have no score at `step`, and returns whether all now have one."""
        began = self._clock()
        scores = self._run.scores
        with self._run.timesheet.charging("evaluating"):
            for split, row in score_and_record(
                self._evaluators, self._run.logs, step, self._eval_steps, should_stop
            ):
                scores.add(split, row)
        self._throttle.record(began, self._clock())
        if scores.objective and not scores.missing_splits(step):
            scores.objective.require_among(scores.at(step))
        return set(scores.missing_splits(step)).isdisjoint(self._evaluators)

    def repeat(self, step: int, should_stop: ShouldStop) -> None:
        """Evaluates again, only for the side effects, since the scores are on record."""
        with self._run.timesheet.charging("evaluating"):
            for evaluator in self._evaluators.values():
                evaluator.evaluate(self._eval_steps or -1, step=step, should_stop=should_stop)


def score_and_record(
    evaluators: Mapping[str, Evaluator],
    logs: Mapping[str, SplitLog],
    step: int,
    eval_steps: int | None,
    should_stop: ShouldStop = bool,
    launch: int | None = None,
) -> Iterator[tuple[str, Row]]:
    """Scores each split that has no score at `step`, and yields its row. A stop ends it early."""
    for split, evaluator in evaluators.items():
        if logs[split].last_step < step:
            metrics = evaluator.evaluate(eval_steps or -1, step=step, should_stop=should_stop)
            if metrics is None:
                return
            data = evaluator.describe_data(eval_steps)
            scoring = evaluator.describe_scoring(eval_steps)
            row = Row(step, metrics, launch=launch, data=data, scoring=scoring)
            logs[split].append(row)
            yield split, row
