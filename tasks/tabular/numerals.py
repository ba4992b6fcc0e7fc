"""Tells whether a column of text holds numbers, and reads them as a spreadsheet shows them."""

import re
from typing import NoReturn

import numpy as np
import pandas as pd

import controller

# What databases, pandas and spreadsheets write where there is no value, even among text.
NO_VALUE = ("\\N", "<NA>", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
# What programs write for a missing number. Among text, a word such as None may be a real value.
_NO_NUMBER = (
    *("", "none", "null", "nil", "nan", "na", "n/a", "n.a.", "#n/a", "missing"),
    *("?", ".", "..", "-", "--", "\u2013", "\u2014"),
    *map(str.lower, NO_VALUE),
)
_SPACES = " \u00a0\u2009\u202f"
_MINUSES = "\u2212\u2013"
_CURRENCIES = "$€£¥₹"
_GROUP_MARKS = f"'\u2019{_SPACES}"
# A number as a spreadsheet may show it: 1,234.5 or 12 % or ($3).
_LOOKS_LIKE_A_NUMBER = (
    f"[-+({_MINUSES}{_CURRENCIES}{_SPACES}]*[.,]?[0-9][0-9.,{_GROUP_MARKS}]*"
    f"([eE][-+]?[0-9]+)?[-%{_CURRENCIES}){_SPACES}]*"
)
_DIGIT_GROUPS = r"\+?[0-9]+([. ][0-9]+){2,}"
_UNIT = f"[{_SPACES}]*([%{_CURRENCIES}])[{_SPACES}]*"
_OTHER_MARK = {".": ",", ",": "."}


def could_be_number(cell: str) -> bool:
    """Returns whether a cell looks like a number, or like a missing one."""
    return cell.lower() in _NO_NUMBER or bool(re.fullmatch(_LOOKS_LIKE_A_NUMBER, cell))


def means_no_number(cells: pd.Series) -> pd.Series:
    """Returns which cells say that a number is missing."""
    return cells.str.lower().isin(_NO_NUMBER)


def holds_numbers(present: pd.Series) -> bool:
    """Returns whether most of these cells are meant as numbers, even if they cannot be read so."""
    is_number = present.str.fullmatch(_LOOKS_LIKE_A_NUMBER) & ~_are_labels(present)
    is_number |= (
        pd.to_numeric(present[~is_number], errors="coerce")
        .notna()
        .reindex(present.index, fill_value=False)
    )
    is_sparse = is_number.any() and (is_number | means_no_number(present)).all()
    return bool(is_number.mean() > 0.5 or is_sparse)


def holds_codes(present: pd.Series) -> bool:
    """Returns whether a column has leading zeros and no fractions, as postcodes and ids do."""
    has_leading_zeros = present.str.fullmatch("0[0-9]+").any()
    return bool(has_leading_zeros and not present.str.fullmatch("[-+]?[0-9]*[.,][0-9]+").any())


class Numerals:
    """A column of numbers as they are written, before its decimal mark is known.

    Attributes:
      has_commas: Whether any number has a comma.
      marks: The decimal marks with which the most cells can be read. It is both if none tells.
      units: The percent and currency signs of the cells, with "" for a cell that has none.
    """

    def __init__(self, cells: pd.Series, is_missing: pd.Series, path: str) -> None:
        self._index = cells.index
        self._cells = cells[~is_missing]
        self._path = path
        self.has_commas = bool(self._cells.str.contains(",", regex=False).any())
        has_unit = self._cells.str.contains(f"[%{_CURRENCIES}]")
        bare = self._cells.str.replace(_UNIT, "", regex=True) if has_unit.any() else self._cells
        self._readings = _readings(bare)
        counts = {mark: numbers.count() for mark, numbers in self._readings.items()}
        self.marks = {mark for mark, count in counts.items() if count == max(counts.values())}
        self._units = self._cells[has_unit].str.extract(_UNIT)[0]
        self._units = self._units.reindex(self._cells.index, fill_value="")
        is_zero = self._readings["."] == 0  # That is the same in every unit.
        self._units = self._units[has_unit | ~is_zero]
        self.units = set(self._units)

    def read(self, decimal: str | None) -> np.ndarray:
        """Returns the numbers, with NaN where one is missing, and refuses any other text.

        Args:
          decimal: The decimal mark. With None, a number that depends on it is refused.
        """
        numbers = self._readings[decimal or "."]
        fits_float32 = numbers.abs() < np.finfo(np.float32).max  # NaN does not.
        if not fits_float32.all():
            self._refuse(
                fits_float32.idxmin(),
                "a column of numbers. Write a plain number there, or check Table.decimal, or list "
                "the value in Table.missing_values, or the column in Table.string_columns or "
                "Table.ignored_columns",
            )
        if decimal is None and (differs := numbers != self._readings[","]).any():
            row = differs.idxmax()
            self._refuse(
                row,
                f"which is {numbers[row]:.15g} with Table.decimal = '.' and "
                f"{self._readings[','][row]:.15g} with Table.decimal = ','. Set one of them",
            )
        self._require_one_unit()
        return numbers.reindex(self._index).to_numpy()

    def require_units_of(self, other: "Numerals") -> None:
        """Refuses units that the training table's column does not have: 5% may be 5 or 0.05."""
        if self.units and other.units and not _are_alike(self.units | other.units):
            self._refuse(
                self._units.index[0],
                f"but {other._path} has {other._cells[other._units.index[0]]!r} there. Write the "
                "column in the same unit in both files",
            )

    def _require_one_unit(self) -> None:
        if not _are_alike(self.units):
            firsts = self._units.drop_duplicates().index
            self._refuse(
                firsts[-1],
                f"but row {firsts[-2]} has {self._cells[firsts[-2]]!r}. Write the whole column in "
                "one unit, or list it in Table.string_columns or Table.ignored_columns",
            )

    def _refuse(self, row: int, reason: str) -> NoReturn:
        raise controller.ConfigError(
            f"Row {row} of {self._path} has {self._cells[row]!r} in {self._cells.name!r}, {reason}."
        )


def _are_labels(cells: pd.Series) -> pd.Series:
    """Returns which cells group digits as no number does, like a date, a version or an address."""
    grouped = cells[cells.str.fullmatch(_DIGIT_GROUPS)]
    is_label = _with_mark(grouped, ".").isna() & _with_mark(grouped, ",").isna()
    return is_label.reindex(cells.index, fill_value=False)


def _are_alike(units: set[str]) -> bool:
    """Returns whether numbers in these units can be compared. A currency's sign may be left out."""
    return len(units if "%" in units else units - {""}) <= 1


def _readings(cells: pd.Series) -> dict[str, pd.Series]:
    """Returns the numbers under each decimal mark, with NaN for a cell that it cannot read."""
    if cells.str.contains(f"[{_MINUSES}(]|-$").any():
        cells = cells.str.replace(f"[{_MINUSES}]", "-", regex=True)
        cells = cells.str.replace(r"^\((.+)\)$", r"-\1", regex=True)  # As accountants write them.
        cells = cells.str.replace(r"^(.+)-$", r"-\1", regex=True)
    return {mark: _with_mark(cells, mark) for mark in _OTHER_MARK}


def _with_mark(cells: pd.Series, decimal: str) -> pd.Series:
    marks = f"[{_OTHER_MARK[decimal]}{_GROUP_MARKS}]"
    thousands = f"[1-9][0-9]{{0,2}}({marks}[0-9]{{3}})+"
    lakhs = f"[1-9][0-9]?({marks}[0-9]{{2}})+{marks}[0-9]{{3}}"
    is_grouped = cells.str.fullmatch(f"[-+]?({thousands}|{lakhs})([{decimal}][0-9]*)?")
    if is_grouped.any():
        cells = cells.mask(is_grouped, cells.str.replace(marks, "", regex=True))
    is_readable = ~cells.str.contains(marks)
    plain = cells[is_readable].str.replace(decimal, ".", regex=False)
    return pd.to_numeric(plain, errors="coerce").astype(float).reindex(cells.index)
