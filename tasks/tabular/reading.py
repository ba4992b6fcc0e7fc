"""Reads a table's file, CSV or Parquet and perhaps gzipped, into named columns of text."""

import dataclasses
import gzip
import os
import zlib
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

import controller
from tasks.tabular import csv_file, layout

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"  # The last byte begins a page. Without it, this could be a column's name.
_NO_SEPARATOR = "\x1f"  # No text has this control character, so each line is one cell.
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a file.

    Attributes:
      cells: Text without outer spaces. The index is the row as a spreadsheet numbers it.
      separator: What parts the columns, or None if the file is not text.
      typed: The columns that the file holds as numbers, so that their decimal mark is a point.
    """

    cells: pd.DataFrame
    path: str
    separator: str | None = None
    typed: frozenset[str] = frozenset()

    def with_names(self, wanted: Sequence[str]) -> "Sheet":
        """Returns the sheet with these names for columns that have them in another letter case."""
        others = [name for name in self.cells if name not in wanted]
        renamed = {}
        for name in wanted:
            matches = [other for other in others if other.lower() == name.lower()]
            if name not in self.cells and len(matches) == 1:
                renamed[matches[0]] = name
        typed = frozenset(renamed.get(name, name) for name in self.typed)
        return dataclasses.replace(self, cells=self.cells.rename(columns=renamed), typed=typed)

    def require_columns(self, names: Sequence[str]) -> None:
        """Refuses a file that lacks one of these columns."""
        if absent := [name for name in names if name not in self.cells]:
            present = ", ".join(map(repr, self.cells))
            raise controller.ConfigError(
                f"{self.path} has no column {absent[0]!r}. It has {present}."
            )


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Reads files with the settings of a `Table`, which describes them."""

    encoding: str
    separator: str | None
    quote: str | None
    header_row: int | None
    column_names: Sequence[str]
    ignored_columns: Sequence[str]

    def read(self, path: str, target: str) -> Sheet:
        """Returns the training table, whose header is the row that names the target."""
        content = _content(path)
        if content.startswith(_PARQUET):
            return self._parquet(content, path, needed=None).with_names([target])
        grid, separator = self._grid(content, target, path)
        header = self.header_row or 0
        if not header and not self.column_names:
            header = grid.find_header(target)
            grid.require_header(header)
        return Sheet(grid.below(header, self.column_names), path, separator).with_names([target])

    def read_another(
        self, path: str, features: Sequence[str], target: str, *, is_free_text: bool = False
    ) -> Sheet:
        """Returns a file of more rows. It needs no header if the columns' names are a setting.

        Args:
          is_free_text: Whether the only feature is a text, which may hold any separator.
        """
        content = _content(path)
        needed = [*features, target]
        if content.startswith(_PARQUET):
            return self._parquet(content, path, needed).with_names(needed)
        grid, separator = self._grid(content, features[0], path)
        if is_free_text and grid.is_headed_only_by(features[0]):
            undivided = dataclasses.replace(self, separator=_NO_SEPARATOR)
            grid, separator = undivided._grid(content, features[0], path)
        if grid.rows_naming(features[0]).size or not self.column_names:
            header = grid.find_header(features[0])
            if header != self.header_row:
                grid.require_no_data_above(header)
            return Sheet(grid.below(header), path, separator).with_names(needed)
        names = self.column_names
        if grid.width() < len(names):
            names = [name for name in names if name != target]
        return Sheet(grid.below(self.header_row or 0, names), path, separator)

    def _grid(self, content: bytes, column: str, path: str) -> tuple[layout.Grid, str]:
        """Returns the rows of a CSV file whose header names `column`, and their separator."""
        text = self._decoded(content, path)
        dialect = csv_file.find_dialect(text, column, path, separator=self.separator)
        if self.quote is not None:
            dialect = dataclasses.replace(dialect, quote=self.quote)
        rows = csv_file.split(text, dialect)
        if self.quote is None:
            csv_file.require_no_swallowed_rows(rows, dialect, path)
        return layout.Grid(rows, path), dialect.separator

    def _decoded(self, content: bytes, path: str) -> str:
        advice = "Save it as UTF-8, or set Table.encoding, such as to 'cp1252' or 'utf-16'."
        try:
            text = content.decode(self.encoding)
        except (UnicodeError, LookupError) as error:
            raise controller.ConfigError(
                f"Cannot read {path} as {self.encoding}: {error}. {advice}",
                setting="Table.encoding",
            ) from error
        if "\0" in text[:2]:
            raise controller.ConfigError(
                f"{path} begins with a zero byte, as UTF-16 does and {self.encoding} does not. "
                f"{advice}",
                setting="Table.encoding",
            )
        # Old programs pad cells with zero bytes, and end a file with Ctrl-Z.
        return text.lstrip("\ufeff").replace("\0", "").removesuffix("\x1a")

    def _parquet(self, content: bytes, path: str, needed: Sequence[str] | None) -> Sheet:
        """Returns the cells that pandas would write to a CSV file. The first row is number 1."""
        try:
            table = parquet.ParquetFile(pa.BufferReader(content)).read()
        except (pa.ArrowException, OSError) as error:
            raise controller.ConfigError(f"Cannot read {path} as Parquet: {error}") from error
        if not table.num_rows:
            raise controller.ConfigError(f"{path} has no rows.")
        names = ["" if n.startswith("__index_level_") else n.strip() for n in table.column_names]
        texts = []
        typed = set()
        for name, column in zip(names, table.columns, strict=True):
            is_needed = needed is None or name.lower() in map(str.lower, needed)
            if is_needed and name not in ("", *self.ignored_columns):
                texts.append(_as_text(column, name, path))
            else:
                texts.append(pd.Series("", range(len(column))))
            if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
                typed.add(name)
        cells = pd.concat(texts, axis="columns")
        cells.index += 1
        return Sheet(layout.named(cells, names, path), path, typed=frozenset(typed))


def _content(path: str) -> bytes:
    """Returns the bytes of a file, unpacked if it is gzipped."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read()
        if content.startswith(_GZIP):
            content = gzip.decompress(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise controller.ConfigError(f"{path} is a damaged gzip file: {error}.") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise controller.ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise controller.ConfigError(f"{path} is {what}. Save its table as CSV or Parquet.")
    return content


def _as_text(column: pa.ChunkedArray, name: str, path: str) -> pd.Series:
    refusal = (
        f"The column {name!r} of {path} holds {column.type}, and not one number or text in each "
        "row. List it in Table.ignored_columns."
    )
    if pa.types.is_nested(column.type):
        raise controller.ConfigError(refusal)
    values = column.to_pandas(integer_object_nulls=True)
    try:
        return values.astype(str).mask(values.isna(), "").str.strip()
    except UnicodeError as error:
        raise controller.ConfigError(refusal) from error
