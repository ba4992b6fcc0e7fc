"""Scores the test splits, once, on the best checkpoint of a run that has ended."""

from collections.abc import Iterable

from controller.loop.scoring import score_and_record
from controller.policy.objective import Objective
from controller.records.logs import split_log
from controller.records.logs.metrics import Row
from controller.records.ranking import selection
from controller.records.ranking.measures import MeasureNames
from controller.runners.base import Evaluator, Tester
from controller.types import ShouldStop


def score_the_best(
    tester: Tester, directory: str, objective: Objective | None, should_stop: ShouldStop
) -> dict[str, float]:
    """Returns the scores as `<split>/<name>`. Those that are on record are not made again."""
    best = selection.best_or_latest(directory, objective)
    with tester.holding(best) as evaluators:

        def should_keep(row: Row) -> bool:
            is_of_the_best = (row.step, row.launch) == (best.step, best.launch)
            is_current = is_of_the_best and _is_scored_alike(row, evaluators.values())
            return is_current or row.step < best.step

        with split_log.opened(directory, tester.writers, should_keep) as logs:
            rows = score_and_record(
                evaluators,
                logs,
                best.step,
                eval_steps=None,
                should_stop=should_stop,
                launch=best.launch,
            )
            list(rows)  # It scores only as it is iterated.
            return {
                f"{split}/{name}": value
                for split, log in logs.items()
                if log.last_row and log.last_step == best.step
                for name, value in log.last_row.metrics.items()
            }


def _is_scored_alike(row: Row, evaluators: Iterable[Evaluator]) -> bool:
    """Returns whether one of the evaluators has the data and the code that gave `row`."""
    names = MeasureNames()
    recorded = names.note(row.data, row.scoring)
    return any(
        names.name_for(evaluator.describe_data(None), evaluator.describe_scoring(None)) == recorded
        for evaluator in evaluators
    )
