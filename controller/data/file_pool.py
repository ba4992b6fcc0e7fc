"""Bounds how many data files are open, however many there are."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from controller.errors import ConfigError, FileError, RunError
from controller.support import files

_MAX_IN_USE, _MAX_IDLE = 16, 16

_in_use = threading.Semaphore(_MAX_IN_USE)
_guard = threading.Lock()
_idle: dict[Hashable, Any] = {}  # Least recently used first.


@contextlib.contextmanager
def borrowed(path: str, version: Hashable) -> Iterator[Any]:
    """An open file for one thread. `version` keeps a replaced file from being read stale."""
    with _in_use:
        with _guard:
            file: Any = _idle.pop((path, version), None)
        try:
            with files.reading(path):
                file = file or files.open_for_reading(path)
                yield file
        except OSError as error:
            if file:  # It may be stale, as after an NFS server's restart.
                stale, file = file, None
                stale.close()
            raise _as_users_see_it(path, error) from error
        finally:
            if file:
                _give_back((path, version), file)


def _as_users_see_it(path: str, error: OSError) -> Exception:
    """A file that is missing or forbidden is bad input. Any other failure may pass."""
    if not isinstance(error, FileError):
        return ConfigError(f"Cannot read {path}: {error.strerror or error}.")
    is_lasting = error.exit_code == ConfigError.exit_code
    return (ConfigError if is_lasting else RunError)(error.message)


def _give_back(key: Hashable, file: Any) -> None:
    with _guard:
        surplus = _idle.pop(key, None)
        _idle[key] = file
        if len(_idle) > _MAX_IDLE:
            surplus = _idle.pop(next(iter(_idle)))
    if surplus:
        surplus.close()
