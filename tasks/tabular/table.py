"""A table's columns as features and a target, and its rows as three splits."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import gin
import numpy as np
import pandas as pd

import controller
from tasks.tabular import columns
from tasks.tabular.reading import Sheet, TableReader
from tasks.tabular.schema import Schema

_log = logging.getLogger("epicycle")

_HELD_OUT_SHARE = 0.15  # For validation, and as much for the test.
_SPLITS = ("train", "validation", "test")
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?", "-")

Encoder = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


@gin.configurable
class Table:
    """The data of a TabularTask or a FinetuneText. Nothing is read until it is needed.

    Args:
      data_file: A CSV or Parquet file. None is scikit-learn's breast cancer table.
      target: The column to predict.
      kind: "classes" or "regression". By default, text or up to 20 whole numbers are classes.
      ignored_columns: Such as an id.
      string_columns: Those whose numbers are names, such as a postcode.
      number_columns: Those that hold numbers although they have leading zeros.
      missing_values: What the file has where a number or the target is missing.
      decimal: "." or ",". By default the numbers show which it is.
      encoding: As Python names it.
      separator: The character between the columns. By default DuckDB finds it.
      quote: The character around a cell, or "" if quotes are part of the text.
      header_row: The header's row, from 1. By default it is the row that names the target.
      column_names: The names of all columns, for a file that has no header.
      text_column: A column of free text. It is then the only feature, and is kept as it is written.
    """

    def __init__(
        self,
        data_file: str | None = None,
        target: str | None = None,
        kind: str | None = None,
        ignored_columns: Sequence[str] = (),
        string_columns: Sequence[str] = (),
        missing_values: Sequence[str] = _MISSING,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
        number_columns: Sequence[str] = (),
        separator: str | None = None,
        quote: str | None = None,
        header_row: int | None = None,
        column_names: Sequence[str] = (),
        text_column: str | None = None,
    ) -> None:
        _require("data_file", isinstance(data_file, str | None), "a path in quotes")
        _require("kind", kind in (None, "classes", "regression"), "'classes' or 'regression'")
        _require("decimal", decimal in (None, ".", ","), "'.' or ','")
        _require("encoding", isinstance(encoding, str), "a name in quotes, such as 'cp1252'")
        is_character = isinstance(separator, str) and len(separator) == 1
        is_separator = is_character and separator not in ("\r", "\n", '"', "'")
        _require("separator", separator is None or is_separator, "one character, such as ';'")
        _require("quote", quote in (None, '"', "'", ""), "a single or a double quote, or ''")
        is_row = isinstance(header_row, int) and header_row > 0
        _require("header_row", header_row is None or is_row, "a row's number, from 1")
        _require("text_column", isinstance(text_column, str | None), "a column's name in quotes")
        self.text_column = None if text_column is None else text_column.strip()
        if self.text_column is not None and data_file is None:
            raise controller.ConfigError(
                "Set DATA_FILE to a CSV or Parquet file that has a column of text and a label.",
                setting="Table.data_file",
            )
        self._path = data_file
        self._kind = kind
        self._decimal = decimal
        self._target = "diagnosis" if data_file is None and target is None else str(target).strip()
        self._ignored = _names(ignored_columns)
        self._strings = _names(string_columns)
        self._numbers = _names(number_columns)
        self._missing = ["", *_names(missing_values)]
        self._reader = TableReader(
            encoding=encoding,
            separator=separator,
            quote=quote,
            header_row=header_row,
            column_names=_names(column_names),
            ignored_columns=self._ignored,
        )

    @property
    def class_names(self) -> list[str] | None:
        """Returns the classes in the order of their ids, or None for regression."""
        return self._schema.class_names

    @functools.cached_property
    def features(self) -> dict[str, np.ndarray]:
        """Returns each column but the target: as text, or as numbers with NaN for missing ones."""
        features = self._schema.features()
        strings = [name for name, column in features.items() if column.dtype == object]
        if strings and self.text_column is None:
            _log.info("These columns are categories, and not numbers: %s.", ", ".join(strings))
        return features

    @functools.cached_property
    def identifiers(self) -> list[str]:
        """Returns the columns of text that only name people or rows."""
        found = [
            name
            for name, column in self.features.items()
            if column.dtype == object
            and columns.identifies_rows(name, column)
            and name not in self._strings
        ]
        if found:
            _log.info(
                "These columns name people or rows, so the model learns nothing from them: %s. To "
                "take one for a category, list it in Table.string_columns.",
                ", ".join(found),
            )
        return found

    @functools.cached_property
    def _groups(self) -> np.ndarray:
        """Returns a number for each row, which its copies share."""
        if self.text_column is not None:
            return columns.groups_of_equal_texts(self.features[self.text_column])
        used = {
            name: column for name, column in self.features.items() if name not in self.identifiers
        }
        return columns.groups_of_copies(used or self.features)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Returns each row's class id, or its number for regression."""
        return self._schema.labels()

    def rows(self, split: str) -> np.ndarray:
        """Returns a mask of the rows in a split as a run begins. Classes are shared out evenly."""
        _, first_rows = np.unique(self._groups, return_index=True)
        order = np.random.RandomState(0).permutation(len(first_rows))
        if self.class_names:
            order = order[np.argsort(self.labels[first_rows][order], kind="stable")]
        # Along that order, a group is held out each time its split is owed another whole one. The
        # offsets keep the two splits from being owed the same group.
        owed = np.empty(len(order))
        owed[order] = np.arange(1, len(order) + 1) * _HELD_OUT_SHARE
        is_test = (owed + 0.01) % 1 < _HELD_OUT_SHARE
        is_validation = (owed + 0.51) % 1 < _HELD_OUT_SHARE
        is_train = ~(is_test | is_validation)
        is_in_split = (is_train, is_validation, is_test)[_SPLITS.index(split)]
        return is_in_split[self._groups]

    def source(self, split: str, encode: Encoder | None = None) -> controller.data.Source:
        """Returns a split's rows. `split` may also be the path of a file with the same columns.

        Args:
          encode: Turns the split's columns into the model's features, all at once.
        """
        if split not in _SPLITS:
            return self._other_file(split, encode)
        rows = self._schema.sheet.cells.index
        path = self._path or "the table"
        whole = self._source(self.features, self.labels, rows=rows, path=path)
        places = self._places_in_run(whole, split)
        if encode is None:
            return whole.subset(places)
        features = encode({name: column[places] for name, column in self.features.items()})
        return self._source(features, self.labels[places], rows=rows[places], path=path)

    def _places_in_run(self, whole: controller.data.Source, split: str) -> np.ndarray:
        """Returns the indices of a split's rows, as the run has held them out since it began."""
        test = controller.data.held_out(whole, self.rows("test"), "test")
        # Validation is found among the rest, or one of two equal rows could go to both splits.
        rest = np.flatnonzero(~test)
        validation = controller.data.held_out(whole.subset(rest), self.rows("validation")[rest])
        if split == "test":
            return np.flatnonzero(test)
        if split == "validation":
            return rest[validation]
        # Rows that are added later go to training, unless they are copies of held-out ones.
        groups = self._groups[rest]
        held_out_groups = [*self._groups[test], *groups[validation]]
        return rest[~np.isin(groups, held_out_groups)]

    def _source(
        self, features: dict[str, np.ndarray], labels: np.ndarray | None, rows: pd.Index, path: str
    ) -> controller.data.Source:
        source = controller.data.from_arrays(features, labels, allow_nan=True)
        return dataclasses.replace(
            source, class_names=self.class_names, locate=lambda n: f"row {rows[n]} of {path}"
        )

    def _other_file(self, path: str, encode: Encoder | None) -> controller.data.Source:
        if "." not in path and "/" not in path:
            raise controller.ConfigError(
                f"A split is {', '.join(_SPLITS)} or the path of a table, not {path!r}."
            )
        sheet = self._reader.read_another(
            path, list(self.features), self._target, is_free_text=self.text_column is not None
        )
        sheet.require_columns(list(self.features))
        features, labels = self._schema.parse_another(sheet)
        if self.text_column is None:
            self._warn_of_unknown_columns(features, path)
        if encode is not None:
            features = encode(features)
        return self._source(features, labels, rows=sheet.cells.index, path=path)

    def _warn_of_unknown_columns(self, features: dict[str, np.ndarray], path: str) -> None:
        """Names each column of categories in which the model knows none of a file's values."""
        is_training = self.rows("train")
        for name, column in features.items():
            if column.dtype != object or name in self.identifiers:
                continue
            known = columns.known_values(self.features[name][is_training])
            if known and set(known).isdisjoint(column):
                _log.warning(
                    "Every value of %r in %s is unknown to the model, so its predictions make no "
                    "use of that column. The file has %r, where training had values such as %r.",
                    name,
                    path,
                    column[0],
                    known[-1],
                )

    @functools.cached_property
    def _schema(self) -> Schema:
        if self._path is None:
            sheet = Sheet(_bundled(), "the bundled table")
        else:
            sheet = self._reader.read(self._path, self._target)
        if self._target not in sheet.cells:
            raise controller.ConfigError(
                "TARGET must be the column to predict: one of "
                f"{', '.join(map(repr, sheet.cells))}. If those are not the columns of "
                f"{sheet.path}, set Table.separator, Table.header_row or Table.column_names.",
                setting="Table.target",
            )
        sheet.require_columns([*self._ignored, *self._strings, *self._numbers])
        _require("ignored_columns", self._target not in self._ignored, "without the target")
        return Schema(
            self._without_unused_columns(sheet),
            target=self._target,
            text_column=self.text_column,
            kind=self._kind,
            strings=self._strings,
            numbers=self._numbers,
            missing=self._missing,
            decimal=self._decimal,
        )

    def _without_unused_columns(self, sheet: Sheet) -> Sheet:
        """Returns the sheet with only the features and the target."""
        if self.text_column is None:
            return dataclasses.replace(sheet, cells=sheet.cells.drop(columns=self._ignored))
        sheet = sheet.with_names([self.text_column, self._target])
        others = sheet.cells.columns.drop(self._target)
        if self.text_column not in others:
            raise controller.ConfigError(
                f"TEXT_COLUMN must be the column of {sheet.path} that holds the text: one of "
                f"{', '.join(map(repr, others))}.",
                setting="Table.text_column",
            )
        return dataclasses.replace(sheet, cells=sheet.cells[[self.text_column, self._target]])


def _bundled() -> pd.DataFrame:
    """Returns scikit-learn's breast cancer table, as text."""
    from sklearn import datasets

    table = datasets.load_breast_cancer(as_frame=True)
    return table.data.astype(str).assign(diagnosis=table.target_names[table.target])


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def _require(parameter: str, is_right: bool, wanted: str) -> None:
    if not is_right:
        raise controller.ConfigError(
            f"Table.{parameter} must be {wanted}.", setting=f"Table.{parameter}"
        )
