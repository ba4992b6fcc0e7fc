"""A sweep's folder, and sweep.json there: the settings that all its trials share."""

import contextlib
import json
import os
from collections.abc import Mapping

from controller.errors import ConfigError
from controller.records.config import Change
from controller.records.journal import journal_path
from controller.support import files, locks


def exists(directory: str) -> bool:
    return files.exists(_path(directory))


def locked(directory: str) -> contextlib.AbstractContextManager[None]:
    return locks.waiting_for(directory, ".sweep.lock")


def require_usable(directory: str) -> None:
    if not files.is_local(directory):
        raise ConfigError("A sweep needs locks, so --model_dir cannot be in an object store.")
    if files.exists(journal_path(directory)):
        raise ConfigError(f"{directory} holds a run. Give the sweep a --model_dir of its own.")


def refuse_training(directory: str) -> None:
    if exists(directory):
        raise ConfigError(
            f"{directory} holds a sweep. Add --mode=sweep, or name another directory."
        )


def require_same(directory: str, settings: Mapping[str, str]) -> None:
    """As at the first launch, or the trials could not be compared."""
    if not exists(directory):
        files.replace(_path(directory), json.dumps(settings, indent=1).encode() + b"\n")
    first = json.loads(files.read(_path(directory)))
    pairs = (Change(name, first.get(name), settings.get(name)) for name in {**first, **settings})
    if changes := "".join(f"\n  {each}" for each in pairs if each.old != each.new):
        raise ConfigError(
            f"The sweep in {directory} began with other settings:{changes}\n"
            "Undo that, or start another in a new --model_dir."
        )


def _path(directory: str) -> str:
    return os.path.join(directory, "sweep.json")
