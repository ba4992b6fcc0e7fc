"""Scores the test splits, once, on the best checkpoint of a run that has ended."""

from collections.abc import Callable

from controller.loop.scoring import score_and_record
from controller.policy.objective import Objective
from controller.records.logs import split_log
from controller.records.logs.metrics import Row
from controller.records.ranking import selection
from controller.records.ranking.measures import MeasureNames
from controller.runners.base import Tester


def score_the_best(
    tester: Tester, directory: str, objective: Objective | None, should_stop: Callable[[], bool]
) -> dict[str, float]:
    """Returns the scores as `<split>/<name>`. Those that are on record are not made again."""
    best = selection.best_or_latest(directory, objective)
    with tester.holding(best) as evaluators:

        def is_todays(row: Row) -> bool:
            names = MeasureNames()
            recorded = names.note(row.data, row.scoring)
            return any(
                names.name_for(each.describe_data(None), each.describe_scoring(None)) == recorded
                for each in evaluators.values()
            )

        def stands(row: Row) -> bool:
            is_of_the_best = (row.step, row.launch) == (best.step, best.launch) and is_todays(row)
            return is_of_the_best or row.step < best.step

        with split_log.opened(directory, tester.writers, stands) as logs:
            list(score_and_record(evaluators, logs, best.step, None, should_stop, best.launch))
            return {
                f"{split}/{name}": value
                for split, log in logs.items()
                if log.last_row and log.last_step == best.step
                for name, value in log.last_row.metrics.items()
            }
