"""The runs in a folder, side by side. It reads them without TensorFlow."""

import collections
import math
import os
from collections.abc import Iterator
from typing import Any

from controller.errors import ConfigError, EpicycleError
from controller.records import status, stored_config
from controller.records.config import Config, comparable
from controller.records.journal import PRUNED, Journal, journal_path
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.records.ranking.scores import Scores
from controller.support import files

_MAX_DEPTH = 3


def gather(folder: str) -> dict[str, Any]:
    if not (paths := list(_runs_in(folder, _MAX_DEPTH))):
        raise ConfigError(f"There is no run in {folder}, or up to {_MAX_DEPTH} folders below it.")
    runs, configs, evaluations, problems = [], [], [], {}
    for path in paths:
        name = path.removeprefix(folder).strip("/") or os.path.basename(path)
        try:
            (run, evaluation), config = _describe(path), stored_config.read(path)
        except EpicycleError as error:
            problems[name] = error.message
        else:
            runs.append({"name": name, **run})
            evaluations.append(evaluation)
            configs.append(config or Config((), {}, {}))
    for run, settings in zip(runs, _differing(configs), strict=True):
        run["settings"] = settings
    for run, data in zip(runs, _name_data(evaluations), strict=True):
        run["data"] = data

    def contest_of(run: dict[str, Any]) -> tuple[Any, ...]:
        """Scores compete only with those by the same metric, on the same data."""
        return run["best_metric"], run["best_mode"], run["data"]

    sizes = collections.Counter(map(contest_of, runs))

    def order(run: dict[str, Any]) -> tuple[Any, ...]:
        contest, score = contest_of(run), run["best_score"]
        cost = math.inf if score is None else -score if run["best_mode"] == "max" else score
        return score is None, -sizes[contest], str(contest), cost

    weights = _compare_weights(*(run["model_dir"] for run in runs)) if len(runs) == 2 else None
    return {"runs": sorted(runs, key=order), "weights": weights, "unreadable": problems}


def _runs_in(folder: str, depth: int) -> Iterator[str]:
    if files.exists(journal_path(folder)):
        yield folder
    elif depth:
        for name in files.list_names(folder):
            if not name.startswith(".") and files.is_directory(path := os.path.join(folder, name)):
                yield from _runs_in(path, depth - 1)


def _describe(path: str) -> tuple[dict[str, Any], Row | None]:
    """Returns a run's line of the table, and its last evaluation."""
    record = Journal.read(path)
    state, reason = status.state_of(record, record.is_live(path))
    scores, goal = Scores(path, record, record.objective), record.objective
    best = next(iter(scores.rank(scores.history)), None)
    line = {
        "model_dir": path,
        "state": "pruned" if reason == PRUNED else state,
        "reason": reason,
        "step": record.launches[-1].last_step if record.launches else 0,
        "best_metric": goal and goal.metric,
        "best_mode": goal and goal.mode,
        "best_score": None if best is None else scores.history[best],
        "best_step": best,
        "seconds": sum(sum(each.seconds.values()) for each in record.launches),
    }
    return line, scores.latest_row()


def _name_data(evaluations: list[Row | None]) -> list[int | None]:
    """Numbers the sets of examples that the runs were scored on, from 1."""
    # Formats 1 and 2 recorded only a sample, which an evaluation of format 3 records too.
    old_samples = {row.data for row in evaluations if row and not row.scoring}
    whole: dict[str | None, set[str]] = collections.defaultdict(set)
    for row in evaluations:
        if row and row.scoring:
            whole[row.data].add(row.scoring.examples)

    def examples_of(row: Row) -> str | None:
        is_sample_enough = row.data in old_samples and len(whole[row.data]) <= 1
        return row.scoring.examples if row.scoring and not is_sample_enough else row.data

    numbers: dict[str | None, int] = {}
    return [
        numbers.setdefault(examples_of(row), len(numbers) + 1) if row else None
        for row in evaluations
    ]


def _differing(configs: list[Config]) -> list[dict[str, str | None]]:
    """In gin's syntax. A default that only some list is no difference: they used more code."""
    texts = [{**each.defaults, **each.bindings} for each in configs]
    bound = {name for each in configs for name in each.bindings}
    names = []
    for name in sorted({name for each in texts for name in each}):
        values = {comparable(each[name]) for each in texts if name in each}
        if len(values) > 1 or (name in bound and not all(name in each for each in texts)):
            names.append(name)
    return [{name: each.get(name) for name in names} for each in texts]


def _compare_weights(*paths: str) -> dict[str, int | None]:
    first, second = (
        {r.step: r.digest for r in curves.read(path, TRAIN_SPLIT, Journal.read(path)) if r.digest}
        for path in paths
    )
    shared = [step for step in first if step in second]
    differ_at = next((step for step in shared if first[step] != second[step]), None)
    same = (step for step in shared if differ_at is None or step < differ_at)
    return {"same_at": max(same, default=None), "differ_at": differ_at}
