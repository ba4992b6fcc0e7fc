"""Bounds how many data files are open, however many there are."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import BinaryIO

from controller.errors import ConfigError, FileError, RunError
from controller.support import files

_MAX_IN_USE = 16
_MAX_IDLE = 16

_in_use = threading.Semaphore(_MAX_IN_USE)
_idle_lock = threading.Lock()
_idle: dict[Hashable, BinaryIO] = {}  # The least recently used comes first.


@contextlib.contextmanager
def borrowed(path: str, version: Hashable) -> Iterator[BinaryIO]:
    """Lends an open file to one thread. `version` keeps a replaced file from being read stale."""
    key = (path, version)
    with _in_use:
        with _idle_lock:
            file = _idle.pop(key, None)
        try:
            with files.reading(path):
                file = file or files.open_for_reading(path)
                yield file
        except OSError as error:
            if file:  # It may be stale, as after an NFS server's restart, so it is not kept.
                stale = file
                file = None
                stale.close()
            raise _as_users_see_it(path, error) from error
        finally:
            if file:
                _give_back(key, file)


def _as_users_see_it(path: str, error: OSError) -> Exception:
    """Returns the error to raise. A missing or forbidden file is bad input, and others may pass."""
    if not isinstance(error, FileError):
        return ConfigError(f"Cannot read {path}: {error.strerror or error}.")
    is_lasting = error.exit_code == ConfigError.exit_code
    return ConfigError(error.message) if is_lasting else RunError(error.message)


def _give_back(key: Hashable, file: BinaryIO) -> None:
    """Keeps the file open for the next reader, and closes the one that it displaces."""
    with _idle_lock:
        surplus = _idle.pop(key, None)
        _idle[key] = file
        if len(_idle) > _MAX_IDLE:
            surplus = _idle.pop(next(iter(_idle)))
    if surplus:
        surplus.close()
