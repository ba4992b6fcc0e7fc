"""Keeps a sweep from ranking scores that were taken on other data, or by other code."""

import json
import os
from collections.abc import Callable, Iterable

from controller.errors import ConfigError
from controller.records.journal import Journal
from controller.records.logs.metrics import Row
from controller.records.provenance import Provenance
from controller.records.ranking.scores import Scores
from controller.support import files

_REMEDY = "Undo that, or start another sweep in a new --model_dir."


def require_same_program(directory: str, now: Provenance) -> None:
    """Compares the code and the data with those that the sweep began with.

    Args:
      now: The provenance of a trial with the first value of each setting in the space.
    """
    path = os.path.join(directory, "provenance.json")
    if not files.exists(path):
        files.replace(path, json.dumps(now.as_json()).encode() + b"\n")
    first = Provenance.from_json(json.loads(files.read(path)))
    if changes := now.changes_from(first):
        lines = "".join(f"\n  {line}" for line in now.explain(changes, first))
        raise ConfigError(
            f"The trials in {directory} could not be compared with new ones:{lines}\n{_REMEDY}"
        )


def require_same_examples(folder: str, others: Iterable[str], recheck: Callable[[], None]) -> None:
    """Compares what a trial was scored on with what the first of the others was.

    The space may vary how the features are prepared, but not the labels.

    Args:
      folder: The trial's folder.
      others: The folders of the trials that have a score.
      recheck: Raises if the data itself has changed since the sweep began.
    """
    ours = _last_evaluation(folder)
    other, theirs = _first_evaluated(others)
    if ours is None or theirs is None:
        return
    if ours.scoring and theirs.scoring:
        if ours.scoring.examples == theirs.scoring.examples:
            return
        if ours.scoring.labels == theirs.scoring.labels:
            recheck()
            return
    elif ours.data == theirs.data:
        return
    raise ConfigError(
        f"{os.path.basename(folder)} was scored on other data than {os.path.basename(other)}, so "
        "they cannot be ranked. If the data has changed, put it back and delete "
        f"{folder}. If Sweep.space changes the evaluation data, sweep each version by itself."
    )


def _first_evaluated(folders: Iterable[str]) -> tuple[str, Row | None]:
    """Returns the first of these trials that has an evaluation, and its last one."""
    for folder in folders:
        if row := _last_evaluation(folder):
            return folder, row
    return "", None


def _last_evaluation(folder: str) -> Row | None:
    record = Journal.read(folder)
    return Scores(folder, record, record.objective).latest_row()
