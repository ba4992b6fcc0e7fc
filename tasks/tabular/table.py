"""A table's columns as features and a target, and its rows as three splits."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import gin
import numpy as np
import pandas as pd

import controller
from tasks.tabular import columns, csv_file

_log = logging.getLogger("epicycle")

_MAX_NUMBERED_CLASSES, _MAX_CLASSES, _FEWEST_ROWS = 20, 10_000, 10
_HELD_OUT_SHARE = 0.15  # For validation, and as much for the test.
_SPLITS = ("train", "validation", "test")
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?", "-")


@gin.configurable
class Table:
    """Nothing is read until it is needed.

    Args:
      data_file: A CSV file with a header. None is scikit-learn's breast cancer table.
      target: The column to predict.
      kind: "classes" or "regression". By default, text or up to 20 whole numbers are classes.
      ignored_columns: Such as an id.
      string_columns: Those whose numbers are names, such as a postcode.
      missing_values: What the file has where a number or the target is missing.
      decimal: "." or ",".
      encoding: As Python names it.
    """

    def __init__(
        self,
        data_file: str | None = None,
        target: str | None = None,
        kind: str | None = None,
        ignored_columns: Sequence[str] = (),
        string_columns: Sequence[str] = (),
        missing_values: Sequence[str] = _MISSING,
        decimal: str = ".",
        encoding: str = "utf-8-sig",
    ) -> None:
        _require("data_file", isinstance(data_file, str | None), "a path in quotes")
        _require("kind", kind in (None, "classes", "regression"), "'classes' or 'regression'")
        _require("decimal", decimal in (".", ","), "'.' or ','")
        self._path, self._kind, self._decimal, self._encoding = data_file, kind, decimal, encoding
        self._target = "diagnosis" if data_file is None and target is None else str(target).strip()
        self._ignored, self._strings = _names(ignored_columns), _names(string_columns)
        self._missing = ["", *_names(missing_values)]

    @functools.cached_property
    def class_names(self) -> list[str] | None:
        """None for regression."""
        names = self._target_names(self._cells)
        distinct, is_numeric = sorted(set(names)), self._has_numbers(self._target)
        if self._kind == "regression":
            return None
        if is_numeric:
            distinct.sort(key=float)
            is_whole = all(float(name).is_integer() for name in distinct)
            if not self._kind and not (is_whole and len(distinct) <= _MAX_NUMBERED_CLASSES):
                return None
        if not 2 <= len(distinct) <= min(_MAX_CLASSES, len(names) / 2):
            raise controller.ConfigError(
                f"{self._target!r} has {len(distinct):,} different values in {len(names):,} rows, "
                "which cannot be classes. Check TARGET.",
                setting="Table.target",
            )
        _log.info("The classes of %r, in order: %s.", self._target, ", ".join(distinct[:50]))
        return distinct

    @functools.cached_property
    def features(self) -> dict[str, np.ndarray]:
        """Of every row, by column: numbers with NaN where they are missing, or text."""
        features = self._features_of(self._cells, str(self._path))
        if strings := [name for name, column in features.items() if column.dtype == object]:
            _log.info("These columns are categories, and not numbers: %s.", ", ".join(strings))
        return features

    @functools.cached_property
    def identifiers(self) -> list[str]:
        """The columns of text that only name people or rows."""
        texts = {name: each for name, each in self.features.items() if each.dtype == object}
        found = [name for name, each in texts.items() if columns.identifies_rows(name, each)]
        if found := [name for name in found if name not in self._strings]:
            _log.info(
                "These columns name people or rows, so the model learns nothing from them: %s. To "
                "take one for a category, list it in Table.string_columns.",
                ", ".join(found),
            )
        return found

    @functools.cached_property
    def _groups(self) -> np.ndarray:
        """A number for each row, which its copies share."""
        used = {name: each for name, each in self.features.items() if name not in self.identifiers}
        return columns.groups_of_copies(used or self.features)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self._labels_of(self._cells, str(self._path))

    def rows(self, split: str) -> np.ndarray:
        """Which are in the split as a run begins. Each class is shared out evenly."""
        _, firsts = np.unique(self._groups, return_index=True)
        order = np.random.RandomState(0).permutation(len(firsts))
        if self.class_names:
            order = order[np.argsort(self.labels[firsts][order], kind="stable")]
        turns = np.empty(len(order))
        turns[order] = np.arange(1, len(order) + 1) * _HELD_OUT_SHARE
        is_test, is_validation = (
            (turns + 0.01) % 1 < _HELD_OUT_SHARE,
            (turns + 0.51) % 1 < _HELD_OUT_SHARE,
        )
        chosen = ~(is_test | is_validation), is_validation, is_test
        return chosen[_SPLITS.index(split)][self._groups]

    def source(self, split: str) -> controller.data.Source:
        """`split` may also be the path of another file with these columns."""
        if split not in _SPLITS:
            return self._other_file(split)
        source = self._source(
            self.features, self.labels, self._cells.index, self._path or "the table"
        )
        test = controller.data.held_out(source, self.rows("test"), "test")
        rest = source.subset(~test)  # Or of two equal rows, one could be found for both splits.
        validation = controller.data.held_out(rest, self.rows("validation")[~test])
        if split == "test":
            return source.subset(test)
        if split == "validation":
            return rest.subset(validation)
        # Rows that are added later go to training, unless they are copies of held-out ones.
        groups = self._groups[~test]
        return rest.subset(~np.isin(groups, [*self._groups[test], *groups[validation]]))

    def _source(
        self, features: dict[str, np.ndarray], labels: np.ndarray | None, rows: pd.Index, path: str
    ) -> controller.data.Source:
        source = controller.data.from_arrays(features, labels, allow_nan=True)
        return dataclasses.replace(
            source, class_names=self.class_names, locate=lambda n: f"row {rows[n]} of {path}"
        )

    def _other_file(self, path: str) -> controller.data.Source:
        if "." not in path and "/" not in path:
            raise controller.ConfigError(
                f"A split is {', '.join(_SPLITS)} or the path of a CSV file, not {path!r}."
            )
        cells = csv_file.read_cells(path, self._encoding)
        _require_columns(list(self.features), cells, path)
        features, labels = self._features_of(cells, path), None
        if self._target in cells and not (is_blank := self._is_missing(cells[self._target])).all():
            if is_blank.any() or (
                self.class_names and set(self._target_names(cells)) - set(self.class_names)
            ):
                _log.warning("Some rows of %s have no known target, so none gets a loss.", path)
            else:
                labels = self._labels_of(cells, path)
        return self._source(features, labels, cells.index, path)

    @functools.cached_property
    def _cells(self) -> pd.DataFrame:
        path = self._path or "the bundled table"
        cells = _bundled() if self._path is None else csv_file.read_cells(path, self._encoding)
        if self._target not in cells:
            raise controller.ConfigError(
                f"TARGET must be the column to predict: one of {', '.join(map(repr, cells))}.",
                setting="Table.target",
            )
        _require_columns([*self._ignored, *self._strings], cells, path)
        if (left_out := cells.index[self._is_missing(cells[self._target])]).size:
            _log.warning(
                "Leaving out %d rows of %s that have no %r. The first is row %d.",
                *(left_out.size, path, self._target, left_out[0]),
            )
        cells = cells.drop(index=left_out, columns=self._ignored)
        if len(cells) < _FEWEST_ROWS or cells.shape[1] < 2:
            raise controller.ConfigError(
                f"{path} needs {_FEWEST_ROWS} rows with a target, and a column beside that."
            )
        return cells

    def _features_of(self, cells: pd.DataFrame, path: str) -> dict[str, np.ndarray]:
        return {
            name: self._numbers(cells[name], path)
            if self._has_numbers(name)
            else cells[name].to_numpy(object)
            for name in sorted(self._cells)
            if name != self._target
        }

    def _labels_of(self, cells: pd.DataFrame, path: str) -> np.ndarray:
        if self.class_names is None:
            return self._numbers(cells[self._target], path)
        return pd.Index(self.class_names).get_indexer(self._target_names(cells, path))

    def _target_names(self, cells: pd.DataFrame, path: str | None = None) -> list[str]:
        """1 and 1.0 are one class."""
        if not self._has_numbers(self._target):
            return list(cells[self._target])
        return [
            f"{each:.15g}" for each in self._numbers(cells[self._target], path or str(self._path))
        ]

    def _has_numbers(self, name: str) -> bool:
        cells = self._cells[name]
        return name not in self._strings and csv_file.holds_numbers(cells[~self._is_missing(cells)])

    def _numbers(self, cells: pd.Series, path: str) -> np.ndarray:
        return csv_file.as_numbers(cells, self._is_missing(cells), self._decimal, path)

    def _is_missing(self, cells: pd.Series) -> pd.Series:
        return cells.isin(self._missing)


def _bundled() -> pd.DataFrame:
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


def _require_columns(names: Sequence[str], cells: pd.DataFrame, path: str) -> None:
    if absent := [name for name in names if name not in cells]:
        raise controller.ConfigError(
            f"{path} has no column {absent[0]!r}. It has {', '.join(map(repr, cells))}."
        )
