"""Sets the runs in a folder side by side. It reads them without TensorFlow."""

import collections
import math
import os
from collections.abc import Iterator, Sequence

from controller.errors import ConfigError, EpicycleError
from controller.migration import comparison as migration
from controller.records import status, stored_config
from controller.records.config import Config, comparable
from controller.records.journal import PRUNED, Journal, journal_path
from controller.records.logs import curves
from controller.records.logs.metrics import TRAIN_SPLIT, Row
from controller.records.ranking.scores import Scores
from controller.support import files
from controller.types import Json

_MAX_DEPTH = 3

_Line = dict[str, Json]  # One run's line of the table.


def gather(folder: str) -> dict[str, Json]:
    """Returns the report of --mode=compare, with the best run first."""
    paths = list(_runs_in(folder, _MAX_DEPTH))
    if not paths:
        raise ConfigError(f"There is no run in {folder}, or up to {_MAX_DEPTH} folders below it.")
    runs = []
    configs = []
    evaluations = []
    problems = {}
    for path in paths:
        name = path.removeprefix(folder).strip("/") or os.path.basename(path)
        try:
            run, evaluation = _describe(path)
            config = stored_config.read(path)
        except EpicycleError as error:
            problems[name] = error.message
        else:
            runs.append({"name": name, **run})
            evaluations.append(evaluation)
            configs.append(config or Config(imports=(), bindings={}, defaults={}))
    for run, settings in zip(runs, _differing_settings(configs), strict=True):
        run["settings"] = settings
    for run, number in zip(runs, _number_the_data(evaluations), strict=True):
        run["data"] = number

    weights = None
    if len(runs) == 2:
        weights = _compare_weights(runs[0]["model_dir"], runs[1]["model_dir"])
    return {"runs": _ranked(runs), "weights": weights, "unreadable": problems}


def _runs_in(folder: str, depth: int) -> Iterator[str]:
    if files.exists(journal_path(folder)):
        yield folder
    elif depth:
        for name in files.list_names(folder):
            path = os.path.join(folder, name)
            if not name.startswith(".") and files.is_directory(path):
                yield from _runs_in(path, depth - 1)


def _describe(path: str) -> tuple[_Line, Row | None]:
    """Returns a run's line of the table, and its last evaluation."""
    record = Journal.read(path)
    state, reason = status.state_of(record, record.is_live(path))
    objective = record.objective
    scores = Scores(path, record, objective)
    best_step = next(iter(scores.rank(scores.history)), None)
    line = {
        "model_dir": path,
        "state": "pruned" if reason == PRUNED else state,
        "reason": reason,
        "step": record.launches[-1].last_step if record.launches else 0,
        "best_metric": objective.metric if objective else None,
        "best_mode": objective.mode if objective else None,
        "best_score": None if best_step is None else scores.history[best_step],
        "best_step": best_step,
        "seconds": sum(sum(launch.seconds.values()) for launch in record.launches),
    }
    return line, scores.latest_row()


def _ranked(runs: Sequence[_Line]) -> list[_Line]:
    """Sorts the runs by score within each group that competes, with the largest group first."""

    def group_of(run: _Line) -> tuple[str | None, str | None, int | None]:
        # Scores compete only with those by the same metric, on the same data.
        return run["best_metric"], run["best_mode"], run["data"]

    sizes = collections.Counter(map(group_of, runs))

    def order(run: _Line) -> tuple[bool, int, str, float]:
        group = group_of(run)
        score = run["best_score"]
        if score is None:
            cost = math.inf
        elif run["best_mode"] == "max":
            cost = -score
        else:
            cost = score
        return score is None, -sizes[group], str(group), cost

    return sorted(runs, key=order)


def _number_the_data(evaluations: Sequence[Row | None]) -> list[int | None]:
    """Numbers the sets of examples that the runs were scored on, from 1."""
    scored = {
        index: (row.data, row.scoring.examples if row.scoring else None)
        for index, row in enumerate(evaluations)
        if row
    }
    digests = migration.comparable_digests(list(scored.values()))
    distinct = list(dict.fromkeys(digests))
    numbers: list[int | None] = [None] * len(evaluations)
    for index, digest in zip(scored, digests, strict=True):
        numbers[index] = distinct.index(digest) + 1
    return numbers


def _differing_settings(configs: Sequence[Config]) -> list[dict[str, str | None]]:
    """Returns each run's values, in gin's syntax, of the settings in which the runs differ.

    A default that only some runs list is no difference: they merely used more code.
    """
    of_runs = [config.settings for config in configs]
    bound = {name for config in configs for name in config.bindings}
    differing = []
    for name in sorted({name for settings in of_runs for name in settings}):
        values = [comparable(settings[name]) for settings in of_runs if name in settings]
        is_bound_by_only_some = name in bound and len(values) < len(of_runs)
        if len(set(values)) > 1 or is_bound_by_only_some:
            differing.append(name)
    return [{name: settings.get(name) for name in differing} for settings in of_runs]


def _compare_weights(first_run: str, second_run: str) -> dict[str, int | None]:
    """Returns the first step at which two runs' weights differ, and the last one before it."""
    first = _weight_digests(first_run)
    second = _weight_digests(second_run)
    shared = [step for step in first if step in second]
    differ_at = next((step for step in shared if first[step] != second[step]), None)
    same = [step for step in shared if differ_at is None or step < differ_at]
    return {"same_at": max(same, default=None), "differ_at": differ_at}


def _weight_digests(directory: str) -> dict[int, str]:
    rows = curves.read(directory, TRAIN_SPLIT, Journal.read(directory))
    return {row.step: row.digest for row in rows if row.digest}
