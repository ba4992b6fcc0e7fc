"""A source over Parquet files.

Parquet compresses each column in long runs, so one row costs as much to read as thousands. The
chosen columns are therefore copied once, a part at a time, into a `row_file` in the user's cache.
"""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import tensorflow as tf

from controller.data import python_rows
from controller.data.python_rows import PythonRows
from controller.data.readers import cache, listing, parquet_files, row_file
from controller.data.readers.arrow_columns import ColumnGroup, ColumnSurvey
from controller.data.readers.parquet_files import ParquetFiles
from controller.data.readers.row_file import RowFile, RowFormat
from controller.data.source import Ids, Source
from controller.errors import ConfigError
from controller.support import checks, files, messages
from controller.types import Nest

_log = logging.getLogger("epicycle")

Names = str | Sequence[str]

_COPY_FORMAT = 2  # Raise it when the copies change, so that older ones are made again.
_MAX_ROWS_COMPARED = 1 << 16
_MAX_BYTES_COMPARED = 64 << 20


def from_parquet(
    paths: listing.Paths, features: Names | None = None, label: Names | None = None
) -> Source:
    """Returns a source of (features, label), or of features alone, with a row for each example.

    It gives what `from_arrays(frame[features], frame[label])` would, and holds no rows in memory.
    The first launch copies the columns into `$XDG_CACHE_HOME/epicycle`, uncompressed.

    Args:
      paths: Files, folders or patterns.
      features: A column, or a list of them. By default it is every column but the label. A list
        gives a vector if its columns are all numbers or all text, and otherwise a dict.
      label: A column, or a list of them. One column of integers gives the classes.
    """
    if not isinstance(paths, str | os.PathLike):
        paths = checks.as_list(paths)  # A generator can be read only once.
    given = [files.resolve(path) for path in checks.as_list(paths)]
    data = ParquetFiles(listing.find(paths, parquet_files.FORMAT), roots=given)
    label_names = _checked_names("label", label)
    feature_names = _checked_names("features", features)
    if features is None:
        feature_names = [name for name in data.column_names() if name not in label_names]
    if not feature_names:
        raise ConfigError("from_parquet needs at least one column for the features.")
    names = list(dict.fromkeys([*feature_names, *label_names]))

    key = [given, names, features, label]
    copies = _Copies(data, names, key=json.dumps(key, default=list))
    counts, surveys = copies.survey()
    if not sum(counts):
        raise ConfigError(f"There are no rows in {', '.join(given)}.")
    _check_gaps([surveys[name] for name in feature_names], [surveys[name] for name in label_names])
    groups = [
        ColumnGroup([surveys[name] for name in own], is_lone=isinstance(setting, str))
        for own, setting in ((feature_names, features), (label_names, label))
        if own
    ]
    specs = tuple(group.specs for group in groups) if label_names else groups[0].specs
    rows = copies.rows(groups, specs, size=sum(counts))
    has_classes = isinstance(label, str) and _holds_class_ids(surveys[label])
    class_ids = copies.class_ids(surveys[label_names[0]]) if has_classes else None
    return _ParquetRows(rows, specs, data.paths, counts).as_source(sum(counts), class_ids)


