"""A sweep's folder, and sweep.json there: the settings that all its trials share."""

import contextlib
import json
import os
from collections.abc import Mapping

from controller.errors import ConfigError
from controller.migration.names import Respelling
from controller.records.config import Change
from controller.records.journal import journal_path
from controller.support import files, locks


def exists(directory: str) -> bool:
    """Returns whether a sweep has begun in the directory."""
    return files.exists(_path(directory))


def locked(directory: str) -> contextlib.AbstractContextManager[None]:
    """Waits for the lock that the processes of one sweep share, and holds it."""
    return locks.waiting_for(directory, ".sweep.lock")


def require_usable(directory: str) -> None:
    """Raises unless the directory can hold a sweep."""
    if not locks.are_possible_in(directory):
        raise ConfigError("A sweep needs locks, so --model_dir must be a folder, s3:// or gs://.")
    if files.exists(journal_path(directory)):
        raise ConfigError(f"{directory} holds a run. Give the sweep a --model_dir of its own.")


def refuse_training(directory: str) -> None:
    """Raises if the directory holds a sweep, which a single run must not write into."""
    if exists(directory):
        raise ConfigError(
            f"{directory} holds a sweep. Add --mode=sweep, or name another directory."
        )


def require_same(directory: str, settings: Mapping[str, str]) -> None:
    """Records the first launch's settings, and refuses others: their trials would not compare."""
    if not exists(directory):
        files.replace(_path(directory), json.dumps(settings, indent=1).encode() + b"\n")
    respelling = Respelling(settings)
    first = respelling.apply(json.loads(files.read(_path(directory))))
    now = respelling.apply(settings)
    changes = [
        Change(name, first.get(name), now.get(name))
        for name in first | now
        if first.get(name) != now.get(name)
    ]
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise ConfigError(
            f"The sweep in {directory} began with other settings:{lines}\n"
            "Undo that, or start another in a new --model_dir."
        )


def _path(directory: str) -> str:
    return os.path.join(directory, "sweep.json")
