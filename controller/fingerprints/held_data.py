"""Recognises the data that Python code holds: arrays and their like, and the files they name."""

import collections
import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from controller.data import rows
from controller.fingerprints import digests
from controller.support import file_digests
from controller.support.layout import Name

_FEWEST_ROWS = 16  # A list of this many values is data.
_MAX_FILES = 100_000
_LISTING_CALLS = ("glob", "iterdir", "listdir", "rglob", "scandir", "walk")
_WRITING_CALLS = ("dump", "imwrite", "makedirs", "mkdir", "save", "savez", "to_csv", "write")
_NUMBER = re.compile("[0-9]+")
_ENDING = re.compile(r"\.[a-z]\w{1,9}$")
_FIELD = re.compile(r"\{[^}]*\}|%[0-9]*[ds]|\*")  # Code fills it in, or a glob matches it.
_MAX_PIECES = 5  # Of a file's name.


def as_arrays(value: Any) -> list[np.ndarray] | None:
    """Returns the columns of a value that is data, and None for any other."""
    if isinstance(value, pd.DataFrame):
        return [column.to_numpy() for _, column in value.items()]
    if isinstance(value, tf.Tensor):
        is_opaque = tf.is_symbolic_tensor(value) or value.dtype in (tf.resource, tf.variant)
        return None if is_opaque else [np.atleast_1d(value.numpy())]
    if isinstance(value, np.ndarray | pd.Series | pd.Index):
        return [np.atleast_1d(np.asanyarray(value))]
    if isinstance(value, list | tuple):
        return [_stacked(value)] if len(value) >= _FEWEST_ROWS else None
    if hasattr(type(value), "tocoo"):  # One of SciPy's sparse matrices.
        cells = value.tocoo()
        places = np.stack([cells.row, cells.col], axis=1)
        value = tf.SparseTensor(places, cells.data, cells.shape)
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        return [rows.keys_of(value)]
    is_array = all(hasattr(type(value), name) for name in ("__array__", "__len__", "nbytes"))
    if is_array:  # It may be on a disk, as HDF5's and Zarr's are.
        return [np.asarray(value[:: value.nbytes // rows.MAX_BYTES_READ + 1])]
    return None


def describe_path(text: str) -> str:
    """Returns what stands for a string that may name an input: a file's contents, not its place."""
    if _may_be_path(text) and os.path.isfile(text):
        return f"a file of {file_digests.describe([text])}"
    return "a path" if os.path.isabs(text) and len(text) > 1 else repr(text)


def describe_folder(folder: str) -> str:
    """Returns a digest of the files in a folder that holds a saved data set."""
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    return digests.of_parts(sorted(file_digests.describe(paths)))


def is_folder(text: str) -> bool:
    """Returns whether a string names a folder. A lone separator does not count."""
    return _may_be_path(text) and text != os.sep and os.path.isdir(text)


def describe_named_files(folders: Iterable[str], columns: Sequence[rows.Column]) -> list[str]:
    """Returns a digest for each column whose cells name files in one of the folders.

    That covers code such as `np.load(folder + name + ".npy")`.
    """
    found = []
    for folder in set(folders):
        for column in filter(_may_be_names, columns):
            if paths := _paths_in(folder, column):
                found.append(rows.digest_in_any_order([np.array(paths, object)]))
    return sorted(found)


def describe_data_folder(folder: str, called: Set[str]) -> str:
    """Returns a digest of the files that code lists in a folder, or makes up the names of.

    Only the commonest kind of file counts, so that notes and outputs beside the data do not. A kind
    is an ending if the code lists the folder, and otherwise a name with a number in it.

    Args:
      called: The names of the functions that the code calls.
    """
    is_a_cache = not called.isdisjoint(_WRITING_CALLS)  # It fills as the code runs.
    if is_a_cache or Path.cwd().is_relative_to(Path(folder).resolve()):
        return describe_path(folder)
    by_kind = collections.defaultdict(list)
    for path in itertools.islice(_files_outside_runs(folder), _MAX_FILES):
        stem, ending = os.path.splitext(os.path.basename(path))
        if lists_files(called):
            by_kind[ending].append(path)
        elif _NUMBER.search(stem):
            by_kind[_NUMBER.sub("#", stem) + ending].append(path)
    commonest = max(by_kind.values(), key=len, default=[])
    if len(commonest) < 2 and not lists_files(called):
        return describe_path(folder)
    return digests.of_parts(sorted(file_digests.describe(commonest)))


def describe_spelt_files(texts: Set[str], called: Set[str]) -> list[str]:
    """Returns a digest of the files whose names code puts together, or nothing if it finds none.

    That covers code such as `np.load(f"shard{number}.npy")` and `glob.glob("*.npy")`.

    Args:
      texts: The strings in the code.
      called: The names of the functions that it calls.
    """
    paths = list(filter(_may_be_path, texts))
    pieces = {piece for path in paths for piece in _FIELD.split(os.path.basename(path)) if piece}
    endings = tuple(filter(_ENDING.search, pieces))
    if not endings or not called.isdisjoint(_WRITING_CALLS):
        return []
    any_piece = "|".join([_NUMBER.pattern, *map(re.escape, sorted(pieces))])
    spelling = re.compile(f"(?:{any_piece}){{2,{_MAX_PIECES}}}")
    globs = [path for path in paths if "*" in path and not os.path.dirname(path)]

    found = []
    for folder in {os.curdir, *filter(is_folder, map(os.path.dirname, paths))}:
        names = [name for name in os.listdir(folder) if name.endswith(endings)]
        chosen = set(filter(spelling.fullmatch, names))
        for pattern in globs if folder == os.curdir else ():
            chosen.update(fnmatch.filter(names, pattern))
        found += [os.path.join(folder, name) for name in chosen]
    return [digests.of_parts(sorted(file_digests.describe(found)))] if found else []


def lists_files(called: Set[str]) -> bool:
    """Returns whether code that calls these functions lists a folder."""
    return not called.isdisjoint(_LISTING_CALLS)


def _files_outside_runs(folder: str) -> Iterator[str]:
    """Yields the files under a folder in order, apart from hidden ones and run directories."""
    for root, subfolders, names in os.walk(folder):
        is_a_run = Name.JOURNAL in names
        subfolders[:] = [] if is_a_run else sorted(filter(_is_visible, subfolders))
        if not is_a_run:
            yield from (os.path.join(root, name) for name in sorted(filter(_is_visible, names)))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _stacked(values: Sequence[object]) -> np.ndarray:
    """Returns the values as the rows of one array, or else as a vector of objects."""
    is_large = isinstance(values[0], np.ndarray) and values[0].size > _FEWEST_ROWS
    if not is_large:  # Stacking large rows would copy the data set.
        with contextlib.suppress(ValueError):  # Rows of different lengths are objects, below.
            return np.asarray(values)
    return np.fromiter(values, object)


def _may_be_path(text: str) -> bool:
    return "\0" not in text and len(text) < 4096


def _may_be_names(column: object) -> bool:
    if not isinstance(column, np.ndarray) or column.ndim != 1 or not len(column):
        return False
    return isinstance(column[0], str | bytes | int | np.integer)


def _paths_in(folder: str, column: np.ndarray) -> list[str]:
    """Returns the file in `folder` that each cell names, with or without an ending, if they do.

    Only the first cell and the last are checked.
    """

    def name_of(cell: object) -> str:
        return os.fsdecode(cell) if isinstance(cell, bytes) else str(cell)

    def paths_of(cells: np.ndarray, ending: str) -> list[str]:
        return [os.path.join(folder, name_of(cell) + ending) for cell in cells]

    first = name_of(column[0])
    with_ending = (name for name in sorted(os.listdir(folder)) if name.startswith(f"{first}."))
    likely_ending = next(with_ending, first).removeprefix(first)
    for ending in ("", likely_ending):
        first_and_last = paths_of(column[[0, -1]], ending)
        if all(_may_be_path(path) and os.path.isfile(path) for path in first_and_last):
            return paths_of(column, ending)
    return []
