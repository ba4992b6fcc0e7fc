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

_MAX_NUMBERED_CLASSES = 20
_MAX_CLASSES = 10_000
_FEWEST_ROWS = 10
_HELD_OUT_SHARE = 0.15  # For validation, and as much for the test.
_SPLITS = ("train", "validation", "test")
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?", "-")


@gin.configurable
class Table:
    """The data of a TabularTask. Nothing is read until it is needed.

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
        self._path = data_file
        self._kind = kind
        self._decimal = decimal
        self._encoding = encoding
        self._target = "diagnosis" if data_file is None and target is None else str(target).strip()
        self._ignored = _names(ignored_columns)
        self._strings = _names(string_columns)
        self._missing = ["", *_names(missing_values)]

    @functools.cached_property
    def class_names(self) -> list[str] | None:
        """Returns the classes in the order of their ids, or None for regression."""
        names = self._target_names(self._cells)
        distinct = sorted(set(names))
        if self._kind == "regression":
            return None
        if self._has_numbers(self._target):
            distinct.sort(key=float)
            is_whole = all(float(name).is_integer() for name in distinct)
            looks_like_classes = is_whole and len(distinct) <= _MAX_NUMBERED_CLASSES
            if not self._kind and not looks_like_classes:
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
        """Returns each column but the target: as text, or as numbers with NaN for missing ones."""
        features = self._features_of(self._cells, str(self._path))
        if strings := [name for name, column in features.items() if column.dtype == object]:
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
        used = {
            name: column for name, column in self.features.items() if name not in self.identifiers
        }
        return columns.groups_of_copies(used or self.features)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Returns each row's class id, or its number for regression."""
        return self._labels_of(self._cells, str(self._path))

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

    def source(self, split: str) -> controller.data.Source:
        """Returns a split's rows. `split` may also be the path of a file with the same columns."""
        if split not in _SPLITS:
            return self._other_file(split)
        source = self._source(
            self.features, self.labels, rows=self._cells.index, path=self._path or "the table"
        )
        test = controller.data.held_out(source, self.rows("test"), "test")
        # Validation is found among the rest, or one of two equal rows could go to both splits.
        rest = source.subset(~test)
        validation = controller.data.held_out(rest, self.rows("validation")[~test])
        if split == "test":
            return source.subset(test)
        if split == "validation":
            return rest.subset(validation)
        # Rows that are added later go to training, unless they are copies of held-out ones.
        groups = self._groups[~test]
        held_out_groups = [*self._groups[test], *groups[validation]]
        return rest.subset(~np.isin(groups, held_out_groups))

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
        features = self._features_of(cells, path)
        labels = self._labels_if_all_known(cells, path)
        return self._source(features, labels, rows=cells.index, path=path)

    def _labels_if_all_known(self, cells: pd.DataFrame, path: str) -> np.ndarray | None:
        """Returns another file's labels, or None unless every row has a known target."""
        if self._target not in cells:
            return None
        is_blank = self._is_missing(cells[self._target])
        if is_blank.all():
            return None
        if is_blank.any() or self._has_unknown_classes(cells):
            _log.warning("Some rows of %s have no known target, so none gets a loss.", path)
            return None
        return self._labels_of(cells, path)

    def _has_unknown_classes(self, cells: pd.DataFrame) -> bool:
        if not self.class_names:
            return False
        return not set(self._target_names(cells)) <= set(self.class_names)

    @functools.cached_property
    def _cells(self) -> pd.DataFrame:
        """Returns the rows that have a target, as text, without the ignored columns."""
        path = self._path or "the bundled table"
        cells = _bundled() if self._path is None else csv_file.read_cells(path, self._encoding)
        if self._target not in cells:
            raise controller.ConfigError(
                f"TARGET must be the column to predict: one of {', '.join(map(repr, cells))}.",
                setting="Table.target",
            )
        _require_columns([*self._ignored, *self._strings], cells, path)
        left_out = cells.index[self._is_missing(cells[self._target])]
        if left_out.size:
            _log.warning(
                "Leaving out %d rows of %s that have no %r. The first is row %d.",
                left_out.size,
                path,
                self._target,
                left_out[0],
            )
        cells = cells.drop(index=left_out, columns=self._ignored)
        if len(cells) < _FEWEST_ROWS or cells.shape[1] < 2:
            raise controller.ConfigError(
                f"{path} needs {_FEWEST_ROWS} rows with a target, and a column beside that."
            )
        return cells

    def _features_of(self, cells: pd.DataFrame, path: str) -> dict[str, np.ndarray]:
        """Converts each feature of `cells` to the type that it has in this table."""
        features = {}
        for name in sorted(self._cells):
            if name == self._target:
                continue
            if self._has_numbers(name):
                features[name] = self._numbers(cells[name], path)
            else:
                features[name] = cells[name].to_numpy(object)
        return features

    def _labels_of(self, cells: pd.DataFrame, path: str) -> np.ndarray:
        if self.class_names is None:
            return self._numbers(cells[self._target], path)
        return pd.Index(self.class_names).get_indexer(self._target_names(cells, path))

    def _target_names(self, cells: pd.DataFrame, path: str | None = None) -> list[str]:
        """Returns each row's target as the name of a class. 1 and 1.0 are one class."""
        if not self._has_numbers(self._target):
            return list(cells[self._target])
        numbers = self._numbers(cells[self._target], path or str(self._path))
        return [f"{number:.15g}" for number in numbers]

    def _has_numbers(self, name: str) -> bool:
        cells = self._cells[name]
        return name not in self._strings and csv_file.holds_numbers(cells[~self._is_missing(cells)])

    def _numbers(self, cells: pd.Series, path: str) -> np.ndarray:
        return csv_file.as_numbers(cells, self._is_missing(cells), self._decimal, path)

    def _is_missing(self, cells: pd.Series) -> pd.Series:
        return cells.isin(self._missing)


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


def _require_columns(names: Sequence[str], cells: pd.DataFrame, path: str) -> None:
    if absent := [name for name in names if name not in cells]:
        raise controller.ConfigError(
            f"{path} has no column {absent[0]!r}. It has {', '.join(map(repr, cells))}."
        )
