"""What kind each column of the training table is, and any file's cells as those kinds."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

import controller
from tasks.tabular import numerals, parsing
from tasks.tabular.reading import Sheet

_log = logging.getLogger("epicycle")

_MAX_NUMBERED_CLASSES = 20
_MAX_CLASSES = 10_000
_FEWEST_ROWS = 10


class Schema:
    """The columns of a training table. The arguments are the settings of its `Table`.

    Attributes:
      sheet: The rows that have a target.
    """

    def __init__(
        self,
        sheet: Sheet,
        *,
        target: str,
        text_column: str | None,
        kind: str | None,
        strings: Sequence[str],
        numbers: Sequence[str],
        missing: Sequence[str],
        decimal: str | None,
    ) -> None:
        self._target = target
        self._text_column = text_column
        self._kind = kind
        self._strings = strings
        self._declared_numbers = [*numbers, target] if kind == "regression" else numbers
        self._missing = missing
        self._decimal = decimal
        self._has_numeric_target = self._holds_numbers(sheet.cells[target])
        self._has_signs_as_classes = bool((sheet.cells[target] == "+").any())
        self.sheet = self._with_targets(sheet)
        self._feature_names = sorted(self.sheet.cells.columns.drop(target))
        self._numeric = [n for n in self._feature_names if self._holds_numbers(self.sheet.cells[n])]
        if self._has_numeric_target:
            self._numeric.append(target)
        self._numbers = parsing.SheetNumbers(self.sheet, self._numeric, missing, decimal)

    @functools.cached_property
    def class_names(self) -> list[str] | None:
        """Returns the classes in the order of their ids, or None for regression."""
        if self._kind == "regression":
            return None
        distinct = sorted(set(self._targets))
        if self._has_numeric_target:
            distinct.sort(key=float)
            is_whole = all(float(name).is_integer() for name in distinct)
            looks_like_classes = is_whole and len(distinct) <= _MAX_NUMBERED_CLASSES
            if not self._kind and not looks_like_classes:
                return None
        if not 2 <= len(distinct) <= min(_MAX_CLASSES, len(self._targets) / 2):
            raise controller.ConfigError(
                f"{self._target!r} has {len(distinct):,} different values in "
                f"{len(self._targets):,} rows, which cannot be classes. Check TARGET and "
                "Table.kind.",
                setting="Table.target",
            )
        _log.info("The classes of %r, in order: %s.", self._target, ", ".join(distinct[:50]))
        return distinct

    def features(self) -> dict[str, np.ndarray]:
        """Returns each column but the target: as text, or as numbers with NaN for missing ones."""
        features = {}
        for name in self._feature_names:
            if name in self._numeric:
                features[name] = self._numbers.read(name)
            elif name == self._text_column:
                features[name] = self.sheet.cells[name].to_numpy(object)
            else:
                features[name] = self._categories[name].to_numpy(object)
        return features

    def labels(self) -> np.ndarray:
        """Returns each row's class id, or its number for regression."""
        if self.class_names is None:
            return self._numbers.read(self._target)
        return pd.Index(self.class_names).get_indexer(self._targets)

    def parse_another(self, sheet: Sheet) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Returns another file's features, and its labels if every row has a known target."""
        numbers = parsing.SheetNumbers(
            sheet, self._numeric, self._missing, self._decimal, training=self._numbers
        )
        features = {}
        for name in self._feature_names:
            if name in self._numeric:
                features[name] = numbers.read(name)
            elif name == self._text_column:
                features[name] = sheet.cells[name].to_numpy(object)
            else:
                known = self._categories[name].unique()
                features[name] = parsing.spelt_as(known, sheet.cells[name]).to_numpy(object)
        if self._target not in sheet.cells or self._lacks_target(sheet).all():
            return features, None
        labels = None if self._lacks_target(sheet).any() else self._known_labels(sheet, numbers)
        if labels is None:
            _log.warning("Some rows of %s have no known target, so none gets a loss.", sheet.path)
        return features, labels

    def _known_labels(self, sheet: Sheet, numbers: parsing.SheetNumbers) -> np.ndarray | None:
        """Returns another file's labels, or None if one is a class that training does not have."""
        if self.class_names is None:
            return numbers.read(self._target)
        if self._has_numeric_target:
            names = _as_class_names(numbers.read(self._target))
        else:
            names = list(parsing.spelt_as(self.class_names, sheet.cells[self._target]))
        labels = pd.Index(self.class_names).get_indexer(names)
        return None if (labels < 0).any() else labels

    @functools.cached_property
    def _categories(self) -> dict[str, pd.Series]:
        names = [name for name in self._feature_names if name not in self._numeric]
        return {name: parsing.in_one_form(self.sheet.cells[name]) for name in names}

    @functools.cached_property
    def _targets(self) -> list[str]:
        """Returns each row's target as the name of a class."""
        if self._has_numeric_target:
            return _as_class_names(self._numbers.read(self._target))
        cells = self.sheet.cells[self._target]
        if self._target in self._strings:
            return list(cells)
        if (is_none := cells == "None").any():
            raise controller.ConfigError(
                f"Row {is_none.idxmax()} of {self.sheet.path} has 'None' in {self._target!r}. If "
                "that means a missing target, add it to Table.missing_values. If it is a class, "
                "list the column in Table.string_columns.",
                setting="Table.missing_values",
            )
        return list(parsing.in_one_case(cells, self.sheet.path))

    def _holds_numbers(self, cells: pd.Series) -> bool:
        if cells.name == self._text_column:
            return False
        if cells.name in self._declared_numbers:
            return True
        if cells.name in self._strings:
            return False
        present = cells[~cells.isin(self._missing)]
        return numerals.holds_numbers(present) and not numerals.holds_codes(present)

    def _lacks_target(self, sheet: Sheet) -> pd.Series:
        cells = sheet.cells[self._target]
        is_missing = cells.isin(self._missing)
        if self._has_numeric_target:
            return is_missing | numerals.means_no_number(cells)
        if self._has_signs_as_classes:
            is_missing &= cells != "-"
        return is_missing | cells.isin(numerals.NO_VALUE)

    def _with_targets(self, sheet: Sheet) -> Sheet:
        """Returns the rows that have a target, and refuses a table that is too small."""
        left_out = sheet.cells.index[self._lacks_target(sheet)]
        if left_out.size:
            _log.warning(
                "Leaving out %d rows of %s that have no %r. The first is row %d.",
                left_out.size,
                sheet.path,
                self._target,
                left_out[0],
            )
        cells = sheet.cells.drop(index=left_out)
        if len(cells) < _FEWEST_ROWS or cells.shape[1] < 2:
            raise controller.ConfigError(
                f"{sheet.path} needs {_FEWEST_ROWS} rows with a target, and a column beside that."
            )
        return dataclasses.replace(sheet, cells=cells)


def _as_class_names(numbers: np.ndarray) -> list[str]:
    """Returns numbers as the names of classes. 1 and 1.0 are one class."""
    return [f"{number:.15g}" for number in numbers]
