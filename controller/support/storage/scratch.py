"""This process's local folder for what comes from a bucket or goes to one.

Only its owner can read it. It goes when the process ends. If that is killed, the next removes it.
"""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
import threading

_LOCK = "in-use"
_making = threading.Lock()


def new_folder() -> str:
    """Makes an empty folder within this process's own, and returns its path."""
    with _making:
        return tempfile.mkdtemp(dir=_folder_of(os.getpid()))


@functools.cache
def _folder_of(process_id: int) -> str:
    prefix = f"epicycle-{os.getuid()}-"
    for entry in os.scandir(tempfile.gettempdir()):
        if entry.name.startswith(prefix) and _is_abandoned(entry.path):
            shutil.rmtree(entry.path, ignore_errors=True)  # Another process may be doing the same.
    folder = tempfile.mkdtemp(prefix=prefix)
    # The file gets its name only once it is locked. It stays open for the life of the process.
    descriptor, unnamed = tempfile.mkstemp(dir=folder)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.rename(unnamed, os.path.join(folder, _LOCK))
    atexit.register(_remove, folder, process_id)
    return folder


def _is_abandoned(folder: str) -> bool:
    try:
        with open(os.path.join(folder, _LOCK), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError, PermissionError, BlockingIOError):
        return False
    return True


def _remove(folder: str, process_id: int) -> None:
    if os.getpid() == process_id:  # A forked child inherits what is to be done at exit.
        shutil.rmtree(folder, ignore_errors=True)