class _ParquetRows(PythonRows):
    """Reads the rows of the copy, and names them by their place in the Parquet files."""

    def __init__(self, rows: RowFile, specs: Nest, paths: list[str], counts: list[int]) -> None:
        affordable = min(_MAX_BYTES_COMPARED // rows.row_bytes + 1, _MAX_ROWS_COMPARED)
        super().__init__(specs, row_bytes=rows.row_bytes, max_compared=affordable)
        self._rows = rows
        self._paths = paths
        self._starts = np.cumsum([0, *counts])

    def read(self, ids: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        return self._rows.read(ids)

    def describe(self, id_: int) -> str:
        number = int(np.searchsorted(self._starts, id_, side="right")) - 1
        return f"row {id_ - self._starts[number]} of {self._paths[number]}"

    def identities(self, ids: np.ndarray) -> Iterable[bytes]:
        return (key.tobytes() for key in self._rows.keys(ids))

    def evidence(self, ids: np.ndarray) -> Iterable[bytes]:
        return ()  # The checksum covers every row.

    def checksum(self, ids: Ids) -> bytes:
        return self._rows.checksum(ids)


class _Copies:
    """Gives what the cache holds for some columns, and first makes whatever it lacks."""

    def __init__(self, data: ParquetFiles, names: list[str], key: str) -> None:
        self._data = data
        self._names = names
        self._key = key
        self._version = _COPY_FORMAT, data.paths, data.versions

    def survey(self) -> tuple[list[int], dict[str, ColumnSurvey]]:
        """Returns the number of rows in each file, and what each column holds."""

        def write(file: BinaryIO) -> None:
            count = messages.some(list(map(os.path.basename, self._data.paths)), "file", limit=2)
            _log.info("Copying the Parquet columns of %s into %s, once.", count, cache.folder())
            counts = [0] * len(self._data.paths)
            surveys = [ColumnSurvey(name) for name in self._names]
            for number, table in self._data.parts(self._names, doing="Checking"):
                name_of_row = functools.partial(self._name_row, number, counts[number])
                for survey in surveys:
                    survey.add(table[survey.name], name_of_row)
                counts[number] += len(table[self._names[0]])
            file.write(json.dumps([counts, list(map(dataclasses.asdict, surveys))]).encode())

        path = cache.derived(("survey", self._key), self._version, write)
        counts, surveys = json.loads(files.read(path))
        return counts, {fields["name"]: ColumnSurvey(**fields) for fields in surveys}

    def rows(self, groups: Sequence[ColumnGroup], specs: Nest, size: int) -> RowFile:
        row_format = RowFormat(list(map(python_rows.packed_spec, tf.nest.flatten(specs))), size)

        def write(file: BinaryIO) -> None:
            parts = (
                [array for group in groups for array in group.to_arrays(table)]
                for _, table in self._data.parts(self._names, doing="Copying")
            )
            row_file.write(file, row_format, parts)

        return RowFile(cache.derived(("rows", self._key), self._version, write), row_format)

    def class_ids(self, survey: ColumnSurvey) -> np.ndarray:
        """Returns a column of integers in a narrow type, since this is all that is in memory."""

        def narrowed(values: np.ndarray) -> np.ndarray:
            narrow = values.astype(np.int16)
            return narrow if np.array_equal(narrow, values) else values.astype(np.int64)

        def write(file: BinaryIO) -> None:
            tables = self._data.parts([survey.name], doing="Listing classes")
            parts = [narrowed(survey.to_array(table[survey.name])) for _, table in tables]
            np.save(file, np.concatenate(parts))

        return np.load(cache.derived(("classes", self._key), self._version, write))

    def _name_row(self, number: int, first: int, row: int) -> str:
        return f"row {first + row} of {self._data.paths[number]}"


def _checked_names(setting: str, value: Names | None) -> list[str]:
    names = [checks.text(setting, name) for name in checks.as_list(value)]
    if len(set(names)) != len(names):
        raise checks.reject(setting, value, "a column, or a list of different columns")
    return names


def _check_gaps(features: Sequence[ColumnSurvey], labels: Sequence[ColumnSurvey]) -> None:
    """Refuses a missing label, and warns of a missing number as `from_arrays` does."""
    for survey in labels:
        if survey.first_gap:
            raise ConfigError(
                f"The label {survey.name!r} is missing or not finite in {survey.first_gap}. Fill "
                "it in, or remove such rows."
            )
    if gap := next((each for each in features if each.first_gap and not each.is_text), None):
        messages.warn_once(
            f"The column {gap.name!r} is missing or not finite in {gap.first_gap}. Unless the "
            "model or a map fills such values in, the loss will be NaN."
        )


def _holds_class_ids(survey: ColumnSurvey) -> bool:
    return survey.stored_dtype.kind in "iu" and not survey.shape
