"""Local copies of objects. Each version is fetched once, and kept while the bucket has it.

Checkpoints are the exception, since a bucket may hold more of them than the disk could.
"""

import os
import shutil
import threading
from collections.abc import Callable, Sequence

from controller.support.storage import scratch, upload_plan
from controller.support.storage.client import Client, Stored

# The last few checkpoints stay whatever their size, since they may be in use.
_CHECKPOINTS_IN_USE = 4
_MAX_CHECKPOINT_BYTES = 2 << 30

_lock = threading.Lock()
# Each copy is alone in a folder, under the object's name. The one that was used last comes last.
_copies: dict[Stored, str] = {}
_gathered: dict[tuple[str, ...], str] = {}


def fetch(stored: Stored) -> str:
    """Returns the path of a copy. It raises Conflict if the version has been replaced."""
    with _lock:
        if path := _copies.pop(stored, None):
            _copies[stored] = path
            return path
    path = _new_path_for(stored)
    try:
        Client().download(stored, path)
    except BaseException:
        shutil.rmtree(os.path.dirname(path))
        raise
    return _keep(stored, path)


def adopt(stored: Stored, local_path: str) -> None:
    """Takes over the file that an object was uploaded from, so that it need not be fetched."""
    path = _new_path_for(stored)
    os.rename(local_path, path)
    _keep(stored, path)


def drop(is_outdated: Callable[[Stored], bool]) -> None:
    """Removes the copies of the versions that are no longer wanted."""
    with _lock:
        paths = {_copies.pop(stored) for stored in list(_copies) if is_outdated(stored)}
        groups = [group for group in _gathered if not paths.isdisjoint(group)]
        folders = [*map(os.path.dirname, paths), *map(_gathered.pop, groups)]
    for folder in folders:
        shutil.rmtree(folder)


def surplus(oldest_first: Sequence[Stored]) -> set[Stored]:
    """Returns the files of tensors for which the local disk has no room, after the newer ones."""
    in_use: set[str] = set()
    total_bytes = 0
    found = set()
    for stored in reversed(oldest_first):
        checkpoint = upload_plan.checkpoint_of_tensors(stored.url)
        if checkpoint is None:
            continue
        if len(in_use) < _CHECKPOINTS_IN_USE:
            in_use.add(checkpoint)
        total_bytes += stored.size
        if checkpoint not in in_use and total_bytes > _MAX_CHECKPOINT_BYTES:
            found.add(stored)
    return found


def in_one_folder(local_paths: Sequence[str]) -> str:
    """Returns a folder that has all these files, or links to them."""
    folders = set(map(os.path.dirname, local_paths))
    if len(folders) == 1:
        return folders.pop()
    group = tuple(local_paths)
    with _lock:
        if group not in _gathered:
            _gathered[group] = scratch.new_folder()
            for path in group:
                os.symlink(path, os.path.join(_gathered[group], os.path.basename(path)))
        return _gathered[group]


def _new_path_for(stored: Stored) -> str:
    return os.path.join(scratch.new_folder(), os.path.basename(stored.url))


def _keep(stored: Stored, path: str) -> str:
    with _lock:
        kept = _copies.setdefault(stored, path)
    if kept != path:  # Another thread was quicker.
        shutil.rmtree(os.path.dirname(path))
    if upload_plan.checkpoint_of_tensors(stored.url):
        with _lock:
            unwanted = surplus(list(_copies))
        drop(lambda copy: copy in unwanted)
    return kept
