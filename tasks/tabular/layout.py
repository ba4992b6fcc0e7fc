"""Finds the table among the rows of a file: its header, and the rows that hold its data."""

import logging
from collections.abc import Sequence

import pandas as pd

import controller
from tasks.tabular import numerals

_log = logging.getLogger("epicycle")

_SAMPLE_ROWS = 200  # The header is among these, and they show what a row of data looks like.
_TOTAL = r"(?i)(grand )?(totals?|sum|summe|gesamt|totale|totaal):?"
_FEWEST_ROW_NAMES = 3


class Grid:
    """The rows of a file that are not empty, as text without outer spaces.

    A row goes by its number in a spreadsheet, which counts the empty ones too.
    """

    def __init__(self, rows: list[list[str]], path: str) -> None:
        index = pd.RangeIndex(1, len(rows) + 1)
        cells = pd.DataFrame(rows, index=index, dtype=str).fillna("")
        cells = cells.apply(lambda column: column.str.strip())
        self._cells = cells[(cells != "").any(axis="columns")]
        self._lengths = pd.Series(map(len, rows), index=index)
        self._path = path
        if self._cells.empty:
            raise controller.ConfigError(f"{path} is empty, so it holds no table.")

    def rows_naming(self, column: str) -> pd.Index:
        """Returns those of the first rows that have this name, or else have it in another case."""
        sample = self._cells.head(_SAMPLE_ROWS)
        is_wide = (sample != "").sum(axis="columns") >= min(2, self.width())  # Unlike a title.
        is_exact = is_wide & (sample == column).any(axis="columns")
        if is_exact.any():
            return sample.index[is_exact]
        return sample.index[is_wide & (sample.map(str.lower) == column.lower()).any(axis="columns")]

    def is_headed_only_by(self, column: str) -> bool:
        """Returns whether the first row is this name alone, and is no title above a header."""
        first = self._cells.index[0]
        is_alone = self._lengths[first] == 1 and self._cells.loc[first, 0].lower() == column.lower()
        return bool(is_alone and (self.rows_naming(column) == first).all())

    def width(self) -> int:
        """Returns how many cells most rows have."""
        return int(self._lengths[self._cells.index].mode().max())

    def find_header(self, column: str) -> int:
        """Returns the row that names `column`. If none does, the first that is no title."""
        sample = self._cells.head(_SAMPLE_ROWS)
        filled = (sample != "").sum(axis="columns")
        naming = self.rows_naming(column)
        if naming.empty:
            return filled.index[filled >= filled.median()][0]
        # A note above the header may name the column too. It is shorter, or is a comment. Rows
        # below the header may also have the name, as a class y does in a column y.
        first, *later = sample.loc[naming].drop_duplicates().index
        if len(later) != 1 or self._looks_like_data(later[0]):
            return first
        is_comment = sample.loc[first, 0].startswith("# ")
        return later[0] if is_comment or filled[first] < filled[later[0]] else first

    def require_header(self, header: int) -> None:
        """Refuses a header that could be data, or that has data above it."""
        for row in self._cells.loc[:header].index:
            if self._looks_like_data(row):
                shown = ", ".join(map(repr, self._cells.loc[row].head(6)))
                raise controller.ConfigError(
                    f"{self._path} seems to have no header above row {row}, which looks like "
                    f"data: {shown}. If it has none, name its columns in Table.column_names. If "
                    f"row {header} is the header, set Table.header_row = {header}.",
                    setting="Table.column_names",
                )

    def require_no_data_above(self, header: int) -> None:
        """Refuses a header that has data above it, as when a file was sorted with its header."""
        for row in self._cells.loc[: header - 1].index:
            if self._looks_like_data(row):
                raise controller.ConfigError(
                    f"Row {row} of {self._path} looks like data, but the header is below it, in "
                    f"row {header}. Move the header to the top."
                )

    def below(self, header: int, names: Sequence[str] = ()) -> pd.DataFrame:
        """Returns the data below a row, in the columns that `names` or else that row names.

        Args:
          header: The row, or 0 if the data begins at the top.
        """
        if header and header not in self._cells.index:
            raise controller.ConfigError(
                f"Row {header} of {self._path} is empty, so it cannot be Table.header_row.",
                setting="Table.header_row",
            )
        body = self._without_notes(header)
        if body.empty:
            raise controller.ConfigError(f"{self._path} has no rows below a header.")
        if not names:
            names = list(self._cells.loc[header].head(self._lengths[header]))
            names = [""] * self._has_row_names(body, len(names)) + names
        elif len(names) > self.width():
            raise controller.ConfigError(
                f"Table.column_names has {len(names)} names, but the rows of {self._path} have "
                f"{self.width()} cells.",
                setting="Table.column_names",
            )
        else:  # The file may have the names as its header after all.
            body = body[(body.iloc[:, : len(names)] != list(names)).any(axis="columns")]
        self._require_no_long_row(body, len(names))
        return named(body.iloc[:, : len(names)], names, self._path)

    def _looks_like_data(self, row: int) -> bool:
        """Returns whether a row's cells are like those below them, as a header's are not."""
        cells = self._cells.loc[row]
        below = self._cells.loc[row + 1 :].head(_SAMPLE_ROWS)
        below = below[(below != cells).any(axis="columns")]
        filled = cells[cells != ""]
        if below.empty or 2 * len(filled) <= (below != "").any().sum():
            return False
        whole = filled[[cell.isdecimal() for cell in filled]]
        if len(whole) > 2 and list(whole) == [str(n) for n in range(len(whole))]:
            filled = filled.drop(whole.index)  # pandas numbers the columns that have no names.
        fitting = surprising = 0
        recurs = False
        for place, cell in filled.items():
            others = below[place][below[place] != ""]
            is_among_others = (others == cell).any()
            recurs |= is_among_others
            if numerals.holds_numbers(others):
                if not numerals.could_be_number(cell):
                    return False
                fitting += 1
            elif is_among_others:
                fitting += 1
            elif others.duplicated(keep=False).mean() > 0.9:
                surprising += 1  # The column has few values, and this is none of them.
        return fitting > surprising and (recurs or not surprising)

    def _without_notes(self, header: int) -> pd.DataFrame:
        """Returns the rows below the header, but for notes, its repeats and a row of totals."""
        top = self._cells.loc[:header]
        body = self._cells.loc[header + 1 :]
        first_cells = body[0].str.removeprefix("\ufeff")  # Each of several joined files has one.
        is_lone = (self._lengths[body.index] == 1) & (self.width() > 1)
        is_at_end = is_lone[::-1].cummin()[::-1]
        is_padded = (body.iloc[:, 1:] == "").all(axis="columns") & (self.width() > 2)
        is_note = is_at_end | (is_lone & first_cells.str.startswith("#"))
        is_note |= is_padded & first_cells.str.startswith("# ")
        for _, row in top.iterrows():
            is_note |= (first_cells == row[0]) & (body.iloc[:, 1:] == row[1:]).all(axis="columns")
        notes = [*top.index[:-1], *body.index[is_note]]
        body = body[~is_note]
        if _ends_in_totals(body):
            notes.append(body.index[-1])
            body = body.iloc[:-1]
        if notes:
            _log.info(
                "These rows of %s are titles, notes, repeated headers or totals, and so no "
                "data: %s%s.",
                self._path,
                ", ".join(map(str, notes[:20])),
                " and more" if len(notes) > 20 else "",
            )
        return body

    def _has_row_names(self, body: pd.DataFrame, width: int) -> bool:
        """Returns whether each row begins with a name that the header leaves out, as R writes."""
        has_one_more = (self._lengths[body.index] == width + 1).all()
        if not has_one_more or len(body) < _FEWEST_ROW_NAMES:
            return False
        return bool(body[0].is_unique and (body[width] != "").any())

    def _require_no_long_row(self, body: pd.DataFrame, width: int) -> None:
        long_rows = body.index[(body.iloc[:, width:] != "").any(axis="columns")]
        if long_rows.size:
            raise controller.ConfigError(
                f"Row {long_rows[0]} of {self._path} has {self._lengths[long_rows[0]]} cells, but "
                f"only {width} columns have names. Put quotes around a cell that holds the "
                "separator, or check Table.separator, Table.header_row and Table.column_names."
            )


def named(cells: pd.DataFrame, names: Sequence[str], path: str) -> pd.DataFrame:
    """Returns the columns that have a name. The index that pandas writes has none, for example."""
    header = pd.Index(names, dtype=str)
    is_named = header != ""
    repeated = header[is_named & header.duplicated()]
    if repeated.size:
        raise controller.ConfigError(f"{path} has two columns named {repeated[0]!r}.")
    return cells.loc[:, is_named].set_axis(list(header[is_named]), axis="columns")


def _ends_in_totals(body: pd.DataFrame) -> bool:
    """Returns whether the last row has only numbers after a word like Total, as no other has."""
    if len(body) < 2:
        return False
    last = body.iloc[-1]
    words = last[[not numerals.could_be_number(cell) for cell in last]]
    if len(words) != 1 or not words.str.fullmatch(_TOTAL).all():
        return False
    return (body[words.index[0]] == words.iloc[0]).sum() == 1
