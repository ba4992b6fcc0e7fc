"""Turns the cells of a file into numbers and categories, of the kinds that training has."""

import collections
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

import controller
from tasks.tabular import numerals
from tasks.tabular.reading import Sheet


class SheetNumbers:
    """The columns of numbers in one file, which show each other what the decimal mark is.

    Args:
      names: The columns that hold numbers. The file need not have them all.
      missing: What a cell has where there is no number.
      decimal: The decimal mark, if the user has set it.
      training: The same of the training table, if this is another file.
    """

    def __init__(
        self,
        sheet: Sheet,
        names: Sequence[str],
        missing: Sequence[str],
        decimal: str | None,
        training: "SheetNumbers | None" = None,
    ) -> None:
        self._sheet = sheet
        self._decimal = decimal
        self._training = training
        self._columns = {}
        for name, cells in sheet.cells.filter(items=names).items():
            is_missing = cells.isin(missing) | numerals.means_no_number(cells)
            self._columns[name] = numerals.Numerals(cells, is_missing, sheet.path)
        written = [column for name, column in self._columns.items() if name not in sheet.typed]
        self._marks: set[str] = {m for each in written if len(each.marks) == 1 for m in each.marks}
        if not self._marks and training and training._sheet.separator == sheet.separator:
            self._marks = training._marks

    def read(self, name: str) -> np.ndarray:
        """Returns a column as numbers, with NaN where one is missing."""
        column = self._columns[name]
        numbers = column.read(self._decimal_mark(name))
        if self._training:
            column.require_units_of(self._training._columns[name])
        return numbers

    def _decimal_mark(self, name: str) -> str | None:
        """Returns a column's decimal mark, or None if nothing shows it."""
        column = self._columns[name]
        if name in self._sheet.typed:
            return "."
        if self._decimal:
            return self._decimal
        for marks in (column.marks, self._marks):
            if len(marks) == 1:
                return min(marks)
        # Where commas are decimal marks, spreadsheets part the columns with semicolons.
        separator = self._sheet.separator
        is_usual = separator == "," or (separator != ";" and not column.has_commas)
        return "." if is_usual and not self._marks else None


def in_one_case(targets: pd.Series, path: str) -> pd.Series:
    """Returns the targets, each in the commonest of the letter cases that it is written in."""
    counts = targets.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    commonest: dict[str, str] = {}
    spellings = {name: commonest.setdefault(_folded(name), name) for name in counts.index}
    letters = [name for name, usual in spellings.items() if name != usual and len(name) == 1]
    # Y and y are one answer, but A and a may be two letters.
    if letters and len(commonest) > 2:
        raise controller.ConfigError(
            f"{targets.name!r} of {path} has both {letters[0]!r} and {spellings[letters[0]]!r}. If "
            "they are two classes, list the column in Table.string_columns. If they are one, "
            "write them alike.",
            setting="Table.string_columns",
        )
    return _replaced(targets, spellings)


def in_one_form(cells: pd.Series) -> pd.Series:
    """Returns categories in their plain form, where the column has that beside a lookalike."""
    values = set(cells.unique())
    plain = {value: _as_it_looks(value) for value in values}
    return _replaced(cells, {v: plain[v] if plain[v] in values else v for v in values})


def spelt_as(known: Iterable[str], cells: pd.Series) -> pd.Series:
    """Returns another file's cells, spelt as the training table spells the same values.

    A spreadsheet that saves a file again turns true into TRUE, and the postcode 01234 into 1234.
    """
    alike = collections.defaultdict(list)
    for value in known:
        alike[_without_zeros(_folded(value))].append(value)
    spellings = {}
    for value in cells.unique():
        matches = alike[_without_zeros(_folded(value))]
        spellings[value] = matches[0] if len(matches) == 1 else value
    return _replaced(cells, spellings)


def _replaced(cells: pd.Series, spellings: Mapping[str, str]) -> pd.Series:
    return cells.map(spellings).astype(str)


def _as_it_looks(text: str) -> str:
    """Returns text with one form of each accent, and with plain spaces for unbreakable ones."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").replace("\u202f", " ")


def _folded(text: str) -> str:
    return _as_it_looks(text).casefold()


def _without_zeros(text: str) -> str:
    """Returns a whole number without the zeros before it, or after its decimal point."""
    digits = text.removesuffix(".0")
    return digits.lstrip("0") or "0" if digits.isdecimal() else text
