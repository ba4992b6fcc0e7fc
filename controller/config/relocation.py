"""Finds a run's code again after its project has been moved or copied."""

import importlib.machinery
import os
from collections.abc import Sequence
from pathlib import Path

from controller.migration import stored_config as migration
from controller.records.journal import Journal
from controller.support import files


def import_folders(directory: str, modules: Sequence[str]) -> list[str]:
    """Returns the folders that a run's modules were imported from, as they are now.

    A copy of a project has its own code where the original had, relative to the run. A run that
    was moved by itself has none there, and uses the folders that it recorded.
    """
    record = Journal.read(directory)
    stored = [os.path.normpath(os.path.join(directory, folder)) for folder in record.import_folders]
    if not files.is_local(directory) or record.made_in == directory:
        return stored
    if record.made_in:
        former_places = [record.made_in]
    else:
        former_places = migration.guess_where_made(directory, stored)
    for made_in in former_places:
        moved = [_moved_with_the_run(folder, made_in, directory) for folder in stored]
        if files.is_local(made_in) and _holds_any(set(moved) - set(stored), modules):
            pairs = zip(moved, stored, strict=True)
            return [new if os.path.isdir(new) else old for new, old in pairs]
    return stored


def _moved_with_the_run(folder: str, made_in: str, directory: str) -> str:
    """Returns where the folder is, if it has kept its place relative to the run."""
    if Path(folder).is_relative_to(directory):  # It was recorded relative to the run.
        return folder
    return os.path.normpath(os.path.join(directory, os.path.relpath(folder, made_in)))


def _holds_any(folders: set[str], modules: Sequence[str]) -> bool:
    importlib.invalidate_caches()
    names = {module.partition(".")[0] for module in modules}
    return any(importlib.machinery.PathFinder.find_spec(name, list(folders)) for name in names)
