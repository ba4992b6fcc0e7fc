"""Keeps files that are derived from the user's data, so that only the first launch makes them.

They are in the user's cache, since data folders are often read-only or shared.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from typing import BinaryIO

from controller.errors import WriteError, printable
from controller.support import files

_SECS_UNTIL_DRAFT_IS_DEAD = 3600


def folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.path.abspath(home), "epicycle")


def name_for(key: object) -> str:
    """Returns a file name that stands for the `repr` of `key`."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def derived(key: object, version: object, write: Callable[[BinaryIO], None]) -> str:
    """Returns the path of a derived file, and has `write` fill it if it is not there yet.

    Args:
      key: Says what the file is.
      version: Says what it is made from. A new version replaces the others of its key.
    """
    own_folder = os.path.join(folder(), "copies", name_for(key))
    path = os.path.join(own_folder, name_for(version))
    if os.path.exists(path):
        return path
    try:
        with files.writing(own_folder):
            os.makedirs(own_folder, mode=0o700, exist_ok=True)  # It holds the user's examples.
            _remove_others(path)
            with files.drafting(path) as draft, open(draft, "wb") as file:
                write(file)
    except WriteError as error:
        error.message += " Set XDG_CACHE_HOME to a writable folder with room for the data."
        error.args = (printable(error.message),)
        raise
    return path


def _remove_others(path: str) -> None:
    """Removes other versions, and the drafts that killed launches have left."""
    for entry in os.scandir(os.path.dirname(path)):
        with contextlib.suppress(FileNotFoundError):  # Another worker may be doing the same.
            is_fresh = time.time() - entry.stat().st_mtime < _SECS_UNTIL_DRAFT_IS_DEAD
            is_being_written = entry.name.endswith(".draft") and is_fresh
            if entry.path != path and not is_being_written:
                os.remove(entry.path)
