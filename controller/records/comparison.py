"""The runs in a folder, side by side. It reads them without TensorFlow."""

import collections
import math
import os
from collections.abc import Iterator
from typing import Any

from controller.errors import ConfigError, EpicycleError
from controller.records import curves, status, stored_config
from controller.records.config import Config, comparable
from controller.records.journal import PRUNED, Journal, journal_path
from controller.records.metrics import TRAIN_SPLIT
from controller.records.scores import Scores
from controller.support import files

_MAX_DEPTH = 3


def gather(folder: str) -> dict[str, Any]:
    if not (paths := list(_runs_in(folder, _MAX_DEPTH))):
        raise ConfigError(f"There is no run in {folder}, or up to {_MAX_DEPTH} folders below it.")
    runs, configs, problems = [], [], {}
    for path in paths:
        name = path.removeprefix(folder).strip("/") or os.path.basename(path)
        try:
            run, config = _describe(path), stored_config.read(path)
        except EpicycleError as error:
            problems[name] = error.message
        else:
            runs.append({"name": name, **run})
            configs.append(config or Config((), {}, {}))
    for run, settings in zip(runs, _differing(configs), strict=True):
        run["settings"] = settings
    goals = collections.Counter((run["best_metric"], run["best_mode"]) for run in runs)

    def order(run: dict[str, Any]) -> tuple[Any, ...]:
        """Scores compete only with those by the same metric."""
        goal, score = (run["best_metric"], run["best_mode"]), run["best_score"]
        cost = math.inf if score is None else -score if goal[1] == "max" else score
        return score is None, -goals[goal], str(goal), cost

    weights = _compare_weights(*(run["model_dir"] for run in runs)) if len(runs) == 2 else None
    return {"runs": sorted(runs, key=order), "weights": weights, "unreadable": problems}


def _runs_in(folder: str, depth: int) -> Iterator[str]:
    if files.exists(journal_path(folder)):
        yield folder
    elif depth:
        for name in files.list_names(folder):
            if not name.startswith(".") and files.is_directory(path := os.path.join(folder, name)):
                yield from _runs_in(path, depth - 1)


def _describe(path: str) -> dict[str, Any]:
    record = Journal.read(path)
    state, reason = status.state_of(record, record.is_live(path))
    scores, goal = Scores(path, record, record.objective), record.objective
    best = next(iter(scores.rank(scores.history)), None)
    return {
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
