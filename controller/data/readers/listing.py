"""Finds the data files that some paths, folders and patterns stand for."""

import dataclasses
import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from controller.data.readers import shards
from controller.errors import ConfigError
from controller.support import checks, files, messages

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|eval|dev)(?![a-z])")
_COMPRESSED = (".gz", ".gzip", ".z", ".zlib")


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """Tells a format's files from the others that lie beside them.

    Attributes:
      name: What messages call it.
      recognises: Takes a file's path, and returns whether it is meant to be of this format.
      enters: Takes the name of a folder within a folder, and returns whether it is part of that.
    """

    name: str
    recognises: Callable[[str], bool]
    enters: Callable[[str], bool] = lambda name: False


def find(paths: Paths, file_format: FileFormat) -> list[str]:
    """Returns the files in the order of `paths`, and those of a folder or a pattern by name.

    It warns of whatever it leaves out of a folder or a pattern, and refuses a missing shard.
    Only one file's path, which is not in a list, may be a shard of an incomplete set.
    """
    if isinstance(paths, str | os.PathLike):
        path = files.resolve(paths)
        if files.exists(path) and not _is_folder(path):
            return [path]
    found = []
    for path in map(files.resolve, checks.as_list(paths)):
        if _is_folder(path):
            inside = _recognised(_entries(path, file_format), path, file_format)
            _require_one_split(path, inside)
            found += inside
        elif _WILDCARD.search(path) and not files.exists(path):
            found += _recognised(_matches(path, file_format), path, file_format)
        elif files.exists(path):
            found.append(path)
        else:
            raise ConfigError(f"There is no file {path}.")
    if not found:
        raise ConfigError(f"There are no {file_format.name} files in {paths!r}.")
    shards.require_whole(found)
    return found


def _is_folder(path: str) -> bool:
    # In some stores, every file passes for an empty folder.
    return files.is_directory(path) and (files.is_local(path) or bool(files.list_names(path)))


def _entries(folder: str, file_format: FileFormat) -> Iterator[str]:
    """Yields what is in a folder and is not hidden, and what is in the parts of that folder."""
    for name in files.list_names(folder):
        path = os.path.join(folder, name)
        if name.startswith("."):
            continue
        if file_format.enters(name) and _is_folder(path):
            yield from _entries(path, file_format)
        else:
            yield path


def _matches(pattern: str, file_format: FileFormat) -> list[str]:
    """Returns what a pattern matches, with each folder's entries in place of that folder."""
    if files.is_local(pattern):
        root = os.path.dirname(pattern)
        while not files.is_directory(root):  # The name of a real folder is never a pattern.
            root = os.path.dirname(root)
        within = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
        matches = [os.path.join(root, match) for match in within]
    else:
        matches = _remote_matches(pattern)
    folders = {match for match in matches if _is_folder(match)}
    inside = (path for folder in folders for path in _entries(folder, file_format))
    return sorted({*matches, *inside} - folders)


def _remote_matches(pattern: str) -> list[str]:
    """Returns the URLs that match a pattern, by the rules of `glob`."""
    if not _WILDCARD.search(pattern):
        return [pattern] if files.exists(pattern) else []
    parent, name_pattern = os.path.split(pattern)
    folders = [folder for folder in _remote_matches(parent) if _is_folder(folder)]
    if name_pattern == "**":
        return [path for folder in folders for path in (folder, *_all_below(folder))]
    return [
        os.path.join(folder, name)
        for folder in folders
        for name in fnmatch.filter(files.list_names(folder), name_pattern)
        if name_pattern.startswith(".") or not name.startswith(".")
    ]


def _all_below(folder: str) -> Iterator[str]:
    names = [name for name in files.list_names(folder) if not name.startswith(".")]
    for path in (os.path.join(folder, name) for name in names):
        yield path
        if _is_folder(path):
            yield from _all_below(path)


def _recognised(candidates: Iterable[str], place: str, file_format: FileFormat) -> list[str]:
    """Returns the candidates that are of the format, of which there must be one."""
    kept = []
    left_out = []
    for path in candidates:
        if not _is_folder(path) and file_format.recognises(path):
            kept.append(path)
        elif not os.path.basename(path).startswith("_"):  # Such is Spark's _SUCCESS.
            left_out.append(path)
    names = messages.some([os.path.basename(path) for path in left_out], "other", limit=4)
    if not kept:
        others = f", only {names}" if left_out else ""
        raise ConfigError(f"There are no {file_format.name} files in {place}{others}.")
    if left_out:
        messages.warn_once(f"In {place}, left out what is no {file_format.name} file: {names}.")
    _require_no_twin(kept)
    shards.require_one_total(kept)
    return kept


def _require_no_twin(paths: Sequence[str]) -> None:
    known = set(paths)
    for path in paths:
        plain, ending = os.path.splitext(path)
        if ending.lower() in _COMPRESSED and plain in known:
            raise ConfigError(
                f"{plain} is there twice, also as {os.path.basename(path)}, so its examples would "
                "be read twice. Remove one, or give a pattern that matches only one."
            )


def _require_one_split(folder: str, paths: Sequence[str]) -> None:
    """Refuses a folder with the files of several splits, which would train on the test data."""
    names = [path.removeprefix(folder).lstrip("/") for path in paths]
    training = [name for name in names if _TRAINING.search(name.lower())]
    held_out = [name for name in names if _HELD_OUT.search(name.lower())]
    only_training = sorted(set(training).difference(held_out))
    only_held_out = sorted(set(held_out).difference(training))
    if only_training and only_held_out:
        raise ConfigError(
            f"{folder} has the files of several splits, such as {only_training[0]} and "
            f"{only_held_out[0]}. Give a pattern for one, such as "
            f"{os.path.join(folder, '*train*')!r}, or {os.path.join(folder, '*')!r} for them all."
        )
