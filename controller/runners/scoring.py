"""Scores a model on each split and records the result: in training, beside it, or afterwards."""

from collections.abc import Callable, Iterator, Mapping

from controller.records.metrics import Row
from controller.records.split_log import SplitLog
from controller.runners.base import Evaluator


def score_and_record(
    evaluators: Mapping[str, Evaluator],
    logs: Mapping[str, SplitLog],
    step: int,
    eval_steps: int | None,
    should_stop: Callable[[], bool] = bool,
    launch: int | None = None,
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each split that had no score at `step`, with its metrics. A stop ends it early."""
    for split, evaluator in evaluators.items():
        if logs[split].last_step < step:
            metrics = evaluator.evaluate(eval_steps or -1, step=step, should_stop=should_stop)
            if metrics is None:
                return
            logs[split].append(Row(step, metrics, launch=launch))
            yield split, metrics
