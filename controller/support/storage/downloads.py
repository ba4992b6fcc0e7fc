"""Local copies of objects. Each version is fetched once, and kept while the bucket has it."""

import os
import shutil
import threading
from collections.abc import Callable, Sequence

from controller.support.storage import scratch
from controller.support.storage.client import Client, Stored

_lock = threading.Lock()
_copies: dict[Stored, str] = {}  # Each copy is alone in a folder, under the object's name.
_gathered: dict[tuple[str, ...], str] = {}


def fetch(stored: Stored) -> str:
    """Returns the path of a copy. It raises Conflict if the version has been replaced."""
    if path := _copies.get(stored):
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
    """Removes the copies of the versions that the bucket no longer has."""
    with _lock:
        paths = {_copies.pop(stored) for stored in list(_copies) if is_outdated(stored)}
        groups = [group for group in _gathered if not paths.isdisjoint(group)]
        folders = [*map(os.path.dirname, paths), *map(_gathered.pop, groups)]
    for folder in folders:
        shutil.rmtree(folder)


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
    return kept
